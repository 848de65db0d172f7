"""Elementwise functions of one operand."""

import math

import torch

from envoi._lowering.dtypes import is_integral
from envoi._lowering.promotion import float_type
from envoi._lowering.registry import Site, lowers
from envoi._lowering.value import Value


def _float_function(name: str) -> None:
    @lowers(name)
    def handler(site: Site, x: Value) -> Value:
        return x.to(float_type(x.dtype)).apply(name)


def _rounding(name: str) -> None:
    @lowers(name)
    def handler(site: Site, x: Value) -> Value:
        return x if is_integral(x.dtype) else x.apply(name)


for _name in ("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "erf", "sigmoid"):
    _float_function(_name)
for _name in ("sin", "cos", "tan"):
    for _variant in (_name, f"a{_name}", f"{_name}h", f"a{_name}h"):
        _float_function(_variant)
for _name in ("floor", "ceil", "trunc"):
    _rounding(_name)


@lowers("round")
def round_to_even(site: Site, x: Value, decimals: int = 0) -> Value:
    if is_integral(x.dtype):
        return x
    if decimals == 0:
        return x.apply("rint")
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return (x.widened() * scale).apply("rint") / scale
    return (x.widened() / scale).apply("rint") * scale


@lowers("abs")
def absolute(site: Site, x: Value) -> Value:
    return abs(x)


@lowers("neg")
def negate(site: Site, x: Value) -> Value:
    return -x


@lowers("reciprocal")
def reciprocal(site: Site, x: Value) -> Value:
    return 1 / x.to(float_type(x.dtype))


@lowers("exp2")
def exp2(site: Site, x: Value) -> Value:
    return site.builder.literal(2, float_type(x.dtype)).apply("pow", x)


@lowers("erfc")
def erfc(site: Site, x: Value) -> Value:
    """In the tail, where 1 - erf(x) has lost its digits, this is Laplace's continued fraction."""
    x = x.to(float_type(x.dtype)).widened()
    fraction = x
    for term in range(64 if x.dtype == torch.float64 else 16, 0, -1):
        fraction = x + (term / 2) / fraction
    tail = (-x * x).apply("exp") / (fraction * math.sqrt(math.pi))
    return (x > 2).select(tail, 1 - x.apply("erf"))


@lowers("sign", "sgn")
def sign(site: Site, x: Value) -> Value:
    """The sign of NaN is 0."""
    if x.dtype.is_complex:
        return x.equal(0).select(x, x / abs(x))
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0)
