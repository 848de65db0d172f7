"""The half of a rotary embedding that is concat(-upper, lower) * sin."""

from envoi._lowering.matching import operand_orders
from envoi._lowering.value import Value


def _halves_of(lower: Value, upper: Value, axis: int) -> Value | None:
    """The value whose two halves along `axis` these are."""
    if lower.op != "slice" or upper.op != "slice" or lower.inputs[0].id != upper.inputs[0].id:
        return None
    whole, half = lower.inputs[0], lower.shape[axis]
    wanted = [{"axis": axis, "start": start, "length": half, "step": 1} for start in (0, half)]
    is_split = [lower.attributes, upper.attributes] == wanted and whole.shape[axis] == 2 * half
    return whole if is_split else None


def rotary(value: Value) -> Value | None:
    """The sign moves to the sines, which all layers share. What is left is a view, and fuses."""
    last = value.rank - 1
    for rotated, sines in operand_orders(value, "multiply"):
        if rotated.op != "concat" or rotated.attributes["axis"] != last or len(rotated.inputs) != 2:
            continue
        negated, lower = rotated.inputs
        x = _halves_of(lower, negated.inputs[0], last) if negated.op == "negate" else None
        if x is None:
            continue
        half = lower.shape[last]
        swapped = x.split_axis(last, 2, half).flip(last).reshape(x.shape)
        sines = sines.inputs[0] if sines.op == "broadcast" else sines
        return swapped * (value.builder.iota(x.shape[last]) < half).select(-sines, sines)
    return None
