"""Histograms and distinct values."""

import torch

from envoi._lowering.ops.gather import checked_indices, positions_of
from envoi._lowering.promotion import float_type
from envoi._lowering.registry import Site, lowers
from envoi._lowering.shapes import Dim
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Operand, Value


def _totals(bins: Value, weights: Value, count: Dim) -> Value:
    empty = bins.builder.full([count], 0, weights.dtype)
    return empty.then("scatter", weights, bins, combine="add")


def _require_traced_as(dtype: torch.dtype, example: torch.Tensor) -> None:
    """Every later operator would be traced with the wrong dtype too."""
    if example.dtype != dtype:
        raise Unsupported(
            f"this version of torch traces a result as {example.dtype}, not {dtype}; use torch 2.14"
        )


@lowers("bincount")
def bincount(site: Site, x: Value, weights: Value | None, minlength: Dim) -> Value:
    if weights is not None:
        is_single = weights.dtype == torch.float32
        _require_traced_as(torch.float32 if is_single else torch.float64, site.node.meta["val"])
    bins = x.to(torch.int64)
    largest = bins.reduce("maximum", [0]).reshape([]).maximum(minlength - 1)
    count = site.builder.read_size(largest + 1, low=0)
    bins = checked_indices(bins, count, "bincount")
    return _totals(bins, bins.filled(1) if weights is None else weights.to(site.dtype), count)


@lowers("histc")
def histogram(site: Site, x: Value, bins: int, min: Operand, max: Operand) -> Value:
    """A half type is rounded at each step, which decides the bin."""
    x = x.flatten().to(float_type(x.dtype))
    low, high = site.builder.lift(min, x.dtype), site.builder.lift(max, x.dtype)
    if min == max and x.count != 0:
        low, high = x.reduce("minimum", [0]), x.reduce("maximum", [0])
    margin = low.equal(high).to(x.dtype)
    low, high = (low - margin).rounded(), (high + margin).rounded()
    inside = (x >= low) & (x <= high)
    place = ((x - low).rounded() * bins).rounded() / (high - low).rounded()
    # Scattering clamps, which puts the upper edge into the last bin.
    numbers = inside.select(place, 0).to(torch.int64)
    return _totals(numbers, inside.to(torch.int64), bins)


@lowers("_unique2")
def unique(
    site: Site, x: Value, sorted: bool, return_inverse: bool, return_counts: bool
) -> list[Value]:
    for result in filter(site.needs, (1, 2)):
        _require_traced_as(torch.int64, site.node.meta["val"][result])
    builder, flat = site.builder, x.flatten()
    order = flat.to(torch.uint8 if x.dtype == torch.bool else x.dtype).then(
        "argsort", descending=False
    )
    ascending, position = flat.take(0, order), builder.iota(x.count)
    is_first = position.equal(0) | ascending.not_equal(ascending.then("roll", axis=0, shift=1))
    values = ascending.take(0, positions_of(is_first))
    numbers = is_first.to(torch.int64).then("scan", kind="sum") - 1
    inverse = position.then("scatter", numbers, order, combine="replace").reshape(x.shape)
    counts = _totals(numbers, numbers.filled(1), values.count)
    absent = builder.iota(0)
    return [values, inverse if return_inverse else absent, counts if return_counts else absent]
