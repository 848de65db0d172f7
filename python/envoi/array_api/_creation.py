"""The functions that make new arrays."""

from __future__ import annotations

import math
import operator
from typing import Any, Literal

from envoi.array_api import _copying, _dtypes
from envoi.array_api._array import Array, require_array
from envoi.array_api._axes import shape_of
from envoi.array_api._devices import Device, DeviceLike, find_device
from envoi.array_api._dtypes import DType, Scalar
from envoi.array_api._elementwise import imag, real, where
from envoi.array_api._exchange import asarray
from envoi.array_api._fusing import common_device, fused
from envoi.array_api._traced import apply, cast, coordinates, current_trace, emit, size_value


def _device(device: DeviceLike) -> Device:
    trace = current_trace.get()
    return find_device(device, None if trace is None else trace.device)


def full(
    shape: int | tuple[int, ...],
    fill_value: Scalar,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
) -> Array:
    """An array of one value, whose Python type gives the dtype if that is left out."""
    value = asarray(fill_value, dtype=dtype, device=_device(device))
    if value.ndim != 0:
        raise ValueError(f"the fill value must be a number, but has the shape {value.shape}")
    return _copying.copy(value._broadcast(shape_of(shape)))


def zeros(
    shape: int | tuple[int, ...], *, dtype: DType | None = None, device: DeviceLike = None
) -> Array:
    """An array of zeros."""
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(
    shape: int | tuple[int, ...], *, dtype: DType | None = None, device: DeviceLike = None
) -> Array:
    """An array of ones."""
    return full(shape, 1.0, dtype=dtype, device=device)


def empty(
    shape: int | tuple[int, ...], *, dtype: DType | None = None, device: DeviceLike = None
) -> Array:
    """An array whose values are unspecified."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(
    x: Array, /, fill_value: Scalar, *, dtype: DType | None = None, device: DeviceLike = None
) -> Array:
    """`full`, with the shape of `x`, and by default its dtype and device."""
    shape = require_array("full_like", x).shape
    return full(shape, fill_value, dtype=dtype or x.dtype, device=find_device(device, x.device))


def zeros_like(x: Array, /, *, dtype: DType | None = None, device: DeviceLike = None) -> Array:
    """`zeros`, with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: Array, /, *, dtype: DType | None = None, device: DeviceLike = None) -> Array:
    """`ones`, with the shape of `x`, and by default its dtype and device."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: Array, /, *, dtype: DType | None = None, device: DeviceLike = None) -> Array:
    """`empty`, with the shape of `x`, and by default its dtype and device."""
    return zeros_like(x, dtype=dtype, device=device)


@fused
def _steps(start: Array, step: Array, length: Any, *, dtype: DType) -> Array:
    return cast(start + cast(emit("iota", length=length), step.dtype) * step, dtype)


def arange(
    start: int | float,
    /,
    stop: int | float | None = None,
    step: int | float = 1,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
) -> Array:
    """start, start + step, ..., up to but not including stop."""
    target = _device(device)
    first, end, stride = map(_as_number, (0, start, step) if stop is None else (start, stop, step))
    if stride == 0:
        raise ValueError("arange: the step is 0")
    is_integral = dtype is not None and _dtypes.isdtype(dtype, "integral")
    if is_integral and all(number % 1 == 0 for number in (first, end, stride)):
        first, end, stride = int(first), int(end), int(stride)
    is_whole = all(isinstance(number, int) for number in (first, end, stride))
    length = max(-((first - end) // stride) if is_whole else math.ceil((end - first) / stride), 0)
    dtype = target._require(dtype or (_dtypes.int64 if is_whole else target._default_float))
    if dtype._kind in _dtypes.INTEGRAL and is_whole:
        limits = _dtypes.iinfo(dtype)
        ends = [first, first + (length - 1) * stride] if length else []
        if not all(limits.min <= number <= limits.max for number in ends):
            raise OverflowError(f"arange: {ends[0]} to {ends[1]} is out of range for {dtype.name}")
        # Wrapping arithmetic is exact, since every result is in range.
        terms = asarray([first % 2**64, stride % 2**64], dtype=_dtypes.uint64, device=target)
    else:
        terms = asarray([first, stride], dtype=target._default_float, device=target)
    return _steps(terms[0], terms[1], length, dtype=dtype)


def _as_number(value: Any) -> Any:
    try:
        return operator.index(value)
    except TypeError:
        return float(value)


def _between(start: Array, stop: Array, length: Any, intervals: Any) -> Array:
    position = cast(emit("iota", length=length), start.dtype)
    count = cast(size_value(intervals), start.dtype)
    # stop - start may overflow, and then each end is divided first.
    span = stop - start
    plain = start + position * (span / count)
    halves = 2 * (start / 2 + position * ((stop / 2 - start / 2) / count))
    inside = where(abs(span) < math.inf, plain, halves)
    return where(position == 0, start, where(position == count, stop, inside))


@fused
def _linspace(start: Array, stop: Array, length: Any, intervals: Any, *, dtype: DType) -> Array:
    if start.dtype._kind not in _dtypes.COMPLEX:
        return cast(_between(start, stop, length, intervals), dtype)
    parts = (_between(part(start), part(stop), length, intervals) for part in (real, imag))
    return cast(apply("complex", *parts), dtype)


def linspace(
    start: int | float | complex,
    stop: int | float | complex,
    /,
    num: int,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    endpoint: bool = True,
) -> Array:
    """`num` evenly spaced values from start to stop."""
    target = _device(device)
    (length,) = shape_of(num)
    ends = [asarray(end, device=target) if isinstance(end, Array) else end for end in (start, stop)]
    wide = _dtypes.result_type(target._default_float, *ends)
    first, last = (asarray(end, dtype=wide, device=target) for end in ends)
    intervals = length - 1 if endpoint else length
    return _linspace(first, last, length, intervals, dtype=target._require(dtype or wide))


@fused
def _keep_diagonals(x: Array, lowest: Any, highest: Any) -> Array:
    diagonal = coordinates(x.shape, x.ndim - 1) - coordinates(x.shape, x.ndim - 2)
    return where((diagonal >= size_value(lowest)) & (diagonal <= size_value(highest)), x, False)


def _band(function: str, x: Array, lowest: float, highest: float) -> Array:
    if require_array(function, x).ndim < 2:
        raise ValueError(f"{function} needs 2 or more dimensions, not {x.ndim}")
    rows, columns = x.shape[-2:]
    return _keep_diagonals(x, *(min(max(k, -rows), columns) for k in (lowest, highest)))


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DType | None = None,
    device: DeviceLike = None,
) -> Array:
    """A matrix with ones on the k-th diagonal above the main one."""
    shape = shape_of((n_rows, n_rows if n_cols is None else n_cols))
    one = asarray(1.0, dtype=dtype, device=_device(device))
    return _band("eye", one._broadcast(shape), operator.index(k), operator.index(k))


def tril(x: Array, /, *, k: int = 0) -> Array:
    """`x` with zeros above the k-th diagonal."""
    return _band("tril", x, -math.inf, operator.index(k))


def triu(x: Array, /, *, k: int = 0) -> Array:
    """`x` with zeros below the k-th diagonal."""
    return _band("triu", x, operator.index(k), math.inf)


def meshgrid(*arrays: Array, indexing: Literal["xy", "ij"] = "xy") -> tuple[Array, ...]:
    """Coordinate arrays from coordinate vectors. "xy" swaps the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}")
    if not arrays:
        return ()
    common_device("meshgrid", [require_array("meshgrid", array) for array in arrays])
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shape = tuple(arrays[axis].size for axis in axes)
    lines = (
        array._reshape(tuple(array.size if each == axis else 1 for each in range(len(shape))))
        for array, axis in zip(arrays, axes, strict=True)
    )
    return tuple(_copying.copy(line._broadcast(shape)) for line in lines)
