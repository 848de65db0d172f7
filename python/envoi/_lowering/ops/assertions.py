"""The assertions that a model makes, and those that export inserts."""

import operator

import torch
from torch.fx import Node

from envoi._lowering.dtypes import held_type
from envoi._lowering.registry import Site, aten_op, lowers
from envoi._lowering.shapes import Dim
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Operand, Value


def any_true(x: Value) -> Value:
    """As a 0-d bool. The padding gives an empty tensor something to reduce."""
    return x.flatten().pad([1], [0], False).reduce("maximum", [0]).reshape([])


@lowers("_is_any_true")
def is_any_true(site: Site, x: Value) -> Value:
    return any_true(x)


@lowers("_is_all_true")
def is_all_true(site: Site, x: Value) -> Value:
    return ~any_true(~x)


def _is_assumed_of_nms(assertion: Node) -> bool:
    """torchvision tells torch that NMS keeps at least 2 boxes, and export asserts that."""
    comparison = assertion.args[0]
    if getattr(comparison, "target", None) is not operator.ge or comparison.args[1] != 2:
        return False
    size = comparison.args[0]
    is_size = aten_op(getattr(size, "target", None)) is torch.ops.aten.sym_size.int
    return is_size and str(aten_op(size.args[0].target)) == "torchvision.nms.default"


@lowers("_assert_scalar", "_assert_async")
def assert_true(site: Site, condition: Operand, assert_msg: str = "an assertion failed") -> None:
    if condition is not True and not _is_assumed_of_nms(site.node):
        site.builder.require(site.builder.lift(condition, torch.bool), assert_msg)


@lowers("sym_constrain_range", "sym_constrain_range_for_size")
def constrain_range(site: Site, size: Operand, min: Dim | None, max: Dim | None) -> None:
    number = site.builder.lift(size, torch.int64)
    if min is not None:
        site.builder.require(number >= min, f"a size must be at least {min}")
    if max is not None:
        site.builder.require(number <= max, f"a size must be at most {max}")


@lowers("_assert_tensor_metadata")
def assert_metadata(
    site: Site, x: Value, size: object, stride: object, dtype: torch.dtype | None
) -> None:
    """Tracing has compared the sizes, and a call's inputs are checked against the example's."""
    if dtype is not None and held_type(dtype) != x.dtype:
        raise Unsupported(f"it expects {dtype}, but the tensor is {x.dtype}")


# The functional forms pass a token along, which keeps them in a graph that drops unused nodes.


@lowers("_make_dep_token")
def make_token(site: Site, dtype: torch.dtype | None) -> Value:
    return site.builder.full(site.node.meta["val"].shape, 0, site.dtype)


@lowers("_functional_assert_scalar", "_functional_assert_async")
def assert_with_token(site: Site, condition: Operand, assert_msg: str, dep_token: Value) -> Value:
    assert_true(site, condition, assert_msg)
    return dep_token


@lowers("_functional_sym_constrain_range", "_functional_sym_constrain_range_for_size")
def constrain_with_token(
    site: Site, size: Operand, min: Dim | None, max: Dim | None, dep_token: Value
) -> Value:
    constrain_range(site, size, min, max)
    return dep_token
