"""Elementwise arithmetic on several operands."""

import math
import operator
from collections.abc import Callable

import torch

from envoi._lowering.dtypes import HALF_TYPES, compute_type, is_integral
from envoi._lowering.promotion import float_type, promote, result_type
from envoi._lowering.registry import Site, lowers
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Operand, Value

_SMALL_POWERS: dict[float, Callable[[Value], Value]] = {
    0: lambda x: x.filled(1),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.apply("sqrt"),
    -0.5: lambda x: x.apply("rsqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def is_scalar(operand: Operand) -> bool:
    return not isinstance(operand, Value) or operand.rank == 0


def is_one(operand: Operand) -> bool:
    return isinstance(operand, int | float) and operand == 1


def _with_wide_scalar(
    site: Site, x: Operand, y: Operand, dtype: torch.dtype
) -> tuple[Value, Value]:
    """Beside a half type, a scalar on the right is not rounded to that type."""
    left = site.builder.lift(x, dtype)
    if is_scalar(y):
        return left.widened(), site.builder.lift(y, compute_type(dtype))
    return left, site.builder.lift(y, dtype)


def nonzero_divisor(divisor: Value, operator_name: str) -> Value:
    if not is_integral(divisor.dtype) or divisor.attributes.get("number"):
        return divisor
    return divisor.checked(divisor.not_equal(0), f"{operator_name}: integer division by zero")


@lowers("add")
def add(site: Site, x: Operand, other: Operand, alpha: Operand = 1) -> Value:
    left, right = promote(site.builder, x, other)
    if is_one(alpha):
        return left + right
    return left.widened() + right.widened() * site.builder.lift(alpha, right.dtype)


@lowers("sub", "subtract")
def subtract(site: Site, x: Operand, other: Operand, alpha: Operand = 1) -> Value:
    left, right = promote(site.builder, x, other)
    if is_one(alpha):
        return left - right
    return left.widened() - right.widened() * site.builder.lift(alpha, right.dtype)


@lowers("rsub")
def subtract_from(site: Site, x: Operand, other: Operand, alpha: Operand = 1) -> Value:
    return subtract(site, other, x, alpha)


@lowers("mul", "multiply")
def multiply(site: Site, x: Operand, other: Operand) -> Value:
    dtype = result_type(x, other)
    if dtype in HALF_TYPES and is_scalar(other):
        # Adding -0 changes no value, not even a zero's sign.
        return site.builder.lift(x, dtype).scale_shift(other, -0.0)
    left, right = promote(site.builder, x, other)
    return left * right


@lowers("div", "divide", "true_divide")
def divide(site: Site, x: Operand, other: Operand, rounding_mode: str | None = None) -> Value:
    dtype = result_type(x, other)
    if rounding_mode is None:
        left, right = _with_wide_scalar(site, x, other, float_type(dtype))
        return left / right
    left, right = _with_wide_scalar(site, x, other, dtype)
    if is_integral(dtype):
        return left.apply(f"{rounding_mode}_divide", nonzero_divisor(right, "div"))
    if rounding_mode == "trunc":
        return (left / right).apply("trunc")
    return _floor_divide_floats(left.widened(), right.widened())


def _floor_divide_floats(x: Value, y: Value) -> Value:
    """Python's rule, by which inf // 2 is NaN and 1 // -inf is -1."""
    remainder = x.apply("fmod", y)
    exact = (x - remainder) / y
    exact = (remainder.not_equal(0) & ((y < 0) ^ (remainder < 0))).select(exact - 1, exact)
    floor = exact.apply("floor")
    floor = (exact - floor > 0.5).select(floor + 1, floor)
    quotient = x / y
    return y.equal(0).select(quotient, exact.equal(0).select(quotient * 0, floor))


@lowers("floor_divide")
def floor_divide(site: Site, x: Operand, other: Operand) -> Value:
    return divide(site, x, other, "floor")


@lowers("remainder")
def remainder(site: Site, x: Operand, other: Operand) -> Value:
    left, right = promote(site.builder, x, other)
    if is_integral(left.dtype):
        return left % nonzero_divisor(right, "remainder")
    # A zero keeps the dividend's sign in PyTorch.
    rest = left.apply("fmod", right)
    return (rest.not_equal(0) & ((right < 0) ^ (rest < 0))).select(rest + right, rest)


@lowers("fmod", "prims::fmod")
def fmod(site: Site, x: Operand, other: Operand) -> Value:
    left, right = promote(site.builder, x, other)
    return left.apply("fmod", nonzero_divisor(right, "fmod"))


@lowers("prims::div")
def divide_like_c(site: Site, x: Operand, other: Operand) -> Value:
    return divide(site, x, other, "trunc" if is_integral(site.dtype) else None)


@lowers("pow", "prims::pow")
def power(site: Site, x: Operand, exponent: Operand) -> Value:
    base, times = promote(site.builder, x, exponent)
    if not isinstance(exponent, int | float):
        return base.apply("pow", times)
    if exponent in _SMALL_POWERS and (exponent >= 0 or not is_integral(base.dtype)):
        return _SMALL_POWERS[exponent](base if exponent == 2 else base.widened())
    return base.widened().apply("pow", times)


@lowers("square")
def square(site: Site, x: Value) -> Value:
    return power(site, x, 2)


@lowers("lerp")
def lerp(site: Site, x: Value, end: Value, weight: Operand) -> Value:
    start, end = x.widened(), end.widened()
    weight = site.builder.lift(weight, start.dtype)
    if start.dtype.is_complex:
        return start + (end - start) * weight
    near_start = abs(weight) < 0.5
    return near_start.select(start, end) + (end - start) * near_start.select(weight, weight - 1)


@lowers("addcmul")
def addcmul(site: Site, x: Value, tensor1: Value, tensor2: Value, value: Operand) -> Value:
    base, left, right = (v.widened() for v in promote(site.builder, x, tensor1, tensor2))
    return base + left * value * right


@lowers("addcdiv")
def addcdiv(site: Site, x: Value, tensor1: Value, tensor2: Value, value: Operand) -> Value:
    base, left, right = (v.widened() for v in promote(site.builder, x, tensor1, tensor2))
    return base + left * value / right


@lowers("clamp", "clip")
def clamp(site: Site, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    dtype = result_type(x, *(bound for bound in (min, max) if bound is not None))
    x = x.to(dtype)
    if min is not None and max is not None and dtype != torch.bool:
        return x.apply("clip", min, max)
    x = x if min is None else x.maximum(min)
    return x if max is None else x.minimum(max)


@lowers("clamp_min")
def clamp_min(site: Site, x: Value, min: Operand) -> Value:
    return clamp(site, x, min=min)


@lowers("clamp_max")
def clamp_max(site: Site, x: Value, max: Operand) -> Value:
    return clamp(site, x, max=max)


@lowers("nan_to_num")
def nan_to_num(
    site: Site, x: Value, nan: float | None, posinf: float | None, neginf: float | None
) -> Value:
    if is_integral(x.dtype):
        return x
    if x.dtype.is_complex:
        raise Unsupported("it is not supported for complex numbers")
    largest = torch.finfo(x.dtype).max
    result = x.equal(math.inf).select(largest if posinf is None else posinf, x)
    result = x.equal(-math.inf).select(-largest if neginf is None else neginf, result)
    return x.is_nan().select(nan or 0.0, result)


def binary(combine: Callable[[Value, Value], Value], *names: str, floats: bool = False) -> None:
    """Registers an operator that promotes its two operands, with `floats` to a float type."""

    @lowers(*names)
    def handler(site: Site, x: Operand, other: Operand) -> Value:
        dtype = float_type(result_type(x, other)) if floats else result_type(x, other)
        return combine(site.builder.lift(x, dtype), site.builder.lift(other, dtype))


def _applying(op: str) -> Callable[[Value, Value], Value]:
    return lambda left, right: left.apply(op, right)


binary(Value.maximum, "maximum", "max.other")
binary(Value.minimum, "minimum", "min.other")
binary(lambda x, y: (y.is_nan() | (x > y)).select(x, y), "fmax")
binary(lambda x, y: (y.is_nan() | (x < y)).select(x, y), "fmin")
binary(operator.and_, "bitwise_and", "__and__")
binary(operator.or_, "bitwise_or", "__or__")
binary(operator.xor, "bitwise_xor", "__xor__")
binary(_applying("shift_left"), "bitwise_left_shift", "__lshift__")
binary(_applying("shift_right"), "bitwise_right_shift", "__rshift__")
for _name in ("atan2", "copysign", "hypot", "nextafter"):
    binary(_applying(_name), _name, floats=True)
