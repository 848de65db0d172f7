"""softmax(scale * q @ k + biases) @ v.

A `masked_fill` is left alone: it hides a NaN, and the kernels, which add their mask, do not.
"""

import math
from dataclasses import dataclass

import torch

from envoi._lowering.matching import before_rounding, operand_orders, split_scale
from envoi._lowering.ops.matmul import attend, unrepeated_heads
from envoi._lowering.value import Value, compute_type

_MAX_DEPTH = 8


@dataclass(frozen=True)
class _Scores:
    """scale * product + sum(factor * bias)."""

    product: Value
    scale: float = 1.0
    # Each has the elements of the product, though maybe another shape.
    biases: tuple[tuple[Value, float], ...] = ()


def _unwrapped(value: Value, dtype: torch.dtype) -> Value:
    """Skips reshapes, and casts between `dtype` and the wider type in which attention computes."""
    harmless = (dtype, compute_type(dtype))
    while value.op in ("reshape", "cast") and value.inputs[0].dtype in harmless:
        value = value.inputs[0]
    return value


def _scores(value: Value, dtype: torch.dtype, depth: int = _MAX_DEPTH) -> _Scores | None:
    value = _unwrapped(value, dtype)
    if value.op == "matmul":
        return _Scores(value)
    if depth == 0:
        return None
    if (scaled := split_scale(value)) and (inner := _scores(scaled[0], dtype, depth - 1)):
        factor = scaled[1]
        if not 0 < factor < math.inf:
            return None
        biases = tuple((bias, weight * factor) for bias, weight in inner.biases)
        return _Scores(inner.product, inner.scale * factor, biases)
    for scores, bias in operand_orders(value, "add"):
        if inner := _scores(scores, dtype, depth - 1):
            return _Scores(inner.product, inner.scale, (*inner.biases, (bias, 1.0)))
    return None


def _mask(scores: _Scores) -> Value | None:
    shape = scores.product.shape
    bias: Value | None = None
    for term, factor in scores.biases:
        term = term if factor == 1 else term.scale_shift(factor, -0.0)
        # The later term's shape is kept, so that its broadcast stays one.
        bias = term if bias is None else bias.reshape(term.shape) + term
    return None if bias is None else bias.reshape(shape)


def _has_other_uses(weights: Value, softmax: Value) -> bool:
    """The scores are then computed anyway, and a fused kernel would compute them again."""
    shared = weights.builder.shared
    while weights is not softmax and weights.id not in shared:
        weights = weights.inputs[0]
    return weights.id in shared


def attention(value: Value) -> Value | None:
    weights, values = value.inputs
    softmax = _unwrapped(weights, value.dtype)
    if softmax.op != "softmax" or not (scores := _scores(softmax.inputs[0], value.dtype)):
        return None
    queries, keys = scores.product.inputs
    rows, columns = scores.product.shape[-2:]
    if (
        _has_other_uses(weights, softmax)
        or weights.shape[-2:] != (rows, columns)
        or softmax.shape[-1] != columns
        or keys.rank != queries.rank
        or values.rank != weights.rank
        or any(x.dtype != values.dtype for x in (queries, keys, *(b for b, _ in scores.biases)))
    ):
        return None
    scale, keys = scores.scale, keys.move(-1, -2)
    if (scaled := split_scale(queries)) and 0 < scaled[1] < math.inf:
        queries, scale = before_rounding(scaled[0]), scale * scaled[1]
    values = values.reshape((*queries.shape[:-2], *values.shape[-2:]))
    flags = {"causal": False, "zero_masked_rows": False, "wide_weights": False}
    attended = attend(queries, keys, values, _mask(scores), scale=scale, **flags)
    return attended.reshape(value.shape)


def _by_groups(left: Value, right: Value) -> Value:
    """left @ right, where each head of `right` serves several of `left` in a row."""
    batch, heads, rows, depth = left.shape
    groups = right.shape[1]
    product = left.reshape((batch, groups, heads // groups * rows, depth)).then("matmul", right)
    return product.reshape((batch, heads, rows, right.shape[-1]))


def capped_scores(value: Value) -> Value | None:
    """No device has attention with tanh(scores), but its keys still need not be repeated."""
    scores = _scores(value.inputs[0], value.dtype)
    if scores is None or scores.biases or scores.product.dtype != value.dtype:
        return None
    queries, keys = scores.product.inputs[0], scores.product.inputs[1].move(-1, -2)
    if (plain := unrepeated_heads(keys)) is keys:
        return None
    product = _by_groups(queries, plain.move(-1, -2)).reshape(value.shape)
    return product.scale_shift(scores.scale, -0.0).apply("tanh")


def grouped_values(value: Value) -> Value | None:
    """Nor need the values, in any attention that is not one node."""
    weights, values = value.inputs
    if (plain := unrepeated_heads(values)) is values:
        return None
    return _by_groups(weights, plain)
