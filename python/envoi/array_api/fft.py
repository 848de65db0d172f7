"""The standard's Fourier transform extension. The transforms run in pocketfft, on the host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from envoi.array_api._array import Array, require_array
from envoi.array_api._axes import axes_of
from envoi.array_api._copying import converted
from envoi.array_api._creation import arange
from envoi.array_api._devices import DeviceLike
from envoi.array_api._dtypes import DType
from envoi.array_api._elementwise import where
from envoi.array_api._host import result_like, values_of
from envoi.array_api._manipulation import roll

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


def _transform(name: str, x: Array, *arguments: Any) -> Array:
    with np.errstate(all="ignore"):
        return result_like(x, getattr(np.fft, name)(values_of(name, x), *arguments))


def _transform_many(name: str, x: Array, sizes: _Ints, axes: _Ints, norm: _Norm) -> Array:
    if axes is None and sizes is not None:
        axes = range(-len(sizes), 0)
    return _transform(name, x, sizes, axes, norm)


def fft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The discrete Fourier transform along an axis, which is cut or padded to n."""
    return _transform("fft", x, n, axis, norm)


def ifft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The inverse of `fft`."""
    return _transform("ifft", x, n, axis, norm)


def rfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """`fft` of real values, without the negative frequencies."""
    return _transform("rfft", x, n, axis, norm)


def irfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The inverse of `rfft`, with n real values."""
    return _transform("irfft", x, n, axis, norm)


def hfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The real spectrum of a signal with Hermitian symmetry, of which `x` is the first half."""
    return _transform("hfft", x, n, axis, norm)


def ihfft(x: Array, /, *, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Array:
    """The inverse of `hfft`."""
    return _transform("ihfft", x, n, axis, norm)


def fftn(x: Array, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Array:
    """`fft` along several axes, which are cut or padded to the sizes s."""
    return _transform_many("fftn", x, s, axes, norm)


def ifftn(x: Array, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Array:
    """The inverse of `fftn`."""
    return _transform_many("ifftn", x, s, axes, norm)


def rfftn(x: Array, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Array:
    """`fftn` of real values, without the negative frequencies of the last axis."""
    return _transform_many("rfftn", x, s, axes, norm)


def irfftn(x: Array, /, *, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Array:
    """The inverse of `rfftn`."""
    return _transform_many("irfftn", x, s, axes, norm)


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
