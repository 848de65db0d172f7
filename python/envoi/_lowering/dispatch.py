"""Runs, of the graphs that were traced for a method, the one that holds for a call's sizes."""

from collections.abc import Callable, Sequence
from typing import Any

from envoi._lowering.guards import assume_answers, takes_one_of
from envoi._lowering.ops.control_flow import branch
from envoi._lowering.size_cases import SizeCases
from envoi._lowering.symbolic import Sizes
from envoi._lowering.value import Builder, Value

#: Lowers one case's graph, given its scope and the operands.
Arm = Callable[[Sizes, list[Any]], list[Value]]


def lower_cases(
    found: SizeCases, arms: Sequence[Arm], sizes: Sizes, operands: list[Any]
) -> list[Value]:
    """With one case, as most models have, this adds no branch."""
    paths = [path for case in found.cases for path in case.paths]
    # A check makes a call wait for the GPU, so there is none where it could not fail.
    if not found.ranges.cover_all(paths):
        reason = "".join(f": {failure}" for failure in found.failures[:1])
        message = f"for these sizes {found.describe()}, which could not be exported{reason}"
        is_covered = takes_one_of(sizes, paths)
        sizes.builder.require(is_covered, message)

    def lower(position: int, sizes: Sizes, operands: list[Any]) -> list[Value]:
        results = arms[position](sizes, operands)
        assume_answers(sizes, found.cases[position].assumptions, "the model")
        return results

    def choose(last: int, sizes: Sizes, operands: list[Any]) -> list[Value]:
        """Among the cases up to `last`. The first takes whatever the others do not."""
        if last == 0:
            return lower(0, sizes, operands)

        def if_taken(builder: Builder, copies: list[Any]) -> list[Value]:
            return lower(last, sizes.inside(builder), copies)

        def otherwise(builder: Builder, copies: list[Any]) -> list[Value]:
            return choose(last - 1, sizes.inside(builder), copies)

        is_taken = takes_one_of(sizes, found.cases[last].paths)
        return branch(sizes.builder, is_taken, operands, if_taken, otherwise)

    return choose(len(found.cases) - 1, sizes, operands)
