"""SiLU and both GELUs."""

import math

from envoi._lowering.matching import holds, number_in, operand_orders, split_scale
from envoi._lowering.value import Value

# The coefficient of each power of x.
Polynomial = dict[int, float]

_TANH_SCALE = math.sqrt(2 / math.pi)
_GELUS: dict[str, tuple[str, Polynomial]] = {
    "erf": ("gelu", {1: math.sqrt(0.5)}),
    "tanh": ("gelu_tanh", {1: _TANH_SCALE, 3: _TANH_SCALE * 0.044715}),
}
_MAX_DEPTH = 10


def silu(value: Value) -> Value | None:
    for x, gate in operand_orders(value, "multiply"):
        if gate.op == "sigmoid" and gate.inputs[0].id == x.id:
            return x.apply("silu")
    return None


def _unscaled(value: Value) -> tuple[Value, float]:
    return split_scale(value) or (value, 1.0)


def _factors(value: Value) -> tuple[list[Value], float]:
    """The operands of a product, and the number that scales it or them."""
    product, number = _unscaled(value)
    if product.op != "multiply" or split_scale(product):
        return [product], number
    if product is not value:
        return list(product.inputs), number
    (left, a), (right, b) = map(_unscaled, product.inputs)
    return [left, right], a * b


def _polynomial(value: Value, x: Value, depth: int = _MAX_DEPTH) -> Polynomial | None:
    if value.id == x.id:
        return {1: 1.0}
    if (number := number_in(value)) is not None:
        return {0: number}
    if depth == 0:
        return None
    if scaled := split_scale(value):
        inner = _polynomial(scaled[0], x, depth - 1)
        return inner and {power: term * scaled[1] for power, term in inner.items()}
    if value.op == "cast" and holds(value.inputs[0].dtype, x.dtype):
        return _polynomial(value.inputs[0], x, depth - 1)
    if value.op not in ("add", "multiply"):
        return None
    left = _polynomial(value.inputs[0], x, depth - 1)
    right = left and _polynomial(value.inputs[1], x, depth - 1)
    if not (left and right):
        return None
    if value.op == "add":
        terms = [*left.items(), *right.items()]
    else:
        terms = [(p + q, a * b) for p, a in left.items() for q, b in right.items()]
    return {power: sum(term for p, term in terms if p == power) for power, _ in terms}


def _is_close(found: Polynomial | None, wanted: Polynomial) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[power], wanted[power], rel_tol=2e-7) for power in wanted)


def gelu(value: Value) -> Value | None:
    """0.5 * x * (1 + erf(...)) or the same with tanh, with the factors in any order."""
    factors, number = _factors(value)
    if number != 0.5 or len(factors) != 2 or value.dtype.itemsize > 4:
        return None
    for x, gate in (factors, factors[::-1]):
        for one, curve in operand_orders(gate, "add"):
            if number_in(one) == 1 and curve.op in _GELUS:
                op, polynomial = _GELUS[curve.op]
                if _is_close(_polynomial(curve.inputs[0], x), polynomial):
                    return x.apply(op)
    return None
