"""Copies, casts and writes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from envoi import _core
from envoi.array_api import _dtypes
from envoi.array_api._array import READ_ONLY, Array, require_array
from envoi.array_api._devices import DeviceLike, find_device
from envoi.array_api._dtypes import DType
from envoi.array_api._fusing import element_function, fused
from envoi.array_api._traced import Traced, apply, coordinates, current_trace, emit, size_value


@functools.cache
def _caster(dtype: DType) -> _core.ElementFunction:
    return element_function("astype", lambda x: x, lambda name, operands: [dtype])


def copy(x: Array, dtype: DType | None = None) -> Array:
    """A dense array of its own."""
    return _caster(dtype or x.dtype).unary(x)


def converted(x: Array, dtype: DType) -> Array:
    return x if x.dtype is dtype else copy(x, dtype)


def astype(x: Array, dtype: DType, /, *, copy: bool = True, device: DeviceLike = None) -> Array:
    """`x` as another dtype. With `copy=False`, it is `x` itself if nothing changes."""
    source = require_array("astype", x).device
    target = find_device(device, source)
    target._require(dtype)
    if x.dtype._kind in _dtypes.COMPLEX and dtype._kind in _dtypes.REAL:
        raise TypeError(f"astype to {dtype.name} would drop the imaginary part; use real")
    if target is source:
        return _caster(dtype).unary(x) if copy else converted(x, dtype)
    if dtype in source._lacking:
        return converted(x._dense()._copy_to(target._engine), dtype)
    return converted(x, dtype)._dense()._copy_to(target._engine)


def _scatter(data: Array, values: Array, *indices: Array) -> Array:
    return emit("scatter", data, values, *indices, combine="replace")


def _spread(memory: Array, values: Array, origin: Any, *strides: Any) -> Array:
    positions = size_value(origin, values.shape)
    for axis, stride in enumerate(strides):
        steps = apply("multiply", coordinates(values.shape, axis), size_value(stride, values.shape))
        positions = apply("add", positions, steps)
    return _scatter(memory, values, positions)


_scatter_in_place = fused(_scatter, in_place=True)
_spread_in_place = fused(_spread, in_place=True)


def _require_writable(target: Array, sources: Sequence[Array]) -> None:
    if current_trace.get() is not None or Traced in map(type, sources):
        raise _core.UnsupportedError(
            "envoi.jit cannot change an array from outside the function; pass it as an argument"
        )
    if not target._is_writable:
        raise ValueError(READ_ONLY)


def _apart_from(target: Array, source: Array) -> Array:
    return copy(source) if source._overlaps(target) else source


def write(target: Array, values: Array) -> None:
    _require_writable(target, [values])
    values = _apart_from(target, values)
    if target._is_dense:
        target._copy_from(values._dense())
        return
    reaches = [(n - 1) * stride for n, stride in zip(target.shape, target._strides, strict=True)]
    origin = -sum(reach for reach in reaches if reach < 0)
    memory = target._view((sum(map(abs, reaches)) + 1,), (), -origin)
    _spread_in_place(memory, values, origin, *target._strides)


def write_at(target: Array, indices: Sequence[Array], values: Array) -> None:
    _require_writable(target, [values, *indices])
    dense = target._dense()
    _scatter_in_place(dense, *(_apart_from(dense, each) for each in (values, *indices)))
    if dense is not target:
        write(target, dense)
