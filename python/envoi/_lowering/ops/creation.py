"""Operators that make tensors, copy them or change their dtype."""

from collections.abc import Sequence

import torch

from envoi._core import Size, maximum
from envoi._lowering.registry import DType, Site, lowers
from envoi._lowering.shapes import Dim
from envoi._lowering.value import Operand, Value, compute_type, is_integral
from envoi._lowering.weights import constant


def _filling(word: str, default: Operand) -> None:
    """Registers `zeros`, `zeros_like` and `new_zeros`, or the like."""

    @lowers(word)
    def fresh(
        site: Site, size: Sequence[Dim], dtype: DType, fill_value: Operand = default
    ) -> Value:
        return site.builder.full(size, fill_value, site.dtype)

    @lowers(f"{word}_like")
    def like(site: Site, x: Value, dtype: DType, fill_value: Operand = default) -> Value:
        return site.builder.full(x.shape, fill_value, site.dtype)

    @lowers(f"new_{word}")
    def new(
        site: Site, x: Value, size: Sequence[Dim], dtype: DType, fill_value: Operand = default
    ) -> Value:
        return site.builder.full(size, fill_value, site.dtype)


for _word, _default in (("zeros", 0), ("ones", 1), ("empty", 0), ("full", 0)):
    _filling(_word, _default)


@lowers("empty_strided", "empty_permuted", "dim_order_ops::_empty_dim_order")
def empty_with_layout(
    site: Site, size: Sequence[Dim], dtype: DType, stride: object = (), physical_layout: object = ()
) -> Value:
    return site.builder.full(size, 0, site.dtype)


@lowers("new_empty_strided")
def new_empty_strided(
    site: Site, x: Value, size: Sequence[Dim], stride: object, dtype: DType
) -> Value:
    return site.builder.full(size, 0, site.dtype)


@lowers("scalar_tensor")
def scalar_tensor(site: Site, number: Operand, dtype: DType) -> Value:
    return site.builder.lift(number, site.dtype)


@lowers("fill", "zero")
def fill(site: Site, x: Value, value: Operand = 0) -> Value:
    return x.filled(value)


@lowers("eye")
def eye(site: Site, n: Dim, dtype: DType, m: Dim | None = None) -> Value:
    return site.builder.iota(n).unsqueeze(1).equal(site.builder.iota(n if m is None else m))


@lowers("arange")
def arange(site: Site, end: Operand, dtype: DType, start: Operand = 0, step: Operand = 1) -> Value:
    builder = site.builder
    start, end, step = (
        builder.read_size(x) if isinstance(x, Value) and is_integral(x.dtype) else x
        for x in (start, end, step)
    )
    length: Dim
    if (
        isinstance(start, int | Size)
        and isinstance(end, int | Size)
        and isinstance(step, int | Size)
    ):
        length = maximum(end - start if step == 1 else -((start - end) // step), 0)
    elif isinstance(site.node.meta["val"].shape[0], int):
        length = site.node.meta["val"].shape[0]
    else:
        span = builder.lift(end, torch.float64) - start
        length = builder.read_size((span / step).apply("ceil").maximum(0).to(torch.int64))
    terms = (start, step)
    if is_integral(site.dtype) or all(isinstance(term, int | Size) for term in terms):
        steps = builder.iota(length)
    elif (
        isinstance(length, int) and isinstance(start, int | float) and isinstance(step, int | float)
    ):
        # torch computes in float64, which a GPU may lack.
        return constant(builder, (torch.arange(length).double() * step + start).to(site.dtype))
    else:
        steps = builder.iota(length).to(compute_type(site.dtype))
    steps = steps if step == 1 else steps * step
    return steps if start == 0 else steps + start


@lowers("prims::iota")
def iota(site: Site, length: Dim, start: Dim, step: Dim, dtype: DType) -> Value:
    return site.builder.iota(length) * step + start


@lowers("linspace")
def linspace(site: Site, start: Operand, end: Operand, steps: Dim, dtype: DType) -> Value:
    """Each half is counted from its own end, so that both ends are exact."""
    builder = site.builder
    if (
        is_integral(site.dtype)
        and isinstance(steps, int)
        and isinstance(start, int | float)
        and isinstance(end, int | float)
    ):
        # torch computes in float64, which a GPU may lack.
        return constant(builder, torch.linspace(start, end, steps, dtype=site.dtype))
    wide = torch.float64 if is_integral(site.dtype) else compute_type(site.dtype)
    first, last = (builder.lift(bound, site.dtype).to(wide) for bound in (start, end))
    step = (last - first) / maximum(steps - 1, 1)
    position = builder.iota(steps)
    rising, falling = first + step * position, last - step * ((steps - 1) - position)
    return (position < maximum(steps // 2, 1)).select(rising, falling)


@lowers(
    "_to_copy",
    "to",
    "type_as",
    "prims::convert_element_type",
    "dim_order_ops::_to_dim_order_copy",
)
def convert(
    site: Site, x: Value, dtype: DType = None, copy: bool = False, other: Value | None = None
) -> Value:
    return x.to(site.dtype)


@lowers(
    "alias",
    "clone",
    "contiguous",
    "detach",
    "lift_fresh",
    "lift_fresh_copy",
    "positive",
    "resolve_conj",
    "resolve_neg",
    "prims::view_of",
    "dim_order_ops::_clone_dim_order",
)
def identity(site: Site, x: Value) -> Value:
    return x


@lowers("copy")
def copy(site: Site, x: Value, src: Operand) -> Value:
    source = site.builder.lift(src, x.dtype)
    return source.squeeze(*range(source.rank - x.rank)).broadcast(x.shape)


@lowers("one_hot")
def one_hot(site: Site, x: Value, num_classes: Dim) -> Value:
    if num_classes == -1:
        num_classes = site.builder.read_size(x.reduce("maximum", range(x.rank)).reshape([]) + 1)
    x = x.checked((x >= 0) & (x < num_classes), "one_hot: a class is out of range")
    return x.unsqueeze(x.rank).equal(site.builder.iota(num_classes))
