"""Sorting, and what follows from an order."""

import torch

from envoi._lowering.ops.gather import take_along
from envoi._lowering.promotion import promote
from envoi._lowering.registry import Site, lowers
from envoi._lowering.shapes import Dim
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Operand, Value


def _ranked(x: Value, dim: int, descending: bool, start: Dim, count: Dim | None) -> list[Value]:
    """The values and positions of `count` places in the stable order, or of all."""
    if x.rank == 0:
        return [x, x.builder.literal(0, torch.int64)]
    rows, last = x.move(dim, -1), x.rank - 1
    keys = rows.to(torch.uint8) if x.dtype == torch.bool else rows
    if descending and start == 0 and count == 1:
        order = keys.reduce("arg_maximum", [last])
    elif count is None:
        order = keys.then("argsort", descending=descending)
    else:
        order = keys.then("top_k", descending=descending, start=start, count=count)
    return [take_along(rows, last, order).move(-1, dim), order.move(-1, dim)]


@lowers("sort")
def sort(
    site: Site, x: Value, dim: int, descending: bool, stable: bool | None = None
) -> list[Value]:
    return _ranked(x, dim, descending, 0, None)


@lowers("argsort")
def argsort(site: Site, x: Value, dim: int, descending: bool, stable: bool = False) -> Value:
    return _ranked(x, dim, descending, 0, None)[1]


@lowers("topk")
def topk(site: Site, x: Value, k: Dim, dim: int, largest: bool, sorted: bool) -> list[Value]:
    return _ranked(x, dim, largest, 0, k)


@lowers("kthvalue")
def kthvalue(site: Site, x: Value, k: Dim, dim: int, keepdim: bool) -> list[Value]:
    results = _ranked(x, dim, False, k - 1, 1)
    return results if keepdim or x.rank == 0 else [part.squeeze(dim % x.rank) for part in results]


@lowers("median")
def median(
    site: Site, x: Value, dim: int | None = None, keepdim: bool = False
) -> Value | list[Value]:
    """The lower of two middle values, or the first NaN."""
    rows = x.flatten() if dim is None or x.rank == 0 else x
    axis = (dim or 0) % rows.rank
    if rows.shape[axis] == 0:
        raise Unsupported("the median of no values is not supported")
    position = _ranked(rows, axis, False, (rows.shape[axis] - 1) // 2, 1)[1]
    if x.dtype.is_floating_point:
        has_nan = rows.is_nan().reduce("maximum", [axis])
        position = has_nan.select(rows.reduce("arg_maximum", [axis]), position)
    results = [take_along(rows, axis, position), position]
    if not keepdim or x.rank == 0:
        results = [part.squeeze(axis) for part in results]
    return results[0] if dim is None else results


@lowers("searchsorted")
def searchsorted(
    site: Site,
    sorted_sequence: Value,
    self: Operand,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    edges, values = promote(site.builder, sorted_sequence, self)
    if sorter is not None:
        edges = take_along(edges, edges.rank - 1, sorter)
    return count_edges_before(edges, values, right or side == "right")


def count_edges_before(edges: Value, values: Value, counts_equal: bool) -> Value:
    """A binary search, unrolled, along the last axis of `edges`."""
    last, length = edges.rank - 1, edges.shape[-1]
    if not isinstance(length, int):
        # The extra element gives an empty sequence something to clamp to.
        edges = edges.pad([0] * edges.rank, [0] * last + [1])
    passed = edges.builder.full(values.shape, 0, torch.int64)
    for bit in reversed(range(length.bit_length() if isinstance(length, int) else 32)):
        trial = passed + (1 << bit)
        edge = take_along(edges, last, trial - 1) if last else edges.take(0, trial - 1)
        is_beyond = edge > values if counts_equal else edge >= values
        passed = (~is_beyond & (trial <= length)).select(trial, passed)
    return passed


@lowers("bucketize")
def bucketize(site: Site, x: Operand, boundaries: Value, out_int32: bool, right: bool) -> Value:
    return searchsorted(site, boundaries, x, out_int32, right)
