"""The dtypes, and how they promote."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

Scalar = bool | int | float | complex


class Array(Protocol):
    """What this module reads of an array, whose class needs the dtypes."""

    @property
    def dtype(self) -> DType: ...
    @property
    def device(self) -> Any: ...


@dataclass(frozen=True, eq=False, slots=True)
class DType:
    """The type of an array's elements. There is one object for each."""

    name: str
    _kind: str
    _bits: int

    def __repr__(self) -> str:
        return f"envoi.array_api.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)


BOOL = frozenset({"bool"})
INTEGRAL = frozenset({"signed integer", "unsigned integer"})
REAL_FLOATING = frozenset({"real floating"})
COMPLEX = frozenset({"complex floating"})
FLOATING = REAL_FLOATING | COMPLEX
REAL = INTEGRAL | REAL_FLOATING
NUMERIC = REAL | COMPLEX
ANY = BOOL | NUMERIC

bool_ = DType("bool", "bool", 8)
int8, int16, int32, int64 = (DType(f"int{n}", "signed integer", n) for n in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (DType(f"uint{n}", "unsigned integer", n) for n in (8, 16, 32, 64))
float16, float32, float64 = (DType(f"float{n}", "real floating", n) for n in (16, 32, 64))
bfloat16 = DType("bfloat16", "real floating", 16)
complex64, complex128 = (DType(f"complex{n}", "complex floating", n) for n in (64, 128))

# In the order of the core's DType.
ALL = (
    *(bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64),
    *(float16, bfloat16, float32, float64, complex64, complex128),
)
_BY_NAME = {dtype.name: dtype for dtype in ALL}
_KINDS = {kind: frozenset({kind}) for kind in ANY} | {"integral": INTEGRAL, "numeric": NUMERIC}


def named(name: str) -> DType:
    if name not in _BY_NAME:
        raise TypeError(f"the dtype {name} is not supported")
    return _BY_NAME[name]


def checked(dtype: object) -> DType:
    if not isinstance(dtype, DType):
        raise TypeError(f"expected a dtype of envoi.array_api, got {dtype!r}")
    return dtype


def require_kind(function: str, dtype: DType, kinds: frozenset[str]) -> None:
    if dtype._kind not in kinds:
        raise TypeError(f"{function} takes a {' or '.join(sorted(kinds))} array, not {dtype.name}")


def real_of(dtype: DType) -> DType:
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


def complex_of(dtype: DType) -> DType:
    return complex128 if real_of(dtype) is float64 else complex64


def wide(dtype: DType) -> DType:
    """The dtype in which a result of several steps is computed."""
    return float32 if dtype in (float16, bfloat16) else dtype


def to_numpy(dtype: DType) -> np.dtype[Any]:
    """NumPy lacks bfloat16, which gets the dtype that holds its values."""
    return np.dtype("float32" if dtype is bfloat16 else dtype.name)


def _category(dtype: DType) -> int:
    return 0 if dtype is bool_ else 1 if dtype._kind in INTEGRAL else 2


def kind_rank(dtype: DType) -> int:
    """bool < integers < real floats < complex."""
    return _category(dtype) + (dtype._kind in COMPLEX)


@functools.cache
def promote(left: DType, right: DType) -> DType:
    """The standard's table. Beyond it, the operand of the higher kind gives its dtype."""
    if left is right or _category(left) != _category(right):
        return max(left, right, key=_category)
    if left._kind in FLOATING:
        real = float64 if float64 in (real_of(left), real_of(right)) else float32
        return complex_of(real) if COMPLEX & {left._kind, right._kind} else real
    if left._kind == right._kind:
        return left if left._bits > right._bits else right
    signed, unsigned = (left, right) if left._kind == "signed integer" else (right, left)
    if unsigned is uint64:
        raise TypeError(f"no dtype holds both {signed.name} and uint64; use astype")
    return named(f"int{max(signed._bits, 2 * unsigned._bits)}")


def promote_with_scalar(dtype: DType, scalar: Scalar, default_float: DType) -> DType:
    """A Python number takes the array's dtype, unless it is of a higher kind."""
    if isinstance(scalar, complex):
        return complex_of(dtype if dtype._kind in FLOATING else default_float)
    if isinstance(scalar, float):
        return dtype if dtype._kind in FLOATING else default_float
    return int64 if dtype is bool_ and not isinstance(scalar, bool) else dtype


def result_type(*arrays_and_dtypes: Array | DType | Scalar) -> DType:
    """The dtype that the promotion rules give for these arrays, dtypes and Python numbers."""
    typed = [item for item in arrays_and_dtypes if not isinstance(item, Scalar)]
    if not typed:
        raise ValueError("result_type needs at least one array or dtype")
    dtype = functools.reduce(promote, map(_dtype_of, typed))
    devices = (item.device for item in typed if not isinstance(item, DType))
    default_float = next((device._default_float for device in devices), float64)
    for item in arrays_and_dtypes:
        if isinstance(item, Scalar):
            dtype = promote_with_scalar(dtype, item, default_float)
    return dtype


def can_cast(from_: Array | DType, to: DType, /) -> bool:
    """Whether the standard's promotion rules turn `from_` into `to`."""
    source, target = _dtype_of(from_), checked(to)
    try:
        return _category(source) == _category(target) and promote(source, target) is target
    except TypeError:
        return False


def isdtype(dtype: DType, kind: DType | str | tuple[DType | str, ...]) -> bool:
    """Whether `dtype` is `kind`, is of a kind such as "integral", or matches one of a tuple."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return checked(dtype) is checked(kind)
    if kind not in _KINDS:
        raise ValueError(f"unknown kind {kind!r}: expected one of {sorted(_KINDS)}")
    return checked(dtype)._kind in _KINDS[kind]


def _dtype_of(item: object) -> DType:
    return checked(getattr(item, "dtype", item))


@dataclass(frozen=True, slots=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True, slots=True)
class IntegerInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: Array | DType, /) -> FloatInfo:
    """The limits of a floating-point dtype, or of the parts of a complex one."""
    dtype = real_of(_dtype_of(type))
    if dtype._kind not in REAL_FLOATING:
        raise ValueError(f"finfo takes a floating-point dtype, not {dtype.name}")
    formats = {float16: (10, 15), bfloat16: (7, 127), float32: (23, 127), float64: (52, 1023)}
    fraction_bits, max_exponent = formats[dtype]
    eps = 2.0**-fraction_bits
    largest = (2 - eps) * 2.0**max_exponent
    return FloatInfo(dtype._bits, eps, largest, -largest, 2.0 ** (1 - max_exponent), dtype)


def iinfo(type: Array | DType, /) -> IntegerInfo:
    """The limits of an integer dtype."""
    dtype = _dtype_of(type)
    if dtype._kind not in INTEGRAL:
        raise ValueError(f"iinfo takes an integer dtype, not {dtype.name}")
    lowest = -(2 ** (dtype._bits - 1)) if dtype._kind == "signed integer" else 0
    return IntegerInfo(dtype._bits, lowest + 2**dtype._bits - 1, lowest, dtype)
