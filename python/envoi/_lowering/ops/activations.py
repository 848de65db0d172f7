"""Activation functions."""

import torch

from envoi._lowering.dtypes import is_integral
from envoi._lowering.registry import Site, lowers
from envoi._lowering.shapes import axis_of
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Operand, Value


@lowers("relu")
def relu(site: Site, x: Value) -> Value:
    return x.maximum(0)


@lowers("hardtanh")
def hardtanh(site: Site, x: Value, min_val: Operand, max_val: Operand) -> Value:
    """Unlike clamp, it keeps an integer type whatever the bounds are."""
    if is_integral(x.dtype) and not x.dtype.is_signed and isinstance(min_val, int | float):
        min_val = max(min_val, 0)
    return x.apply("clip", min_val, max_val)


@lowers("relu6")
def relu6(site: Site, x: Value) -> Value:
    return x.apply("clip", 0, 6)


@lowers("silu")
def silu(site: Site, x: Value) -> Value:
    return x.apply("silu")


@lowers("gelu")
def gelu(site: Site, x: Value, approximate: str) -> Value:
    if approximate not in ("none", "tanh"):
        raise Unsupported(f"the approximation {approximate!r} is not supported")
    return x.apply("gelu" if approximate == "none" else "gelu_tanh")


@lowers("hardsigmoid")
def hardsigmoid(site: Site, x: Value) -> Value:
    return (x.widened() + 3).apply("clip", 0, 6) / 6


@lowers("hardswish")
def hardswish(site: Site, x: Value) -> Value:
    x = x.widened()
    return x * (x + 3).apply("clip", 0, 6) / 6


@lowers("leaky_relu")
def leaky_relu(site: Site, x: Value, negative_slope: Operand) -> Value:
    return (x > 0).select(x, x.scale_shift(negative_slope, -0.0))


@lowers("softshrink")
def softshrink(site: Site, x: Value, lambd: Operand) -> Value:
    limit = site.builder.lift(lambd, x.dtype)
    return x - x.apply("clip", -limit, limit)


@lowers("prelu")
def prelu(site: Site, x: Value, weight: Value) -> Value:
    slope = weight.reshape([]) if weight.count == 1 else weight.placed(1, x.rank)
    return (x > 0).select(x, x * slope)


@lowers("elu")
def elu(site: Site, x: Value, alpha: Operand, scale: Operand, input_scale: Operand) -> Value:
    x = x.widened()
    return (x > 0).select(x, (x * input_scale).apply("expm1") * alpha) * scale


@lowers("softplus")
def softplus(site: Site, x: Value, beta: Operand = 1, threshold: Operand = 20) -> Value:
    x = x.widened()
    scaled = x * beta
    return (scaled > threshold).select(x, scaled.apply("exp").apply("log1p") / beta)


@lowers("mish")
def mish(site: Site, x: Value) -> Value:
    x = x.widened()
    return x * x.apply("exp").apply("log1p").apply("tanh")


@lowers("log_sigmoid")
def log_sigmoid(site: Site, x: Value) -> Value:
    x = x.widened()
    return x.minimum(0) - (-abs(x)).apply("exp").apply("log1p")


@lowers("threshold")
def threshold(site: Site, x: Value, threshold: Operand, value: Operand) -> Value:
    return (x.widened() <= threshold).select(value, x)


@lowers("glu")
def glu(site: Site, x: Value, dim: int) -> Value:
    axis = axis_of(dim, x.rank)
    half = x.shape[axis] // 2
    return x.slice(axis, 0, half) * x.slice(axis, half, half).apply("sigmoid")


@lowers("softmax", "_softmax", "special_softmax")
def softmax(
    site: Site, x: Value, dim: int, dtype: torch.dtype | None = None, half_to_float: bool = False
) -> Value:
    rows = x.to(site.dtype).with_rank(max(x.rank, 1)).move(dim, -1)
    return rows.then("softmax").move(-1, dim).reshape(x.shape)


@lowers("_safe_softmax")
def safe_softmax(site: Site, x: Value, dim: int, dtype: torch.dtype | None) -> Value:
    axes = [axis_of(dim, x.rank)] if x.rank else []
    all_masked = x.equal(-torch.inf).reduce("minimum", axes)
    return all_masked.select(0, softmax(site, x, dim))


@lowers("log_softmax", "_log_softmax", "special_log_softmax")
def log_softmax(
    site: Site, x: Value, dim: int, dtype: torch.dtype | None = None, half_to_float: bool = False
) -> Value:
    if x.count == 0:
        return x
    x, axes = x.to(site.dtype).widened(), [axis_of(dim, x.rank)] if x.rank else []
    shifted = x - x.reduce("maximum", axes)
    return shifted - shifted.apply("exp").reduce("sum", axes).apply("log")
