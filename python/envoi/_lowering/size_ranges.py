"""Reasons about which answers to questions on sizes are possible, within the declared bounds."""

import itertools
import math
from collections.abc import Mapping, Sequence

import sympy
from sympy.core.relational import Relational
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from envoi._lowering.size_questions import Answers, Point, answer_at


class SizeRanges:
    def __init__(self, bounds: Mapping[sympy.Basic, tuple[int, int | None]]) -> None:
        self.bounds = bounds

    def is_certain(self, question: sympy.Basic, answer: bool) -> bool:
        """Whether all sizes give this answer. False also where that is too hard to tell."""
        anywhere = {
            symbol: sympy.Symbol(symbol.name, integer=True, nonnegative=True) + low
            for symbol, (low, _) in self.bounds.items()
        }
        if answer_at(question, anywhere) == answer:
            return True
        if not question.free_symbols <= self.bounds.keys():
            return False
        ranges = {
            symbol: ValueRanges(low, int_oo if high is None else high)
            for symbol, (low, high) in self.bounds.items()
        }
        try:
            found = bound_sympy(question, ranges)
        except (ArithmeticError, AssertionError, LookupError, NotImplementedError, TypeError):
            return False
        return bool(found.is_singleton()) and bool(found.lower) == answer

    def cover_all(self, paths: Sequence[Answers], given: Answers | None = None) -> bool:
        """Whether all sizes take one of the paths, or all those that give some answers."""
        given = given or {}
        if any(self._samples(symbol, given) == [] for symbol in self.bounds):
            return True
        agreeing = [
            p for p in paths if all(given.get(q, answer) == answer for q, answer in p.items())
        ]
        if not agreeing:
            return False
        open_questions = [question for question in agreeing[0] if question not in given]
        return not open_questions or all(
            self.cover_all(agreeing, {**given, open_questions[0]: answer})
            for answer in (True, False)
        )

    def tiny_values(self, path: Answers) -> list[Point]:
        """Every choice of values for the symbols that a path allows to be only 0 or 1."""
        choices = {symbol: self._samples(symbol, path) for symbol in self.bounds}
        tiny = {symbol: found for symbol, found in choices.items() if found and found[-1] <= 1}
        combinations = itertools.product(*tiny.values())
        return [dict(zip(tiny, values, strict=True)) for values in combinations]

    def _samples(self, symbol: sympy.Basic, answers: Answers) -> list[sympy.Integer]:
        """A value from each stretch that gives the answers which are linear in the symbol alone.

        Such an answer changes only at its root, so it is enough to try the values around those.
        """
        low, high = self.bounds[symbol]
        values, linear = {low, max(low, 1), max(low, 2)}, {}
        for question, answer in answers.items():
            if (root := _root(question, symbol)) is not None:
                values.update(range(math.floor(root) - 1, math.ceil(root) + 2))
                linear[question] = answer
        allowed = [sympy.Integer(n) for n in sorted(values) if low <= n <= (high or math.inf)]
        return [
            value
            for value in allowed
            if all(answer_at(q, {symbol: value}) == answer for q, answer in linear.items())
        ]


def _root(question: sympy.Basic, symbol: sympy.Basic) -> sympy.Rational | None:
    if not isinstance(question, Relational) or question.free_symbols != {symbol}:
        return None
    offset, term = (question.lhs - question.rhs).as_coeff_Add()
    factor, rest = term.as_coeff_Mul()
    return -offset / factor if rest == symbol else None
