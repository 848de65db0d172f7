"""Reductions and running reductions."""

import math
from collections.abc import Sequence

import torch

from envoi._lowering.ops.gather import run_numbers
from envoi._lowering.promotion import float_type
from envoi._lowering.registry import DType, Site, lowers
from envoi._lowering.shapes import axes_of, broadcast_shapes, product
from envoi._lowering.value import Operand, Value

Dims = int | Sequence[int] | None

_LOGICAL_KINDS = {"sum": "maximum", "product": "minimum"}


def _finish(x: Value, axes: Sequence[int], keepdim: bool) -> Value:
    return x if keepdim else x.squeeze(*axes)


def _accumulate(x: Value, kind: str, axes: Sequence[int]) -> Value:
    if x.dtype != torch.bool:
        return x.reduce(kind, axes)
    if any(x.shape[axis] == 0 for axis in axes):
        return x.to(torch.uint8).reduce(kind, axes).to(torch.bool)
    return x.reduce(_LOGICAL_KINDS[kind], axes)


def average(x: Value, axes: Sequence[int]) -> Value:
    """In the compute type, with the axes kept."""
    return x.widened().reduce("sum", axes) / product(x.shape[axis] for axis in axes)


@lowers("sum")
def total(site: Site, x: Value, dtype: DType, dim: Dims = None, keepdim: bool = False) -> Value:
    axes = axes_of(dim, x.rank)
    return _finish(_accumulate(x.to(site.dtype), "sum", axes), axes, keepdim)


@lowers("prod")
def prod(site: Site, x: Value, dtype: DType, dim: Dims = None, keepdim: bool = False) -> Value:
    axes = axes_of(dim, x.rank)
    return _finish(_accumulate(x.to(site.dtype), "product", axes), axes, keepdim)


@lowers("mean")
def mean(site: Site, x: Value, dtype: DType, dim: Dims = None, keepdim: bool = False) -> Value:
    axes = axes_of(dim, x.rank)
    return _finish(average(x.to(site.dtype), axes), axes, keepdim)


def _truth(name: str, kind: str) -> None:
    @lowers(name)
    def handler(site: Site, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        axes = [] if dim == [] else axes_of(dim, x.rank)
        return _finish(_accumulate(x.to(torch.bool), kind, axes), axes, keepdim)


_truth("any", "sum")
_truth("all", "product")


def _extreme(x: Value, kind: str, axes: Sequence[int]) -> Value:
    """The graph would give an infinity for an empty axis, where PyTorch raises."""
    count = product(x.shape[axis] for axis in axes)
    if not isinstance(count, int):
        x.builder.require(x.builder.lift(count, torch.int64) > 0, f"an empty axis has no {kind}")
    return x.reduce(kind, axes)


def _extremes(word: str, kind: str) -> None:
    """Registers `amax`, `max`, `argmax` and `cummax`, or their opposites."""

    @lowers(f"a{word}", f"{word}.default")
    def extreme(site: Site, x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        axes = axes_of(dim, x.rank)
        return _finish(_extreme(x, kind, axes), axes, keepdim)

    @lowers(f"arg{word}")
    def position(site: Site, x: Value, dim: int | None, keepdim: bool) -> Value:
        x = x.to(torch.uint8) if x.dtype == torch.bool else x
        if dim is None or x.rank == 0:
            return x.flatten().reduce(f"arg_{kind}", [0]).reshape([1] * x.rank if keepdim else [])
        axes = [dim % x.rank]
        return _finish(x.reduce(f"arg_{kind}", axes), axes, keepdim)

    @lowers(f"{word}.dim")
    def both(site: Site, x: Value, dim: int, keepdim: bool) -> list[Value]:
        return [extreme(site, x, dim, keepdim), position(site, x, dim, keepdim)]

    @lowers(f"cum{word}")
    def running(site: Site, x: Value, dim: int) -> list[Value]:
        values = scan(x, kind, dim)
        if x.rank == 0:
            return [values, x.filled(0)]
        # The last of equals wins here.
        here = site.builder.coordinates(x.shape, dim % x.rank)
        return [values, scan((x.equal(values) | x.is_nan()).select(here, 0), "maximum", dim)]


_extremes("max", "maximum")
_extremes("min", "minimum")


@lowers("aminmax")
def both_extremes(site: Site, x: Value, dim: int | None, keepdim: bool) -> list[Value]:
    axes = axes_of(dim, x.rank)
    return [_finish(_extreme(x, kind, axes), axes, keepdim) for kind in ("minimum", "maximum")]


def moments(x: Value, axes: Sequence[int], correction: Operand = 0) -> tuple[Value, Value]:
    """The variance and the mean, in the compute type, with the axes kept."""
    centre = average(x, axes)
    deviation = x.widened() - centre
    deviation = abs(deviation) if x.dtype.is_complex else deviation
    count = x.builder.lift(product(x.shape[axis] for axis in axes), deviation.dtype)
    divisor = count if correction == 0 else (count - correction).maximum(0)
    return (deviation * deviation).reduce("sum", axes) / divisor, centre


def _spread(name: str) -> None:
    @lowers(name)
    def handler(
        site: Site,
        x: Value,
        dim: Dims = None,
        unbiased: bool = True,
        correction: Operand | None = None,
        keepdim: bool = False,
    ) -> Value | list[Value]:
        axes = axes_of(dim, x.rank)
        variance, centre = moments(x, axes, int(unbiased) if correction is None else correction)
        spread = _finish(variance.apply("sqrt") if "std" in name else variance, axes, keepdim)
        return [spread, _finish(centre, axes, keepdim)] if "mean" in name else spread


for _name in ("var", "std", "var_mean", "std_mean"):
    _spread(_name)


def norm_over(x: Value, order: float, axes: Sequence[int]) -> Value:
    """The vector norm, in the compute type, with the axes kept."""
    x = x.widened()
    magnitude = x if order == 2 and not x.dtype.is_complex else abs(x)
    if order == 0:
        return magnitude.not_equal(0).to(magnitude.dtype).reduce("sum", axes)
    if math.isinf(order):
        return magnitude.reduce("maximum" if order > 0 else "minimum", axes)
    if order == 1:
        return magnitude.reduce("sum", axes)
    if order == 2:
        return (magnitude * magnitude).reduce("sum", axes).apply("sqrt")
    return magnitude.apply("pow", order).reduce("sum", axes).apply("pow", 1 / order)


@lowers("linalg_vector_norm")
def vector_norm(site: Site, x: Value, ord: float, dim: Dims, keepdim: bool, dtype: DType) -> Value:
    axes = axes_of(dim, x.rank)
    return _finish(norm_over(x.to(dtype or x.dtype), ord, axes), axes, keepdim)


@lowers("norm")
def norm(
    site: Site,
    x: Value,
    p: float | None,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: DType = None,
) -> Value:
    return vector_norm(site, x, 2 if p is None else p, dim, keepdim, dtype)


@lowers("logsumexp")
def logsumexp(site: Site, x: Value, dim: Dims, keepdim: bool) -> Value:
    x, axes = x.to(float_type(x.dtype)).widened(), axes_of(dim, x.rank)
    if x.count == 0 or x.dtype.is_complex:
        return _finish(x.apply("exp").reduce("sum", axes).apply("log"), axes, keepdim)
    largest = x.reduce("maximum", axes)
    shift = abs(largest).equal(math.inf).select(0, largest)
    return _finish((x - shift).apply("exp").reduce("sum", axes).apply("log") + shift, axes, keepdim)


@lowers("_cdist_forward", "cdist")
def distances(site: Site, x1: Value, x2: Value, p: float, compute_mode: int | None) -> Value:
    """`compute_mode` only lets torch trade accuracy for speed."""
    if p in (1, 2):
        batch = broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
        left, right = (x.widened().broadcast((*batch, *x.shape[-2:])) for x in (x1, x2))
        sums = left.then("distance", right.move(-1, -2), squared=p == 2)
        return sums.apply("sqrt") if p == 2 else sums
    differences = x1.unsqueeze(x1.rank - 1).widened() - x2.unsqueeze(x2.rank - 2)
    last = differences.rank - 1
    if differences.shape[last] == 0:
        return site.builder.full(differences.shape[:last], 0, x1.dtype)
    return norm_over(differences, p, [last]).squeeze(last)


@lowers("_pdist_forward", "pdist")
def distances_within(site: Site, x: Value, p: float) -> Value:
    rows = x.shape[0]
    row = site.builder.iota(rows)
    row_starts = row * (2 * rows - 1) - row * row
    pair = site.builder.iota(rows * (rows - 1) // 2)
    first = run_numbers(row_starts // 2, pair.count) - 1
    second = pair - row_starts.take(0, first) // 2 + first + 1
    return distances(site, x, x, p, None).then("gather", first, second)


def scan(x: Value, kind: str, dim: int) -> Value:
    if x.dtype == torch.bool:
        kind = _LOGICAL_KINDS.get(kind, kind)
    return x.move(dim, -1).then("scan", kind=kind).move(-1, dim) if x.rank else x


@lowers("cumsum")
def cumsum(site: Site, x: Value, dim: int, dtype: DType) -> Value:
    return scan(x.to(site.dtype), "sum", dim)


@lowers("cumprod")
def cumprod(site: Site, x: Value, dim: int, dtype: DType) -> Value:
    return scan(x.to(site.dtype), "product", dim)
