"""What patterns ask about a value."""

from collections.abc import Iterator

from envoi._lowering.value import Value


def beneath(value: Value, *ops: str) -> Value:
    """Skips operators of one operand. Casts are skipped only between floats."""
    while value.op in ops and (value.op != "cast" or value.inputs[0].dtype.is_floating_point):
        value = value.inputs[0]
    return value


def number_in(value: Value) -> float | None:
    """The number that fills a float value, but for rounding."""
    value = beneath(value, "broadcast", "reshape", "cast")
    value = value.inputs[0] if value.op == "cast" else value
    return float(value.attributes["number"]) if value.op == "literal" else None


def operand_orders(value: Value, op: str) -> Iterator[tuple[Value, Value]]:
    """Both orders of the operands of a commutative operator. None, for another operator."""
    if value.op == op:
        left, right = value.inputs
        yield left, right
        yield right, left


def split_scale(value: Value) -> tuple[Value, float] | None:
    """x and c, if the value is x * c or x / c for a number c."""
    if value.op == "cast" and value.inputs[0].op == "divide":
        # A half type is divided in float32.
        inner = split_scale(value.inputs[0])
        if inner and inner[0].op == "cast" and inner[0].inputs[0].dtype == value.dtype:
            return inner[0].inputs[0], inner[1]
    if value.op == "divide" and (divisor := number_in(value.inputs[1])):
        return value.inputs[0], 1 / divisor
    pairs = list(operand_orders(value, "multiply"))
    if value.op == "scale_shift" and number_in(value.inputs[2]) == 0:
        pairs = [(value.inputs[0], value.inputs[1])]
    for x, factor in pairs:
        if (number := number_in(factor)) is not None:
            return x, number
    return None


def is_same(left: Value, right: Value) -> bool:
    """A model may widen one tensor twice."""
    if left.op == right.op == "cast" and left.dtype == right.dtype:
        return is_same(left.inputs[0], right.inputs[0])
    return left.id == right.id
