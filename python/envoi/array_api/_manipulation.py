"""The functions that rearrange elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from envoi.array_api import _copying, _dtypes
from envoi.array_api._array import Array, require_array
from envoi.array_api._axes import (
    Axes,
    as_tuple,
    axes_of,
    axis_of,
    broadcast_shapes,
    replaced,
    shape_of,
)
from envoi.array_api._dtypes import DType
from envoi.array_api._fusing import fused
from envoi.array_api._traced import cast, emit

# Longer lists are joined in rounds, so that the number of traced variants stays small.
_MAX_JOINED = 16


def reshape(x: Array, /, shape: tuple[int, ...], *, copy: bool | None = None) -> Array:
    """The same elements in another shape, in which one size may be -1."""
    sizes = as_tuple(shape)
    size = require_array("reshape", x).size
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
        sizes = replaced(sizes, sizes.index(-1), size // known)
    if math.prod(sizes) != size or min(sizes, default=0) < 0:
        raise ValueError(f"an array of the shape {x.shape} cannot be reshaped to {shape}")
    if copy is False and x._reshaped_view(sizes) is None:
        raise ValueError(f"this view cannot be reshaped to {shape} without a copy")
    return (_copying.copy(x) if copy else x)._reshape(sizes)


def flatten(x: Array) -> Array:
    return x._reshape((x.size,))


def permute_dims(x: Array, /, axes: tuple[int, ...]) -> Array:
    """A view whose axis i is axis `axes[i]` of `x`."""
    order = axes_of(axes, require_array("permute_dims", x).ndim)
    if len(order) != x.ndim:
        raise ValueError(f"{axes} does not list the {x.ndim} axes of the array")
    return x._permute(order)


def matrix_transpose(x: Array, /) -> Array:
    """A view with the last two axes swapped."""
    if require_array("matrix_transpose", x).ndim < 2:
        raise ValueError(f"a matrix transpose needs 2 or more dimensions, not {x.ndim}")
    return moveaxis(x, -1, -2)


def moveaxis(
    x: Array, source: int | tuple[int, ...], destination: int | tuple[int, ...], /
) -> Array:
    """A view with some axes in new places, and the others in their order."""
    ndim = require_array("moveaxis", x).ndim
    sources, destinations = axes_of(source, ndim), axes_of(destination, ndim)
    if len(sources) != len(destinations):
        raise ValueError(f"the axes {source} cannot move to the places {destination}")
    order = [axis for axis in range(ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources, strict=True)):
        order.insert(place, axis)
    return x._permute(order)


def expand_dims(x: Array, /, axis: int | tuple[int, ...] = 0) -> Array:
    """A view with axes of size 1 in these places."""
    shape = list(require_array("expand_dims", x).shape)
    for place in sorted(axes_of(axis, x.ndim + len(as_tuple(axis)))):
        shape.insert(place, 1)
    return x._reshape(tuple(shape))


def squeeze(x: Array, /, axis: int | tuple[int, ...]) -> Array:
    """A view without these axes, which have size 1."""
    shape = require_array("squeeze", x).shape
    axes = axes_of(as_tuple(axis), x.ndim)
    if any(shape[each] != 1 for each in axes):
        raise ValueError(f"squeeze: axis {axis} of the shape {shape} does not have size 1")
    return x._reshape(tuple(size for each, size in enumerate(shape) if each not in axes))


def flip(x: Array, /, *, axis: Axes = None) -> Array:
    """A view with these axes, or all of them, reversed."""
    shape = require_array("flip", x).shape
    for each in axes_of(axis, x.ndim):
        x = x._slice(each, shape[each] - 1, shape[each], -1)
    return x


def broadcast_to(x: Array, /, shape: tuple[int, ...]) -> Array:
    """A view that repeats `x` to fill `shape`. It is read-only if it repeats anything."""
    sizes = shape_of(shape)
    if broadcast_shapes(require_array("broadcast_to", x).shape, sizes) != sizes:
        raise ValueError(f"an array of the shape {x.shape} cannot be broadcast to {sizes}")
    return x._broadcast(sizes)


def broadcast_arrays(*arrays: Array) -> tuple[Array, ...]:
    """Views of the arrays in their common shape."""
    shape = broadcast_shapes(*(require_array("broadcast_arrays", x).shape for x in arrays))
    return tuple(x._broadcast(shape) for x in arrays)


@fused
def _join(*arrays: Array, axis: int, dtype: DType) -> Array:
    return emit("concat", *(cast(x, dtype) for x in arrays), axis=axis)


def concat(arrays: Sequence[Array], /, *, axis: int | None = 0) -> Array:
    """The arrays joined along an axis, or flattened and joined if that is None."""
    parts = [require_array("concat", x) for x in arrays]
    if not parts:
        raise ValueError("concat needs at least one array")
    if axis is None:
        parts = [flatten(x) for x in parts]
    along = axis_of(axis or 0, parts[0].ndim)
    for x in parts:
        if x.ndim != parts[0].ndim or replaced(x.shape, along) != replaced(parts[0].shape, along):
            raise ValueError(
                f"the shapes {parts[0].shape} and {x.shape} differ beside axis {along}"
            )
    dtype = _dtypes.result_type(*parts)
    while len(parts) > _MAX_JOINED:
        batches = [parts[i : i + _MAX_JOINED] for i in range(0, len(parts), _MAX_JOINED)]
        parts = [_join(*batch, axis=along, dtype=dtype) for batch in batches]
    return _join(*parts, axis=along, dtype=dtype)


def stack(arrays: Sequence[Array], /, *, axis: int = 0) -> Array:
    """The arrays, which have one shape, joined along a new axis."""
    shapes = {require_array("stack", x).shape for x in arrays}
    if len(shapes) != 1:
        raise ValueError(f"stack needs arrays of one shape, got {sorted(shapes)}")
    return concat([expand_dims(x, axis) for x in arrays], axis=axis)


def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    """A view for each position along an axis."""
    return tuple(moveaxis(x, axis, 0))


@fused
def _roll(x: Array, *shifts: Any, axes: tuple[int, ...]) -> Array:
    for axis, shift in zip(axes, shifts, strict=True):
        x = emit("roll", x, axis=axis, shift=shift)
    return x


def roll(x: Array, /, shift: int | tuple[int, ...], *, axis: Axes = None) -> Array:
    """Moves the elements along, and those that leave one end to the other.

    With no axis, the array is rolled as if it were flat.
    """
    shape = require_array("roll", x).shape
    if axis is None:
        return roll(flatten(x), sum(as_tuple(shift)), axis=0)._reshape(shape)
    axes = tuple(axis_of(each, x.ndim) for each in as_tuple(axis))
    shifts = as_tuple(shift) * (1 if isinstance(shift, tuple | list) else len(axes))
    if len(shifts) != len(axes):
        raise ValueError(f"roll got the shifts {shift} for the axes {axis}")
    wrapped = (by % max(shape[each], 1) for by, each in zip(shifts, axes, strict=True))
    return _roll(x, *wrapped, axes=axes)


def repeat_evenly(x: Array, count: int, axis: int, *, whole: bool) -> Array:
    """Repeats the whole axis, or each element along it."""
    size = x.shape[axis]
    if operator.index(count) < 0:
        raise ValueError(f"cannot repeat {count} times")
    single, many = ((1, size), (count, size)) if whole else ((size, 1), (size, count))
    repeated = x._reshape(replaced(x.shape, axis, *single))._broadcast(
        replaced(x.shape, axis, *many)
    )
    return _copying.copy(repeated)._reshape(replaced(x.shape, axis, size * count))


def tile(x: Array, repetitions: tuple[int, ...], /) -> Array:
    """`x` repeated whole along each axis."""
    counts = as_tuple(repetitions)
    shape = (1,) * (len(counts) - require_array("tile", x).ndim) + x.shape
    result = _copying.copy(x)._reshape(shape)
    for axis, count in enumerate(counts, len(shape) - len(counts)):
        if count != 1:
            result = repeat_evenly(result, count, axis, whole=True)
    return result
