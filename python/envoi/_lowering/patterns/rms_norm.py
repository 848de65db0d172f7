"""x * rsqrt(mean(x * x) + epsilon) * weight."""

from envoi._lowering.matching import beneath, is_same, number_in, operand_orders
from envoi._lowering.value import Value


def _epsilon(radicand: Value, x: Value) -> float | None:
    """If the radicand is mean(x * x, -1) + epsilon."""
    for mean, epsilon in operand_orders(radicand, "add"):
        if mean.op != "divide" or number_in(mean.inputs[1]) != x.shape[-1]:
            continue
        total = mean.inputs[0]
        if total.op != "reduce" or total.attributes != {"kind": "sum", "axes": [x.rank - 1]}:
            continue
        squares = total.inputs[0]
        if squares.op == "multiply" and all(is_same(factor, x) for factor in squares.inputs):
            return number_in(epsilon)
    return None


def rms_norm(value: Value) -> Value | None:
    candidates = [(x, scale, "rsqrt") for x, scale in operand_orders(value, "multiply")]
    if value.op == "divide":
        candidates = [(value.inputs[0], value.inputs[1], "sqrt")]
    for x, scale, root in candidates:
        scale = beneath(scale, "broadcast")
        if scale.op == root and x.rank and (epsilon := _epsilon(scale.inputs[0], x)) is not None:
            return _unweighted(x, epsilon)
    return None


def _unweighted(x: Value, epsilon: float) -> Value:
    return x.then("rms_norm", x.builder.full(x.shape[-1:], 1, x.dtype), epsilon=epsilon)


def _is_unweighted(value: Value) -> bool:
    return value.op == "rms_norm" and number_in(value.inputs[1]) == 1


def narrowed_rms_norm(value: Value) -> Value | None:
    """A half type's norm is computed in float32 anyway, and rounded once."""
    norm = value.inputs[0]
    if not _is_unweighted(norm) or norm.inputs[0].op != "cast":
        return None
    x = norm.inputs[0].inputs[0]
    if x.dtype != value.dtype or (x.dtype.itemsize, norm.dtype.itemsize) != (2, 4):
        return None
    return _unweighted(x, norm.attributes["epsilon"])


def weighted_rms_norm(value: Value) -> Value | None:
    for norm, weight in operand_orders(value, "multiply"):
        weight = beneath(weight, "broadcast")
        if _is_unweighted(norm) and weight.count == weight.shape[-1] == norm.shape[-1]:
            return norm.inputs[0].then("rms_norm", weight.flatten(), **norm.attributes)
    return None
