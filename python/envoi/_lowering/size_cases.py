"""Traces the other paths that a model's Python takes for small sizes, such as a batch of 1.

Each is traced with the same examples, by giving the model the answers that it would get for the
small sizes. Most paths give the same graph again. One that does not becomes a case of its own, and
a call that no traced path covers is refused.
"""

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from sympy.core.relational import Relational
from torch.export import ExportedProgram

from envoi._lowering.guards import dynamic_sizes
from envoi._lowering.inputs import assumed_guards, input_examples, shape_environment
from envoi._lowering.patching import replacing
from envoi._lowering.same_graph import is_same_program
from envoi._lowering.size_questions import (
    Answers,
    Point,
    SizeQuestions,
    answer_at,
    with_replacements,
)
from envoi._lowering.size_ranges import SizeRanges
from envoi._lowering.symbolic import Sizes
from envoi._lowering.value import Builder

# Paths multiply with the dynamic axes, and each takes as long as the first trace did.
_MAX_TRACES = 12
_MAX_POINTS = 2048


@dataclass
class Case:
    """A graph, and the paths through the model's Python that give it."""

    #: None for the program that the cases belong to.
    program: ExportedProgram | None
    paths: list[Answers]
    #: What the paths assumed about sizes from data, or inside torch.cond. It is only checked.
    assumptions: Answers = field(default_factory=dict)


@dataclass
class SizeCases:
    ranges: SizeRanges
    #: The first is the one that the examples take.
    cases: list[Case]
    #: The lines that ask about sizes.
    places: list[str] = field(default_factory=list)
    #: Why some paths have no case.
    failures: list[str] = field(default_factory=list)

    def describe(self) -> str:
        place = f" at {', '.join(self.places[:3])}" if self.places else ""
        return f"the model's Python code{place} takes another branch"

    def without_variants(self, reason: str) -> "SizeCases":
        return SizeCases(self.ranges, self.cases[:1], self.places, [reason, *self.failures])


_CASES: weakref.WeakKeyDictionary[ExportedProgram, SizeCases] = weakref.WeakKeyDictionary()


def size_cases(program: ExportedProgram) -> SizeCases | None:
    """None unless `trace_each_path` made the program, and the model asked about its sizes."""
    return _CASES.get(program)


def trace_each_path(trace: Callable[[SizeQuestions], ExportedProgram]) -> ExportedProgram:
    """`trace` must watch the questions while it runs the model."""
    questions = SizeQuestions()
    program = trace(questions)
    has_asked = questions.answers or questions.nested
    if has_asked and shape_environment(input_examples(program)) is not None:
        search = _Search(program, questions)
        search.run(trace)
        if search.found.cases[0].paths != [{}] or search.found.cases[0].assumptions:
            _CASES[program] = search.found
    return program


class _Search:
    def __init__(self, program: ExportedProgram, questions: SizeQuestions) -> None:
        self._program = program
        examples = input_examples(program)
        self._environment = shape_environment(examples)
        self._guards = assumed_guards(program, examples)
        self._hints = dict(self._environment.backed_var_to_val)
        sizes = Sizes(Builder(), program.range_constraints, ranges_are_declared=True)
        for example in examples:
            for size in getattr(example, "shape", ()):
                sizes.declare(size)
        self._ranges = SizeRanges(sizes.bounds)
        self._lowest = {symbol: low for symbol, (low, _) in sizes.bounds.items()}
        self._places: dict[sympy.Basic, str] = {}
        self.found = SizeCases(self._ranges, [Case(None, [])])
        self._taken = [self._add_path(program, questions)]

    def run(self, trace: Callable[[SizeQuestions], ExportedProgram]) -> None:
        while (point := self._next_point()) is not None:
            self._note_places(point)
            if len(self._taken) == _MAX_TRACES:
                self.found.failures.append(f"only {_MAX_TRACES} paths are traced")
                return
            questions = SizeQuestions(self._for_all_symbols(point))
            try:
                with _as_a_repeat():
                    path = self._add_path(trace(questions), questions)
            except Exception as error:
                # The model may well reject these sizes itself. Calls with others still work.
                self.found.failures.append(_first_line(error))
                path = self._open_questions(questions, self._environment)[0]
            # The point is done with, even if its path has turned out to assume other sizes.
            self._taken.append({q: a for q, a in path.items() if answer_at(q, point) == a})

    def _note_places(self, point: Point) -> None:
        for question, answer in itertools.chain(*(path.items() for path in self._taken)):
            place = self._places.get(question)
            if place and place not in self.found.places and answer_at(question, point) != answer:
                self.found.places.append(place)

    def _for_all_symbols(self, point: Point) -> Point:
        """A trace begins with a symbol for each axis, and only then finds some to be equal."""
        return {name: self._environment.replace(name).xreplace(point) for name in self._hints}

    def _add_path(self, program: ExportedProgram, questions: SizeQuestions) -> Answers:
        examples = input_examples(program)
        path, assumptions = self._open_questions(questions, shape_environment(examples))
        for guard in assumed_guards(program, examples):
            if guard not in self._guards and guard.free_symbols:
                path[guard] = True
        for question, answer in _nested_questions(program, questions):
            if not self._is_certain(question, answer):
                assumptions[question] = answer
        case = self._case_of(program, path)
        case.paths.append(path)
        case.assumptions.update(assumptions)
        return path

    def _case_of(self, program: ExportedProgram, path: Answers) -> Case:
        if program is self._program:
            return self.found.cases[0]
        if _input_sizes(program) != _input_sizes(self._program):
            raise ValueError("it fixes or ties sizes that are dynamic")
        points = self._ranges.tiny_values(path)
        for case in self.found.cases:
            if all(is_same_program(case.program or self._program, program, at) for at in points):
                return case
        if _result_types(program) != _result_types(self._program):
            raise ValueError("its results differ in their nesting, dtypes or numbers of axes")
        self.found.cases.append(Case(program, []))
        return self.found.cases[-1]

    def _open_questions(self, asked: SizeQuestions, environment: Any) -> tuple[Answers, Answers]:
        """Those about the inputs' sizes alone, and those about sizes from data too."""
        path: Answers = {}
        assumptions: Answers = {}
        for original, answer in asked.answers.items():
            question = with_replacements(original, environment)
            symbols = question.free_symbols
            if symbols.isdisjoint(self._lowest) or self._is_certain(question, answer):
                continue
            (path if symbols <= self._hints.keys() else assumptions)[question] = answer
            self._places.setdefault(question, asked.places.get(original, ""))
        return path, assumptions

    def _is_certain(self, question: sympy.Basic, answer: bool) -> bool:
        """Whether every call that passes the other checks gives this answer."""
        is_guarded = (question if answer else _negation(question)) in self._guards
        return is_guarded or self._ranges.is_certain(question, answer)

    def _next_point(self) -> Point | None:
        """Sizes that a call may have, and for which the model takes a path not yet tried."""
        for point in itertools.islice(self._points(), _MAX_POINTS):
            is_new = all(
                any(answer_at(question, point) is (not answer) for question, answer in path.items())
                for path in self._taken
            )
            if is_new and all(answer_at(guard, point) is not False for guard in self._guards):
                return point
        return None

    def _points(self) -> Iterator[Point]:
        """Sizes of 1 come first, as the likeliest in a call."""
        questions = list(dict.fromkeys(itertools.chain(*self._taken)))
        asked = set().union(*(question.free_symbols for question in questions))
        symbols = [symbol for symbol in self._lowest if symbol in asked and symbol in self._hints]
        ones = [
            [self._hints[symbol], *([sympy.S.One] if self._lowest[symbol] <= 1 else [])]
            for symbol in symbols
        ]
        for choices in (ones, [self._telling_sizes(symbol, questions) for symbol in symbols]):
            for values in itertools.product(*choices):
                yield {**self._hints, **dict(zip(symbols, values, strict=True))}

    def _telling_sizes(self, symbol: sympy.Basic, questions: list[sympy.Basic]) -> list[Any]:
        """The smallest sizes, and one for each other set of answers.

        A size that is computed from this one, as by a stride, may be 1 well above 1.
        """
        hint, lowest = self._hints[symbol], self._lowest[symbol]
        sizes, seen = [hint], set()
        size = lowest
        while size < hint:
            point = {**self._hints, symbol: sympy.Integer(size)}
            answers = tuple(answer_at(question, point) for question in questions)
            if size <= 2 or answers not in seen:
                sizes.append(point[symbol])
            seen.add(answers)
            size += 1 + size // 8
        return sizes


@contextlib.contextmanager
def _as_a_repeat() -> Iterator[None]:
    """The first trace has given the warnings. Stack traces take much time, and none is shown."""
    with warnings.catch_warnings(), replacing(torch.fx.config, "do_not_emit_stack_traces", True):
        warnings.simplefilter("ignore")
        yield


def _nested_questions(
    program: ExportedProgram, asked: SizeQuestions
) -> Iterator[tuple[sympy.Basic, bool]]:
    """Each of Dynamo's symbols may be any dynamic size that is equal to it in the examples."""
    if not asked.nested:
        return
    hints = shape_environment(input_examples(program)).backed_var_to_val
    bodies = [m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule)]
    sizes = dynamic_sizes(node for body in bodies[1:] for node in body.graph.nodes)
    for question, answer, values in asked.nested:
        symbols = [symbol for symbol in question.free_symbols if symbol in values]
        if not symbols or len(symbols) < len(question.free_symbols):
            continue
        choices = [
            [size for size in sizes if sympy.sympify(size).xreplace(hints) == values[symbol]]
            for symbol in symbols
        ]
        for chosen in itertools.product(*choices):
            meanings = dict(zip(symbols, chosen, strict=True))
            sides = (side.xreplace(meanings) for side in question.args)
            yield type(question)(*sides, evaluate=False), answer


def _negation(question: sympy.Basic) -> sympy.Basic:
    return question.negated if isinstance(question, Relational) else sympy.Not(question)


def _first_line(error: Exception) -> str:
    cause = error.__cause__ or error
    return str(cause).strip().partition("\n")[0][:200] or type(cause).__name__


def _input_sizes(program: ExportedProgram) -> list[str]:
    numbers = (n for x in input_examples(program) for n in getattr(x, "shape", [x]))
    sizes = (n.node.expr if isinstance(n, torch.SymInt) else None for n in numbers)
    return [str(size) for size in sizes]


def _result_types(program: ExportedProgram) -> list[Any]:
    types: list[Any] = [program.call_spec.out_spec]
    results = program.graph.output_node().args[0]
    for result, spec in zip(results, program.graph_signature.output_specs, strict=True):
        if spec.kind.name == "USER_OUTPUT":
            example = result.meta["val"] if isinstance(result, torch.fx.Node) else result
            if isinstance(example, torch.Tensor):
                types.append((example.dtype, example.dim()))
            else:
                types.append(type(example) if example is not result else repr(example))
    return types
