"""What patterns ask about a value."""

from collections.abc import Iterator

import torch

from envoi._lowering.value import Value


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether a cast from `narrow` to `wide` is one between floats that loses nothing."""
    floats = wide.is_floating_point and narrow.is_floating_point
    return bool(floats and (wide == narrow or wide.itemsize > narrow.itemsize))


def number_in(value: Value) -> float | None:
    """The number that fills a float value, but for rounding to that value's own dtype."""
    source, dtypes = value, [value.dtype]
    while source.op in ("broadcast", "reshape", "cast"):
        source = source.inputs[0]
        dtypes.append(source.dtype)
    if source.op != "literal" or source.dtype.is_complex:
        return None
    if not all(dtype.is_floating_point for dtype in dtypes[:-1] if dtype != source.dtype):
        return None
    number = source.attributes["number"]
    for dtype in reversed(dtypes):
        if dtype.is_floating_point and not holds(dtype, value.dtype):
            number = torch.tensor(number, dtype=torch.float64).to(dtype).item()
    return float(number)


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
        quotient = value.inputs[0]
        inner = split_scale(quotient) if holds(quotient.dtype, value.dtype) else None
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
