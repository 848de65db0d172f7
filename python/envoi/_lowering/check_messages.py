"""Gives an exported assertion the message of the `torch._check` that it came from.

torch keeps only the condition, and words it as "u0 >= 1 on node 'ge'".
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import GraphModule

_GENERIC = re.compile(r"Runtime assertion failed for expression (?P<condition>.*) on node")
_SYMBOL = re.compile(r"\bz?uf?\d+\b")
_BOUND = re.compile(r"u\d+ (?P<side>[<>])= (?P<limit>-?\d+)")
# Functions that only pass a check on, so that their callers tell more.
_RELAYS = ("_check", "torch_compilable_check")


@dataclass(frozen=True)
class _Check:
    condition: sympy.Basic
    message: str

    def explains(self, assertion: str) -> bool:
        """torch also asserts the bounds that it has inferred from a check."""
        if bound := _BOUND.fullmatch(assertion):
            beyond = int(bound["limit"]) + (1 if bound["side"] == "<" else -1)
            values = dict.fromkeys(self.condition.free_symbols, sympy.Integer(beyond))
            return self.condition.xreplace(values) is sympy.false
        return assertion == str(self.condition)


def _caller() -> str | None:
    """The file and line that made a check, unless they are torch's own."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name.startswith(_RELAYS) and frame.f_back is not None:
        frame = frame.f_back
    path = frame.f_code.co_filename
    is_in_torch = path.startswith(torch.__path__[0] + os.sep)
    return None if is_in_torch else f"{os.path.basename(path)}:{frame.f_lineno}"


def _text(message: Any, condition: torch.SymBool) -> str | None:
    """A message may print sizes, which must not fix them, or values, which are not known yet."""
    try:
        with condition.node.shape_env.suppress_guards():
            text = message() if callable(message) else message
    except Exception:
        return None
    return None if text is None else str(text)


class CheckMessages:
    def __init__(self) -> None:
        self._checks: list[_Check] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        original = torch._check_with

        def check_with(error_type: Any, cond: Any, message: Any = None) -> None:
            if isinstance(cond, torch.SymBool) and cond.node.hint is None and (place := _caller()):
                text = _text(message, cond)
                text = f"the check at {place} failed" if text is None else text
                self._checks.append(_Check(cond.node.expr, text))
            original(error_type, cond, message)

        torch._check_with = check_with
        try:
            yield
        finally:
            torch._check_with = original

    def add_to(self, module: GraphModule) -> None:
        for part in module.modules() if self._checks else ():
            if isinstance(part, GraphModule):
                target = torch.ops.aten._assert_scalar.default
                for node in part.graph.find_nodes(op="call_function", target=target):
                    node.update_arg(1, self._reworded(node.args[1]))
                part.recompile()

    def _reworded(self, message: str) -> str:
        if not (generic := _GENERIC.match(message)):
            return message
        assertion = generic["condition"]
        symbols = set(_SYMBOL.findall(assertion))
        related = [
            check for check in self._checks if symbols == set(_SYMBOL.findall(str(check.condition)))
        ]
        exact = [check for check in related if check.explains(assertion)]
        # A bound that no check explains is torch's own, as that of a size.
        checks = exact[:1] if exact or _BOUND.fullmatch(assertion) else related
        return ", or ".join(dict.fromkeys(check.message for check in checks)) or message
