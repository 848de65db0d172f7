"""The elementwise functions. Each body is a formula over operands of one shape and dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from envoi.array_api import _dtypes
from envoi.array_api._array import Array, require_array
from envoi.array_api._dtypes import (
    ANY,
    BOOL,
    COMPLEX,
    FLOATING,
    INTEGRAL,
    NUMERIC,
    REAL,
    REAL_FLOATING,
    DType,
)
from envoi.array_api._fusing import elementwise
from envoi.array_api._traced import apply, cast, constant_like

# An array or a Python number for the caller, and always an array inside a formula.
Operand = Any


def _unary(name: str, kinds: frozenset[str], doc: str, op: str = "") -> Callable[[Array], Array]:
    def formula(x: Array, /) -> Array:
        return apply(op or name, x)

    formula.__name__ = formula.__qualname__ = name
    formula.__doc__ = doc
    return elementwise(kinds)(formula)


def _binary(
    name: str, kinds: frozenset[str], doc: str, op: str = ""
) -> Callable[[Operand, Operand], Array]:
    def formula(x1: Operand, x2: Operand, /) -> Array:
        return apply(op or name, x1, x2)

    formula.__name__ = formula.__qualname__ = name
    formula.__doc__ = doc
    return elementwise(kinds)(formula)


_BITS = BOOL | INTEGRAL
_ORDERED = BOOL | REAL

abs = _unary("abs", NUMERIC, "The absolute value, which is real for a complex number.")
acos = _unary("acos", FLOATING, "The inverse cosine.")
acosh = _unary("acosh", FLOATING, "The inverse hyperbolic cosine.")
asin = _unary("asin", FLOATING, "The inverse sine.")
asinh = _unary("asinh", FLOATING, "The inverse hyperbolic sine.")
atan = _unary("atan", FLOATING, "The inverse tangent.")
atanh = _unary("atanh", FLOATING, "The inverse hyperbolic tangent.")
bitwise_invert = _unary("bitwise_invert", _BITS, "Every bit flipped.", "invert")
cos = _unary("cos", FLOATING, "The cosine.")
cosh = _unary("cosh", FLOATING, "The hyperbolic cosine.")
exp = _unary("exp", FLOATING, "The exponential.")
expm1 = _unary("expm1", FLOATING, "exp(x) - 1, accurate near 0.")
log = _unary("log", FLOATING, "The natural logarithm.")
log1p = _unary("log1p", FLOATING, "log(1 + x), accurate near 0.")
log2 = _unary("log2", FLOATING, "The logarithm to base 2.")
log10 = _unary("log10", FLOATING, "The logarithm to base 10.")
logical_not = _unary("logical_not", BOOL, "The opposite truth value.", "invert")
negative = _unary("negative", NUMERIC, "-x.", "negate")
signbit = _unary("signbit", REAL_FLOATING, "Whether the sign bit is set, as it is in -0.")
sin = _unary("sin", FLOATING, "The sine.")
sinh = _unary("sinh", FLOATING, "The hyperbolic sine.")
sqrt = _unary("sqrt", FLOATING, "The principal square root.")
tan = _unary("tan", FLOATING, "The tangent.")
tanh = _unary("tanh", FLOATING, "The hyperbolic tangent.")

add = _binary("add", NUMERIC, "x1 + x2.")
atan2 = _binary("atan2", REAL_FLOATING, "The angle of the point (x2, x1).")
bitwise_and = _binary("bitwise_and", _BITS, "x1 & x2.", "bit_and")
bitwise_left_shift = _binary("bitwise_left_shift", INTEGRAL, "x1 << x2.", "shift_left")
bitwise_or = _binary("bitwise_or", _BITS, "x1 | x2.", "bit_or")
bitwise_right_shift = _binary("bitwise_right_shift", INTEGRAL, "x1 >> x2.", "shift_right")
bitwise_xor = _binary("bitwise_xor", _BITS, "x1 ^ x2.", "bit_xor")
copysign = _binary("copysign", REAL_FLOATING, "The magnitude of x1 with the sign of x2.")
divide = _binary("divide", FLOATING, "x1 / x2.")
equal = _binary("equal", ANY, "x1 == x2.")
hypot = _binary("hypot", REAL_FLOATING, "sqrt(x1**2 + x2**2), with no overflow on the way.")
less = _binary("less", _ORDERED, "x1 < x2.")
less_equal = _binary("less_equal", _ORDERED, "x1 <= x2.")
logical_and = _binary("logical_and", BOOL, "Whether both are true.", "bit_and")
logical_or = _binary("logical_or", BOOL, "Whether either is true.", "bit_or")
logical_xor = _binary("logical_xor", BOOL, "Whether exactly one is true.", "bit_xor")
maximum = _binary("maximum", _ORDERED, "The larger value, or NaN if either is.")
minimum = _binary("minimum", _ORDERED, "The smaller value, or NaN if either is.")
multiply = _binary("multiply", NUMERIC, "x1 * x2.")
nextafter = _binary("nextafter", REAL_FLOATING, "The next value after x1 towards x2.")
not_equal = _binary("not_equal", ANY, "x1 != x2.")
subtract = _binary("subtract", NUMERIC, "x1 - x2.")
_power = _binary("pow", NUMERIC, "x1 ** x2.")


def _is_complex(x: Array) -> bool:
    return x.dtype._kind in COMPLEX


def _is_exact(x: Array) -> bool:
    return x.dtype._kind not in FLOATING


def _rounded(op: str, x: Array) -> Array:
    if _is_complex(x):
        return apply("complex", apply(op, real(x)), apply(op, imag(x)))
    return x if _is_exact(x) else apply(op, x)


def pow(x1: Operand, x2: Operand, /) -> Array:
    """x1 ** x2. An integer to a negative power is truncated."""
    if type(x2) is int and x2 == 2 and isinstance(x1, Array) and x1.dtype._kind in NUMERIC:
        return square(x1)
    return _power(x1, x2)


@elementwise(_ORDERED)
def greater(x1: Operand, x2: Operand, /) -> Array:
    """x1 > x2."""
    return apply("less", x2, x1)


@elementwise(_ORDERED)
def greater_equal(x1: Operand, x2: Operand, /) -> Array:
    """x1 >= x2."""
    return apply("less_equal", x2, x1)


@elementwise(REAL)
def ceil(x: Array, /) -> Array:
    """Rounds up."""
    return _rounded("ceil", x)


@elementwise(REAL)
def floor(x: Array, /) -> Array:
    """Rounds down."""
    return _rounded("floor", x)


@elementwise(REAL)
def trunc(x: Array, /) -> Array:
    """Rounds towards 0."""
    return _rounded("trunc", x)


@elementwise(NUMERIC)
def round(x: Array, /) -> Array:
    """Rounds to the nearest whole number, and ties to the even one."""
    return _rounded("rint", x)


@elementwise(NUMERIC)
def positive(x: Array, /) -> Array:
    """+x, which is a copy."""
    return x


@elementwise(NUMERIC)
def real(x: Array, /) -> Array:
    """The real part."""
    return apply("real", x) if _is_complex(x) else x


@elementwise(NUMERIC)
def imag(x: Array, /) -> Array:
    """The imaginary part."""
    return apply("imag", x) if _is_complex(x) else constant_like(x, 0)


@elementwise(NUMERIC)
def conj(x: Array, /) -> Array:
    """The complex conjugate."""
    return apply("conj", x) if _is_complex(x) else x


@elementwise(ANY)
def isnan(x: Array, /) -> Array:
    """Whether the value, or either part of it, is NaN."""
    return x != x


@elementwise(ANY)
def isinf(x: Array, /) -> Array:
    """Whether the value, or either part of it, is infinite."""
    if _is_complex(x):
        return isinf(real(x)) | isinf(imag(x))
    return x != x if _is_exact(x) else abs(x) == math.inf


@elementwise(ANY)
def isfinite(x: Array, /) -> Array:
    """Whether the value is neither infinite nor NaN."""
    if _is_complex(x):
        return isfinite(real(x)) & isfinite(imag(x))
    return x == x if _is_exact(x) else abs(x) < math.inf


@elementwise(NUMERIC)
def square(x: Array, /) -> Array:
    """x * x."""
    return x * x


@elementwise(FLOATING)
def reciprocal(x: Array, /) -> Array:
    """1 / x."""
    return 1 / x


@elementwise(NUMERIC)
def sign(x: Array, /) -> Array:
    """-1, 0, 1 or NaN. For a complex number other than 0, x / abs(x)."""
    if not _is_complex(x):
        return where(isnan(x), x, cast(x > 0, x.dtype) - cast(x < 0, x.dtype))
    # Scaled so that the modulus neither overflows nor loses digits as a subnormal.
    size = maximum(abs(real(x)), abs(imag(x)))
    scale = where(size > 1, 0.25, constant_like(size, 2.0**60))
    parts = real(x) * scale, imag(x) * scale
    modulus = hypot(*parts)
    return where(x == 0, 0, apply("complex", parts[0] / modulus, parts[1] / modulus))


@elementwise(REAL)
def floor_divide(x1: Operand, x2: Operand, /) -> Array:
    """x1 // x2, rounded down. An integer divided by 0 gives 0."""
    quotient = apply("floor_divide", x1, x2)
    return quotient if _is_exact(x1) else where(isinf(x1) | isinf(x2), x1 / x2, quotient)


@elementwise(REAL)
def remainder(x1: Operand, x2: Operand, /) -> Array:
    """x1 % x2, with the sign of x2. An integer divided by 0 leaves 0."""
    rest = apply("remainder", x1, x2)
    return rest if _is_exact(x1) else where(rest == 0, copysign(0, x2), rest)


@elementwise(REAL_FLOATING)
def logaddexp(x1: Operand, x2: Operand, /) -> Array:
    """log(exp(x1) + exp(x2)), with no overflow on the way."""
    # Near a result of 0 the two terms cancel, so they get all the digits that the device has.
    first, second = cast(x1, x1.device._default_float), cast(x2, x1.device._default_float)
    high, low = maximum(first, second), minimum(first, second)
    gap = where(first == second, 0, low - high)
    # exp magnifies the rounding of the gap, so Knuth's two-sum recovers what was lost.
    part = gap - low
    lost = where(isfinite(part), (low - (gap - part)) - (high + part), 0)
    ratio = exp(gap)
    return cast(high + (log1p(ratio) + lost * ratio / (1 + ratio)), x1.dtype)


def _promote_choices(function: str, operands: Sequence[Any]) -> Sequence[DType]:
    condition, *choices = operands
    _dtypes.require_kind(function, require_array(function, condition).dtype, BOOL)
    if not any(isinstance(choice, Array) for choice in choices):
        choices.append(condition)
    dtype = _dtypes.result_type(*choices)
    return [condition.dtype, dtype, dtype]


@elementwise(_promote_choices)
def where(condition: Array, x1: Operand, x2: Operand, /) -> Array:
    """x1 where `condition` is true, and x2 elsewhere."""
    return apply("select", condition, x1, x2)


def _promote_bounds(function: str, operands: Sequence[Any]) -> Sequence[DType]:
    x = operands[0]
    _dtypes.require_kind(function, x.dtype, REAL)
    for bound in operands[1:]:
        dtype = bound.dtype if isinstance(bound, Array) else _dtypes.result_type(x, bound)
        _dtypes.require_kind(
            f"{function} of {x.dtype.name}", dtype, _BITS if _is_exact(x) else _ORDERED
        )
    return [x.dtype] * 3


@elementwise(_promote_bounds)
def _clip(x: Array, low: Operand, high: Operand, /) -> Array:
    return apply("clip", x, low, high)


def clip(x: Array, /, min: Operand = None, max: Operand = None) -> Array:
    """`x`, in its own dtype, held between the bounds that are given. NaN in any of them wins."""
    if require_array("clip", x).dtype._kind not in INTEGRAL:
        return _clip(x, -math.inf if min is None else min, math.inf if max is None else max)
    limits = _dtypes.iinfo(x)
    return _clip(x, _bound_within(limits, min, limits.min), _bound_within(limits, max, limits.max))


def _bound_within(limits: _dtypes.IntegerInfo, bound: Operand, default: int) -> Operand:
    """A bound beyond the dtype's range must not wrap into it."""
    if bound is None or isinstance(bound, int):
        return default if bound is None else min(max(bound, limits.min), limits.max)
    is_wider = isinstance(bound, Array) and not _dtypes.can_cast(bound, limits.dtype)
    return (
        clip(bound, limits.min, limits.max) if is_wider and bound.dtype._kind in INTEGRAL else bound
    )
