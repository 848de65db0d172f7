"""Notes what a model's Python asks about dynamic sizes while it is traced.

torch answers as if every such size were at least 2, and keeps no record of a question that this
settles, such as `x.shape[0] > 1`. The trace holds only for sizes that give the same answers.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import sympy
import torch
from sympy.core.relational import Relational
from torch.fx.experimental.symbolic_shapes import (
    statically_known_false,
    statically_known_true,
    uninteresting_files,
)

from envoi._lowering import patching
from envoi._lowering.frames import TORCH, current_frames, is_models, is_pythons
from envoi._lowering.patching import intercepting

#: Conditions on torch's symbols, each with its answer.
Answers = dict[sympy.Basic, bool]
#: A value for each symbol.
Point = Mapping[sympy.Basic, sympy.Basic]

_RELATIONS = {
    "__eq__": sympy.Eq,
    "__ne__": sympy.Ne,
    "__lt__": sympy.Lt,
    "__le__": sympy.Le,
    "__gt__": sympy.Gt,
    "__ge__": sympy.Ge,
}
_SYMBOLIC = (torch.SymInt, torch.SymFloat)
# These only pass a question on, as from `bool(size)` or `max(size, 1)`.
_RELAY_FILES = {TORCH + "__init__.py", TORCH + "overrides.py", "<string>"}
_RELAY_FUNCTIONS = {"__torch_function__", "_tensor_min_max"}
# Dynamo interprets the bodies of torch.cond and its kin, and so asks in the model's place.
_DYNAMO_FILES = {os.path.join(TORCH, "_dynamo", f) for f in ("utils.py", "symbolic_convert.py")}


def answer_at(question: sympy.Basic, point: Point) -> bool | None:
    """None where the point leaves it open, or makes it divide by zero."""
    try:
        answer = question.xreplace(point)
    except (ArithmeticError, AssertionError, TypeError, ValueError):
        return None
    return bool(answer) if isinstance(answer, sympy.logic.boolalg.BooleanAtom) else None


def with_replacements(question: sympy.Basic, environment: Any) -> sympy.Basic:
    """In the symbols that are left once tracing has found some of them to equal others."""
    if not isinstance(question, Relational):
        return environment.replace(question)
    # sympy would decide it, since torch's symbols are positive.
    return type(question)(*map(environment.replace, question.args), evaluate=False)


def _is_relay(frame: FrameType) -> bool:
    code = frame.f_code
    if code.co_filename in _RELAY_FILES or is_pythons(code.co_filename):
        # A script given to `python -c` has the same file name as the methods of a dataclass.
        return frame.f_globals.get("__name__") != "__main__"
    return code.co_qualname.partition(".<locals>")[0].rpartition(".")[2] in _RELAY_FUNCTIONS


def _asking_file() -> str | None:
    """None unless the model called the intercepted method. torch's operators ask far more."""
    frame: FrameType | None = sys._getframe(3)
    while frame is not None and _is_relay(frame):
        frame = frame.f_back
    if frame is None:
        return None
    file = frame.f_code.co_filename
    return file if is_models(file) or file in _DYNAMO_FILES else None


def _expression(number: Any) -> sympy.Basic:
    return number.node.expr if isinstance(number, _SYMBOLIC) else sympy.sympify(number + 0)


def _settled(condition: Any) -> bool | None:
    """What torch knows without a guard."""
    if statically_known_true(condition):
        return True
    return False if statically_known_false(condition) else None


class SizeQuestions:
    """With a point, the model gets the answers that hold there, and so takes that path."""

    def __init__(self, point: Point | None = None) -> None:
        self._point = point
        self.answers: Answers = {}
        #: The file's name and the line at which each question was first asked.
        self.places: dict[sympy.Basic, str] = {}
        #: Dynamo has symbols of its own, so its questions come with their values in the examples.
        self.nested: list[tuple[sympy.Basic, bool, Point]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        interceptors: dict[str, Callable[..., Any]] = {
            **{name: functools.partial(self._compare, kind) for name, kind in _RELATIONS.items()},
            "__sym_max__": functools.partial(self._choose, "__ge__"),
            "__sym_min__": functools.partial(self._choose, "__le__"),
            "__abs__": self._absolute,
        }
        # torch notes who asked for each guard, which tells its own from the model's.
        uninteresting_files().update([__file__, patching.__file__])
        with contextlib.ExitStack() as stack:
            for owner in _SYMBOLIC:
                for name, interceptor in interceptors.items():
                    stack.enter_context(intercepting(owner, name, interceptor))
            stack.enter_context(intercepting(torch.SymFloat, "__bool__", self._is_nonzero))
            for name, kind in (("__bool__", bool), ("__int__", int)):
                decide = functools.partial(self._decide, kind)
                stack.enter_context(intercepting(torch.SymBool, name, decide))
            yield

    def _note(self, question: sympy.Basic, traced: bool) -> bool:
        """The answer that the model is to get."""
        if not question.free_symbols:
            return traced
        if question not in self.answers:
            answer = None if self._point is None else answer_at(question, self._point)
            self.answers[question] = traced if answer is None else answer
            for frame in current_frames()[-1:]:
                self.places[question] = f"{os.path.basename(frame.filename)}:{frame.lineno}"
        return self.answers[question]

    def _is_overturned(
        self, file: str, kind: Any, left: Any, right: Any, settled: bool | None
    ) -> bool:
        """Whether torch has settled a comparison in one way, and the point does in the other."""
        if settled is None:
            return False
        question = kind(_expression(left), _expression(right), evaluate=False)
        if file not in _DYNAMO_FILES:
            return self._note(question, settled) != settled
        number = left if isinstance(left, _SYMBOLIC) else right
        self.nested.append((question, settled, number.node.shape_env.backed_var_to_val))
        return False

    def _compare(self, kind: Any, method: Callable[..., Any], left: Any, right: Any) -> Any:
        result = method(left, right)
        if result is NotImplemented or (file := _asking_file()) is None:
            return result
        settled = _settled(result)
        return not settled if self._is_overturned(file, kind, left, right, settled) else result

    def _choose(self, prefers: str, method: Callable[..., Any], left: Any, right: Any) -> Any:
        result = method(left, right)
        if result is NotImplemented or (file := _asking_file()) is None:
            return result
        for chosen, other in ((left, right), (right, left)):
            is_preferred = _RELATIONS[prefers](_expression(chosen), _expression(other))
            if left.node.shape_env._maybe_evaluate_static(is_preferred) is sympy.true:
                if not self._is_overturned(file, _RELATIONS[prefers], chosen, other, True):
                    return result
                return torch.sym_float(other) if isinstance(result, torch.SymFloat) else other
        return result

    def _absolute(self, method: Callable[..., Any], number: Any) -> Any:
        result = method(number)
        if (file := _asking_file()) is None or _expression(result).has(sympy.Abs):
            return result
        # sympy has dropped the function, since it takes the sign for known.
        return -result if self._is_overturned(file, sympy.Ge, result, 0, True) else result

    def _is_nonzero(self, method: Callable[..., Any], number: Any) -> bool:
        traced: bool = method(number)
        if _asking_file() in (None, *_DYNAMO_FILES):
            return traced
        return self._note(sympy.Ne(number.node.expr, 0, evaluate=False), traced)

    def _decide(self, kind: type, method: Callable[..., Any], condition: Any) -> Any:
        if _asking_file() in (None, *_DYNAMO_FILES):
            return method(condition)
        question, hint = condition.node.expr, condition.node.hint
        if hint is not None and self._note(question, bool(hint)) != bool(hint):
            return kind(not hint)
        return method(condition)
