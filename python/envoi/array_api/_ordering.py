"""Sorting, and what is built on it: searching, sets and uneven repeats."""

from __future__ import annotations

import operator
from typing import Any, Literal, NamedTuple

from envoi.array_api import _copying, _dtypes
from envoi.array_api._array import Array, require_array
from envoi.array_api._axes import axis_of
from envoi.array_api._creation import arange, empty_like, full, full_like
from envoi.array_api._dtypes import BOOL, COMPLEX, INTEGRAL, REAL
from envoi.array_api._elementwise import imag, isnan, minimum, real, where
from envoi.array_api._exchange import asarray
from envoi.array_api._fusing import fused
from envoi.array_api._indexing import gather, gather_along, nonzero, take
from envoi.array_api._manipulation import (
    broadcast_to,
    concat,
    flatten,
    moveaxis,
    repeat_evenly,
)
from envoi.array_api._statistics import any as any_true
from envoi.array_api._statistics import cumulative_sum, diff
from envoi.array_api._traced import emit, size_value


@fused
def _argsort(x: Array, *, axis: int, descending: bool) -> Array:
    return moveaxis(emit("argsort", moveaxis(x, axis, -1), descending=descending), -1, axis)


def argsort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """The positions that sort `x`. The sort is always stable, and NaN is the largest value."""
    _dtypes.require_kind("sorting", require_array("argsort", x).dtype, BOOL | REAL)
    return _argsort(x, axis=axis_of(axis, x.ndim), descending=bool(descending))


def sort(x: Array, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """A sorted copy. The sort is always stable, and NaN is the largest value."""
    order = argsort(require_array("sort", x), axis=axis, descending=descending)
    return gather_along(x, order, axis_of(axis, x.ndim))


def _precedes(left: Array, right: Array) -> Array:
    return (left < right) | (isnan(right) & ~isnan(left))


@fused
def _search(ordered: Array, values: Array, *, to_right: bool, bits: int) -> Array:
    """Finds the count of elements before each value one bit at a time, from the highest."""
    length = size_value(ordered.shape[0])
    count = size_value(0, values.shape)
    for bit in reversed(range(bits)):
        trial = count + (1 << bit)
        last = gather(ordered, minimum(trial, length) - 1)
        is_before = ~_precedes(values, last) if to_right else _precedes(last, values)
        count = where((trial <= length) & is_before, trial, count)
    return count


def _promoted(function: str, x1: Any, x2: Any) -> tuple[Array, Array]:
    arrays = [require_array(function, x) for x in (x1, x2) if not isinstance(x, _dtypes.Scalar)]
    device = (arrays or [require_array(function, x1)])[0].device
    dtype = _dtypes.result_type(x1, x2)
    first, second = (
        _copying.converted(x, dtype)
        if isinstance(x, Array)
        else asarray(x, dtype=dtype, device=device)
        for x in (x1, x2)
    )
    return first, second


def searchsorted(
    x1: Array,
    x2: Array | int | float,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: Array | None = None,
) -> Array:
    """Where each value of x2 goes in the sorted vector x1, or in `x1[sorter]`."""
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}")
    if require_array("searchsorted", x1).ndim != 1:
        raise ValueError(f"searchsorted searches a vector, not an array of the shape {x1.shape}")
    ordered, values = _promoted("searchsorted", x1 if sorter is None else take(x1, sorter), x2)
    _dtypes.require_kind("searchsorted", values.dtype, BOOL | REAL)
    return _search(ordered, values, to_right=side == "right", bits=ordered.size.bit_length())


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


class _Runs:
    """An array's values in order, as runs of equal ones. Each NaN is a run of its own."""

    def __init__(self, function: str, x: Array) -> None:
        self._shape = require_array(function, x).shape
        flat = flatten(x)
        if x.dtype._kind in COMPLEX:
            by_imag = argsort(imag(flat))
            self.order = gather(by_imag, argsort(gather(real(flat), by_imag)))
        else:
            self.order = argsort(flat)
        self._sorted = gather(flat, self.order)
        first = full(min(x.size, 1), True, device=x.device)
        self._is_start = concat([first, self._sorted[1:] != self._sorted[:-1]])
        (self.starts,) = nonzero(self._is_start)

    def values(self) -> Array:
        return gather(self._sorted, self.starts)

    def counts(self) -> Array:
        return diff(self.starts, append=full(1, self.order.size, device=self.order.device))

    def inverse(self) -> Array:
        inverse = empty_like(self.order)
        inverse._write_at([self.order], cumulative_sum(self._is_start) - 1)
        return inverse._reshape(self._shape)


def unique_all(x: Array, /) -> UniqueAll:
    """The sorted distinct values, where each first occurs, which each element is, and counts."""
    runs = _Runs("unique_all", x)
    return UniqueAll(runs.values(), gather(runs.order, runs.starts), runs.inverse(), runs.counts())


def unique_counts(x: Array, /) -> UniqueCounts:
    """The sorted distinct values, and how often each occurs."""
    runs = _Runs("unique_counts", x)
    return UniqueCounts(runs.values(), runs.counts())


def unique_inverse(x: Array, /) -> UniqueInverse:
    """The sorted distinct values, and which of them each element is."""
    runs = _Runs("unique_inverse", x)
    return UniqueInverse(runs.values(), runs.inverse())


def unique_values(x: Array, /) -> Array:
    """The sorted distinct values. Each NaN is distinct."""
    return _Runs("unique_values", x).values()


def isin(x1: Array | int, x2: Array | int, /, *, invert: bool = False) -> Array:
    """Whether each value of x1 equals some value of x2, or with `invert`, none."""
    values, known = _promoted("isin", x1, x2)
    if known.size == 0:
        return full_like(values, bool(invert), dtype=_dtypes.bool_)
    if known.dtype._kind in COMPLEX:
        runs = unique_inverse(concat([values, known], axis=None)).inverse_indices
        return isin(runs[: values.size]._reshape(values.shape), runs[values.size :], invert=invert)
    ordered = sort(flatten(known))
    nearest = gather(ordered, minimum(searchsorted(ordered, values), ordered.size - 1))
    return nearest != values if invert else nearest == values


def repeat(x: Array, repeats: int | Array, /, *, axis: int | None = None) -> Array:
    """Each element along an axis, or of the flattened array, so many times over."""
    x = flatten(require_array("repeat", x)) if axis is None else require_array("repeat", x)
    along = axis_of(axis or 0, x.ndim)
    if not isinstance(repeats, Array):
        return repeat_evenly(x, operator.index(repeats), along, whole=False)
    _dtypes.require_kind("repeat", repeats.dtype, INTEGRAL)
    counts = _copying.converted(broadcast_to(repeats, (x.shape[along],)), _dtypes.int64)
    if any_true(counts < 0):
        raise ValueError("repeat: a count is negative")
    ends = cumulative_sum(counts, include_initial=True)
    sources = searchsorted(ends[1:], arange(int(ends[-1]), device=x.device), side="right")
    return take(x, sources, axis=along)
