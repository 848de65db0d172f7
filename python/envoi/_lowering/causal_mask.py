"""Masks by which the query at position p sees the keys up to p, or the last few of those."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from envoi._lowering.matching import number_in
from envoi._lowering.shapes import Dim
from envoi._lowering.value import Value
from envoi._lowering.weights import stored_tensor

#: Where each axis of a value, but those of size 1, lies in a mask [batch, heads, queries, keys].
Axes = tuple[int, ...]
_HEADS, _KEYS = 1, 3
_MAX_DEPTH = 24


@dataclass(frozen=True)
class _Term:
    """A value that is not taken apart further. Those with one `identity` have equal elements."""

    identity: object
    axes: Axes
    value: Value = field(compare=False)


#: The coefficient of each term, and under None a constant.
Sum = Counter[_Term | None]


@dataclass(frozen=True)
class Causal:
    #: It has four axes, and broadcasts to the mask.
    positions: Value
    #: 0 for no limit.
    window: int


def _extents(value: Value) -> list[Dim]:
    return [size for size in value.shape if size != 1]


def _unviewed(value: Value, axes: Axes) -> tuple[Value, Axes]:
    """Skips broadcasts, and reshapes that only add or drop axes of size 1."""
    while value.op in ("broadcast", "reshape"):
        source = value.inputs[0]
        if value.op == "broadcast":
            sizes = (old for old, new in zip(source.shape, value.shape, strict=True) if new != 1)
            axes = tuple(axis for axis, size in zip(axes, sizes, strict=True) if size != 1)
        elif _extents(source) != _extents(value):
            break
        value = source
    return value, axes


def _sum(value: Value, axes: Axes, depth: int = 8) -> Sum:
    value, axes = _unviewed(value, axes)
    if value.op == "literal":
        return Counter({None: value.attributes["number"]})
    if value.op in ("add", "subtract") and depth:
        total, other = (_sum(operand, axes, depth - 1) for operand in value.inputs)
        (total.update if value.op == "add" else total.subtract)(other)
        return total
    return Counter(
        {_Term(("iota", value.shape) if value.op == "iota" else value.id, axes, value): 1}
    )


def _conditions(mask: Value, axes: Axes, depth: int = _MAX_DEPTH) -> Iterator[Sum | None]:
    """Sums that must all be at least 0 for a key to be seen. None is any other condition."""
    mask, axes = _unviewed(mask, axes)
    if mask.op == "literal" and mask.attributes["number"]:
        return
    if mask.op == "bit_and" and depth:
        for operand in mask.inputs:
            yield from _conditions(operand, axes, depth - 1)
    elif mask.op in ("less", "less_equal") and mask.inputs[0].dtype == torch.int64:
        smaller, larger = (_sum(operand, axes) for operand in mask.inputs)
        larger.subtract(smaller)
        larger[None] -= mask.op == "less"
        yield larger
    else:
        yield _rows_of_triangle(mask, axes)


def _rows_of_triangle(mask: Value, axes: Axes) -> Sum | None:
    """For `tril[positions]`, with a stored matrix of ones."""
    if mask.op != "gather" or len(mask.inputs) != 2 or axes[-1:] != (_KEYS,):
        return None
    table, rows = mask.inputs
    stored = stored_tensor(table)
    # The check keeps the rows in range, where gathering does not clamp them.
    if stored is None or rows.beneath("reshape", "broadcast").op != "check":
        return None
    if stored.shape[1:] != (mask.shape[-1],) or mask.shape[-1] == 1:
        return None
    if not torch.equal(stored, torch.ones_like(stored).tril()):
        return None
    total = _sum(rows, axes[:-1])
    total.subtract(_sum(mask.builder.iota(mask.shape[-1]), (_KEYS,)))
    return total


def _depends_on_data(value: Value) -> bool:
    pending, seen = [value], {value.id}
    while pending:
        if (value := pending.pop()).op == "input":
            return True
        pending += [operand for operand in value.inputs if operand.id not in seen]
        seen.update(operand.id for operand in value.inputs)
    return False


def _total(terms: dict[_Term, int], constant: int) -> Value:
    result: Value | None = None
    for term, factor in terms.items():
        sizes = dict(zip(term.axes, _extents(term.value), strict=True))
        value = term.value.reshape([sizes.get(axis, 1) for axis in range(4)])
        value = value if factor == 1 else value * factor
        result = value if result is None else result + value
    assert result is not None
    return result + constant if constant else result


def causal_form(mask: Value, key_count: Dim) -> Causal | None:
    """Of a mask of four axes: a bool, or a choice between 0 and -inf.

    Positions that no input decides are left out: without a cache, every key is needed anyway.
    """
    axes = tuple(axis for axis, size in enumerate(mask.shape) if size != 1)
    mask, axes = _unviewed(mask, axes)
    if mask.op == "select" and [number_in(arm) for arm in mask.inputs[1:]] == [0, -math.inf]:
        mask = mask.inputs[0]
    if mask.dtype != torch.bool:
        return None

    # By the sign of the key's number: -1 bounds it from above, and 1 from below.
    bounds: dict[int, tuple[dict[_Term, int], int]] = {}
    for condition in _conditions(mask, axes):
        if condition is None:
            return None
        sign = condition.pop(_Term(("iota", (key_count,)), (_KEYS,), mask), 0)
        if sign not in (-1, 1) or sign in bounds:
            return None
        terms = {term: -sign * factor for term, factor in condition.items() if term and factor}
        bounds[sign] = terms, condition[None]
    if -1 not in bounds:
        return None
    terms, constant = bounds[-1]
    if any(axis in (_HEADS, _KEYS) for term in terms for axis in term.axes):
        return None
    if not any(_depends_on_data(term.value) for term in terms):
        return None
    window = 0
    if 1 in bounds:
        window = constant + bounds[1][1] + 1
        if bounds[1][0] != terms or window <= 0:
            return None
    return Causal(_total(terms, constant), window)
