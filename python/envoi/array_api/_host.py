"""Hands arrays to LAPACK, which NumPy carries, and takes the results back."""

from __future__ import annotations

from typing import Any

import numpy.typing as npt

from envoi.array_api import _dtypes
from envoi.array_api._array import Array, require_array
from envoi.array_api._dtypes import DType
from envoi.array_api._exchange import asarray, to_host


def floating_type(function: str, x: Array) -> DType:
    is_floating = require_array(function, x).dtype._kind in _dtypes.FLOATING
    return x.dtype if is_floating else x.device._default_float


def values_of(function: str, x: Array) -> npt.NDArray[Any]:
    """In a dtype that LAPACK has."""
    wide = _dtypes.wide(floating_type(function, x))
    return to_host(x).astype(_dtypes.to_numpy(wide), copy=False)


def result_like(x: Array, values: Any, *, force_complex: bool = False) -> Array:
    """Real or complex as `values` are, with the precision and on the device of `x`."""
    real = _dtypes.real_of(floating_type("a library call", x))
    dtype = _dtypes.complex_of(real) if force_complex or values.dtype.kind == "c" else real
    return asarray(values, dtype=dtype, device=x.device)
