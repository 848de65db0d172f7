"""Python numbers that are known only at run time."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from envoi._core import Size, maximum, minimum
from envoi._lowering.dtypes import is_integral
from envoi._lowering.ops.arithmetic import nonzero_divisor
from envoi._lowering.registry import UNKNOWN, Site, lowers
from envoi._lowering.shapes import Dim
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Builder, Operand, Value, as_number

_ON_SIZES: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "neg": operator.neg,
    "sym_max": maximum,
    "sym_min": minimum,
}
_ON_VALUES: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "and_", "or_", "xor")},
    "pos": lambda x: x,
    "eq": Value.equal,
    "ne": Value.not_equal,
    "floordiv": lambda x, y: x // nonzero_divisor(y, "//"),
    "mod": lambda x, y: x % nonzero_divisor(y, "%"),
    "truediv": lambda x, y: x.to(torch.float64) / y,
    "pow": lambda x, y: x.apply("pow", y),
    "lshift": lambda x, y: x.apply("shift_left", y),
    "rshift": lambda x, y: x.apply("shift_right", y),
    "sym_max": Value.maximum,
    "sym_min": Value.minimum,
    "sym_not": operator.invert,
    "sym_float": lambda x: x.to(torch.float64),
    "sym_int": lambda x: x.to(torch.int64),
    "cast_symbool_to_symint_guardless": lambda x: x.to(torch.int64),
    "trunc": lambda x: x.to(torch.int64),
    "floor": lambda x: x.to(torch.float64).apply("floor").to(torch.int64),
    "ceil": lambda x: x.to(torch.float64).apply("ceil").to(torch.int64),
    "round": lambda x: x.to(torch.float64).apply("rint").to(torch.int64),
    "_sym_sqrt": lambda x: x.to(torch.float64).apply("sqrt"),
    "_sym_log2": lambda x: x.to(torch.float64).apply("log2"),
}


def _python_type(number: Operand) -> torch.dtype:
    if isinstance(number, Value):
        if number.dtype == torch.bool:
            return torch.bool
        return torch.int64 if is_integral(number.dtype) else torch.float64
    if isinstance(number, bool):
        return torch.bool
    return torch.float64 if isinstance(number, float) else torch.int64


def _common(builder: Builder, *numbers: Operand) -> list[Value]:
    dtype = max(map(_python_type, numbers), key=[torch.bool, torch.int64, torch.float64].index)
    return [builder.lift(number, dtype) for number in numbers]


def apply_python(builder: Builder, name: str, *numbers: Operand) -> Value:
    if name == "round" and len(numbers) > 1:
        raise Unsupported("rounding a Python number to some digits is not supported")
    return as_number(_ON_VALUES[name](*_common(builder, *numbers)))


def _python_operator(name: str) -> None:
    @lowers(f"python::{name}")
    def handler(site: Site, *numbers: Any) -> Dim | Value:
        if isinstance(site.node.meta.get("val"), torch.Tensor):
            raise Unsupported("a Python operator on tensors is not supported")
        if name in _ON_SIZES and all(isinstance(number, int | Size) for number in numbers):
            return _ON_SIZES[name](*numbers)
        return apply_python(site.builder, name, *numbers)


for _name in _ON_VALUES:
    _python_operator(_name)


@lowers("python::sym_ite")
def if_then_else(site: Site, condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    return as_number(
        site.builder.lift(condition, torch.bool).select(*_common(site.builder, if_true, if_false))
    )


@lowers("python::sym_sum")
def sum_of_numbers(site: Site, numbers: list[Operand]) -> Value:
    first, *rest = _common(site.builder, *numbers)
    return as_number(sum(rest, first))


@lowers("item", "_local_scalar_dense")
def item(site: Site, x: Value) -> Value:
    return as_number(x.reshape([]))


@lowers("is_nonzero")
def is_nonzero(site: Site, x: Value) -> Value:
    return as_number(x.reshape([]).to(torch.bool))


@lowers("sym_size.int")
def size(site: Site, x: Value, dim: int) -> Dim:
    return x.shape[dim]


@lowers("sym_numel")
def numel(site: Site, x: Value) -> Dim:
    return x.count


@lowers("sym_stride.int", "sym_storage_offset", "sym_is_contiguous")
def layout(site: Site, x: Value, dim: int = 0) -> object:
    """Answers for the example's layout. Only answers that follow from no sizes come this far."""
    example = site.node.meta["val"]
    if isinstance(example, torch.SymBool) and example.node.expr in (True, False):
        return bool(example.node.expr)
    return example if isinstance(example, bool | int) else UNKNOWN
