"""Operators that make tensors, copy them or change their dtype."""

from collections.abc import Sequence

from envoi._lowering.registry import DType, Site, lowers
from envoi._lowering.shapes import Dim
from envoi._lowering.value import Operand, Value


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
    # Under vmap, torch converts a Python number too.
    return site.builder.lift(x, site.dtype)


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
