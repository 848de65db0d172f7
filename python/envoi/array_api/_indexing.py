"""Indexing and assignment, with NumPy's rules where the standard is silent."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from envoi import _core
from envoi.array_api import _copying, _dtypes
from envoi.array_api._array import Array, require_array
from envoi.array_api._axes import axis_of, broadcast_shapes, replaced
from envoi.array_api._creation import arange
from envoi.array_api._dtypes import BOOL, INTEGRAL
from envoi.array_api._elementwise import where
from envoi.array_api._exchange import asarray
from envoi.array_api._fusing import fused
from envoi.array_api._manipulation import broadcast_to, flatten, moveaxis
from envoi.array_api._statistics import count_nonzero, cumulative_sum
from envoi.array_api._traced import cast, constant_like, emit, size_value

_OUT_OF_RANGE = "an index is out of range"


@fused
def gather(data: Array, *indices: Array) -> Array:
    """The slices that int64 indices of one shape, each in range, select on the leading axes."""
    return emit("gather", data, *indices)


@fused
def _true_positions(mask: Array, count: Any) -> Array:
    position = emit("iota", length=mask.shape[0])
    # The false elements all go to one extra place, which is then cut off.
    place = where(mask, cumulative_sum(mask) - 1, size_value(count))
    zeros = size_value(0, (count + 1,))
    return emit("scatter", zeros, position, place, combine="replace")._slice(0, 0, count)


def nonzero(x: Array, /) -> tuple[Array, ...]:
    """For each axis, the coordinates of the values other than 0, in row-major order."""
    if require_array("nonzero", x).ndim == 0:
        raise ValueError("nonzero needs at least one dimension")
    mask = flatten(_copying.converted(x, _dtypes.bool_))
    rest = _true_positions(mask, int(count_nonzero(mask)))
    inner = []
    for size in reversed(x.shape[1:]):
        inner.append(rest % size)
        rest = rest // size
    return (rest, *reversed(inner))


@fused
def _wrap(index: Array, size: Any) -> Array:
    signed, limit = cast(index, _dtypes.int64), size_value(size)
    lowest = -limit if index.dtype._kind == "signed integer" else constant_like(limit, 0)
    wrapped = where(signed < 0, signed + limit, signed)
    return emit("check", wrapped, (signed >= lowest) & (signed < limit), message=_OUT_OF_RANGE)


def _in_range(index: Array, size: int) -> Array:
    """As int64, with negative indices counted from the end."""
    if index.dtype._kind not in INTEGRAL:
        raise IndexError(f"an index array holds integers or bools, not {index.dtype.name}")
    try:
        return _wrap(index, size)
    except _core.InputError:
        raise IndexError(f"{_OUT_OF_RANGE} for an axis of size {size}") from None


def take(x: Array, indices: Array, /, *, axis: int | None = None) -> Array:
    """The slices at `indices` along an axis, which a 1-d array need not name."""
    if require_array("take", x).ndim != 1 and axis is None:
        raise ValueError(f"take needs an axis for an array of {x.ndim} dimensions")
    _dtypes.require_kind("take", require_array("take", indices).dtype, INTEGRAL)
    return get_item(x, (slice(None),) * axis_of(axis or 0, x.ndim) + (indices,))


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    """For each line along an axis, the elements at that line's `indices`."""
    along = axis_of(axis, require_array("take_along_axis", x).ndim)
    if require_array("take_along_axis", indices).ndim != x.ndim:
        raise ValueError(f"the indices need {x.ndim} dimensions, but have {indices.ndim}")
    return gather_along(x, _in_range(indices, x.shape[along]), along)


def gather_along(x: Array, indices: Array, axis: int) -> Array:
    shape = broadcast_shapes(replaced(x.shape, axis, 1), indices.shape)
    lines = [
        indices
        if each == axis
        else arange(size, device=x.device)._reshape(replaced((1,) * x.ndim, each, size))
        for each, size in enumerate(x.shape)
    ]
    return gather(x, *(line._broadcast(shape) for line in lines))


@dataclass(frozen=True, slots=True)
class _Selection:
    """A key, as a view whose leading axes are indexed by arrays."""

    view: Array
    indices: list[Array]
    # Where the axes of the indices stand in the result.
    place: int

    def moved(self, x: Array, *, to_front: bool) -> Array:
        front = tuple(range(self.indices[0].ndim))
        there = tuple(self.place + axis for axis in front)
        return moveaxis(x, there, front) if to_front else moveaxis(x, front, there)


def _normalize(item: Any, x: Array) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice | Array):
        return item
    if isinstance(item, bool | np.bool_ | list | np.ndarray):
        is_empty = isinstance(item, list) and not item
        return asarray(item, dtype=_dtypes.int64 if is_empty else None, device=x.device)
    try:
        return operator.index(item)
    except TypeError:
        raise IndexError(
            f"an index is an int, a slice, an ellipsis, None or an array, not {type(item).__name__}"
        ) from None


def _is_mask(item: Any) -> bool:
    return isinstance(item, Array) and item.dtype._kind in BOOL


def _axes_taken(item: Any) -> int:
    return 0 if item is None or item is Ellipsis else item.ndim if _is_mask(item) else 1


def _mask_indices(x: Array, axis: int, mask: Array) -> tuple[Array, ...]:
    sizes = x.shape[axis : axis + mask.ndim]
    if any(n not in (size, 0) for n, size in zip(mask.shape, sizes, strict=True)):
        raise IndexError(f"a mask of the shape {mask.shape} does not fit axes of the sizes {sizes}")
    return nonzero(mask)


def _select(x: Array, key: Any) -> _Selection:
    items = [_normalize(item, x) for item in (key if isinstance(key, tuple) else (key,))]
    spare = x.ndim - sum(map(_axes_taken, items))
    if spare < 0:
        raise IndexError(f"{x.ndim - spare} indices are too many for {x.ndim} dimensions")
    if sum(item is Ellipsis for item in items) > 1:
        raise IndexError("an index can have only one ellipsis")

    axis = 0
    indexed: dict[int, Array] = {}
    for item in items:
        if item is None or (_is_mask(item) and item.ndim == 0):
            x = x._reshape((*x.shape[:axis], 1, *x.shape[axis:]))
            item = slice(None) if item is None else item._reshape((1,))
        if item is Ellipsis:
            axis += spare
        elif isinstance(item, slice):
            chosen = range(x.shape[axis])[item]
            x = x._slice(axis, chosen.start if chosen else 0, len(chosen), chosen.step)
            axis += 1
        elif isinstance(item, int):
            size = x.shape[axis]
            if not -size <= item < size:
                raise IndexError(f"index {item} is out of range for an axis of size {size}")
            x = x._slice(axis, item % size, 1)._reshape(replaced(x.shape, axis))
        else:
            found = (
                _mask_indices(x, axis, item) if _is_mask(item) else [_in_range(item, x.shape[axis])]
            )
            indexed.update(enumerate(found, axis))
            axis += len(found)
    if not indexed:
        return _Selection(x, [], 0)

    try:
        shape = broadcast_shapes(*(index.shape for index in indexed.values()))
    except ValueError as error:
        raise IndexError(f"the index arrays do not fit together: {error}") from None
    # The indices' axes stay in place only if nothing separates the arrays and ints in the key.
    places = [place for place, item in enumerate(items) if isinstance(item, int | Array)]
    are_adjacent = places[-1] - places[0] == len(places) - 1
    return _Selection(
        moveaxis(x, tuple(indexed), tuple(range(len(indexed)))),
        [index._broadcast(shape) for index in indexed.values()],
        min(indexed) if are_adjacent else 0,
    )


def get_item(x: Array, key: Any) -> Array:
    selection = _select(x, key)
    if not selection.indices:
        return selection.view._reshape(selection.view.shape)
    return selection.moved(gather(selection.view, *selection.indices), to_front=False)


def _as_values(x: Array, value: Any) -> Array:
    if isinstance(value, np.generic):
        value = value.item()
    if not isinstance(value, Array | _dtypes.Scalar):
        value = asarray(value, device=x.device)
    if isinstance(value, Array) and value.device is not x.device:
        raise ValueError(f"an array on {value.device} cannot be assigned to one on {x.device}")
    source = value.dtype if isinstance(value, Array) else _dtypes.result_type(x, value)
    if _dtypes.kind_rank(source) > _dtypes.kind_rank(x.dtype):
        raise TypeError(f"{source.name} cannot be stored in an array of {x.dtype.name}; use astype")
    return asarray(value, dtype=x.dtype, device=x.device)


def _fitted(values: Array, shape: tuple[int, ...]) -> Array:
    extra = values.ndim - len(shape)
    if extra > 0 and math.prod(values.shape[:extra]) == 1:
        values = values._reshape(values.shape[extra:])
    return broadcast_to(values, shape)


def set_item(x: Array, key: Any, value: Any) -> None:
    values = _as_values(x, value)
    # This needs no count of the true elements, so envoi.jit can trace it.
    if _is_mask(key) and values.ndim == 0 and key.shape == x.shape[: key.ndim]:
        mask = key._reshape(key.shape + (1,) * (x.ndim - key.ndim))
        x._write(where(mask, values, x))
        return
    selection = _select(x, key)
    view, indices = selection.view, selection.indices
    if not indices:
        view._write(_fitted(values, view.shape))
        return
    rest = view.shape[len(indices) :]
    shape = rest[: selection.place] + indices[0].shape + rest[selection.place :]
    view._write_at(indices, selection.moved(_fitted(values, shape), to_front=True))
