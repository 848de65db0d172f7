"""The standard's Fourier transform extension."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Literal

from envoi.array_api import _dtypes
from envoi.array_api._array import Array, require_array
from envoi.array_api._axes import axes_of, axis_of
from envoi.array_api._copying import converted, copy
from envoi.array_api._creation import arange, zeros
from envoi.array_api._devices import DeviceLike
from envoi.array_api._dtypes import DType
from envoi.array_api._elementwise import conj, imag, real, sqrt, where
from envoi.array_api._fusing import fused
from envoi.array_api._host import floating_type
from envoi.array_api._manipulation import concat, moveaxis, roll
from envoi.array_api._traced import apply, cast, emit, size_value

__all__ = [
    "fft",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfftn",
    "rfft",
    "rfftfreq",
    "rfftn",
]

_Norm = Literal["backward", "ortho", "forward"]
_Ints = Sequence[int] | None


_OPPOSITE_NORMS: dict[str, _Norm] = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


@fused
def _transform_rows(x: Array, length: Any, *, kind: str, norm: _Norm) -> Array:
    """The IR's transform holds a complex number as a last axis of its two parts."""
    if kind != "real_forward":
        parts = (part._reshape((*x.shape, 1)) for part in (real(x), imag(x)))
        x = emit("concat", *parts, axis=x.ndim)
    result: Array = emit("fft", x, kind=kind, lengths=[length])
    count = cast(size_value(length, result.shape), result.dtype)
    if norm == "ortho":
        result = result / sqrt(count)
    elif (norm == "forward") == kind.endswith("forward"):
        result = result / count
    if kind == "real_inverse":
        return result
    last = result.ndim - 1
    return apply(
        "complex", *(result._slice(last, i, 1)._reshape(result.shape[:-1]) for i in (0, 1))
    )


def _resized(rows: Array, length: int) -> Array:
    """Cut, or padded with zeros."""
    missing = length - rows.shape[-1]
    if missing <= 0:
        return rows[..., :length]
    padding = zeros((*rows.shape[:-1], missing), dtype=rows.dtype, device=rows.device)
    return concat([rows, padding], axis=-1)


def _transform(name: str, kind: str, x: Array, n: int | None, axis: int, norm: _Norm) -> Array:
    given = floating_type(name, x)
    norm = norm or "backward"
    if norm not in _OPPOSITE_NORMS:
        raise ValueError(f"{name}: norm must be 'backward', 'ortho' or 'forward', not {norm!r}")
    wide = _dtypes.wide(given)
    if kind == "real_forward":
        _dtypes.require_kind(name, wide, _dtypes.FLOATING - _dtypes.COMPLEX)
    else:
        wide = _dtypes.complex_of(_dtypes.real_of(wide))
    rows = moveaxis(converted(x, wide), axis_of(axis, x.ndim), -1)
    is_halved = kind == "real_inverse"
    usual = 2 * (rows.shape[-1] - 1) if is_halved else rows.shape[-1]
    length = usual if n is None else operator.index(n)
    if length < 1:
        raise ValueError(f"{name} needs at least 1 point, not {length}")
    rows = _resized(rows, length // 2 + 1 if is_halved else length)
    result = moveaxis(_transform_rows(rows, length, kind=kind, norm=norm), -1, axis)
    return converted(result, _dtypes.real_of(given)) if is_halved else result


def _lengths_and_axes(name: str, x: Array, s: _Ints, axes: _Ints) -> list[tuple[int | None, int]]:
    ndim = require_array(name, x).ndim
    chosen = list(range(-(ndim if s is None else len(s)), 0) if axes is None else axes)
    if s is None:
        return [(None, axis) for axis in chosen]
    if len(s) != len(chosen):
        raise ValueError(f"{name} got {len(s)} sizes for {len(chosen)} axes")
    sizes = (x.shape[axis_of(axis, ndim)] for axis in chosen)
    return [(size if n == -1 else n, axis) for n, axis, size in zip(s, chosen, sizes, strict=True)]


def _transform_each(
    name: str, kind: str, x: Array, steps: Sequence[tuple[int | None, int]], norm: _Norm
) -> Array:
    for n, axis in steps:
        x = _transform(name, kind, x, n, axis, norm)
    return x


def fft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The discrete Fourier transform along an axis, which is cut or padded to n."""
    return _transform("fft", "forward", x, n, axis, norm)


def ifft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The inverse of `fft`."""
    return _transform("ifft", "inverse", x, n, axis, norm)


def rfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """`fft` of real values, without the negative frequencies."""
    return _transform("rfft", "real_forward", x, n, axis, norm)


def irfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The inverse of `rfft`, with n real values."""
    return _transform("irfft", "real_inverse", x, n, axis, norm)


def _opposite(norm: _Norm) -> _Norm:
    return _OPPOSITE_NORMS.get(norm or "backward", norm)


def hfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The real spectrum of a signal with Hermitian symmetry, of which `x` is the first half."""
    half = conj(converted(x, floating_type("hfft", x)))
    return _transform("hfft", "real_inverse", half, n, axis, _opposite(norm))


def ihfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The inverse of `hfft`."""
    return conj(_transform("ihfft", "real_forward", x, n, axis, _opposite(norm)))


def fftn(x: Array, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Array:
    """`fft` along several axes, which are cut or padded to the sizes s."""
    steps = _lengths_and_axes("fftn", x, s, axes)
    return _transform_each("fftn", "forward", x, steps[::-1], norm) if steps else copy(x)


def ifftn(x: Array, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Array:
    """The inverse of `fftn`."""
    steps = _lengths_and_axes("ifftn", x, s, axes)
    return _transform_each("ifftn", "inverse", x, steps[::-1], norm) if steps else copy(x)


def rfftn(x: Array, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Array:
    """`fftn` of real values, without the negative frequencies of the last axis."""
    steps = _lengths_and_axes("rfftn", x, s, axes)
    half = _transform("rfftn", "real_forward", x, *steps[-1], norm)
    return _transform_each("rfftn", "forward", half, steps[-2::-1], norm)


def irfftn(x: Array, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Array:
    """The inverse of `rfftn`."""
    steps = _lengths_and_axes("irfftn", x, s, axes)
    half = _transform_each("irfftn", "inverse", x, steps[:-1], norm)
    return _transform("irfftn", "real_inverse", half, *steps[-1], norm)


def _frequencies(cycles: Array, n: int, d: float, dtype: DType | None) -> Array:
    if n < 1:
        raise ValueError(f"a window has at least 1 sample, not {n}")
    frequencies = cycles / float(n * d)
    return converted(frequencies, cycles.device._require(dtype or frequencies.dtype))


def fftfreq(
    n: int, /, *, d: float = 1.0, dtype: DType | None = None, device: DeviceLike = None
) -> Array:
    """The frequency of each result of `fft`, for samples that are d apart."""
    cycles = arange(n, device=device)
    return _frequencies(where(cycles < (n + 1) // 2, cycles, cycles - n), n, d, dtype)


def rfftfreq(
    n: int, /, *, d: float = 1.0, dtype: DType | None = None, device: DeviceLike = None
) -> Array:
    """The frequency of each result of `rfft`, for samples that are d apart."""
    return _frequencies(arange(n // 2 + 1, device=device), n, d, dtype)


def _shift(function: str, x: Array, axes: int | _Ints, direction: int) -> Array:
    chosen = axes_of(axes, require_array(function, x).ndim)
    return roll(x, tuple(direction * (x.shape[axis] // 2) for axis in chosen), axis=chosen)


def fftshift(x: Array, /, *, axes: int | _Ints = None) -> Array:
    """Moves the zero frequency to the middle."""
    return _shift("fftshift", x, axes, 1)


def ifftshift(x: Array, /, *, axes: int | _Ints = None) -> Array:
    """The inverse of `fftshift`."""
    return _shift("ifftshift", x, axes, -1)
