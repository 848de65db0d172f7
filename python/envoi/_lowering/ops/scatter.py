"""Writing into part of a tensor."""

from collections.abc import Sequence

import torch

from envoi._lowering.dtypes import is_integral
from envoi._lowering.ops.gather import along_axis, checked_indices, run_numbers, subscript
from envoi._lowering.ops.views import diagonal, slice_range
from envoi._lowering.registry import Site, lowers
from envoi._lowering.shapes import Dim, axis_of, from_end, replaced
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Operand, Value, broadcast_together, concat

_COMBINES = {
    None: "replace",
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "multiply",
    "prod": "multiply",
    "amin": "minimum",
    "amax": "maximum",
}
# Fusion computes about so many nested concatenations in one kernel.
_MAX_CONCATENATIONS = 3
_LOGICAL_COMBINES = {"add": "maximum", "multiply": "minimum"}


def _scatter(x: Value, updates: Value, indices: Sequence[Value], reduce: str | None) -> Value:
    if reduce not in _COMBINES:
        raise Unsupported(f"the reduction {reduce!r} is not supported")
    combine = _COMBINES[reduce]
    if x.dtype == torch.bool:
        combine = _LOGICAL_COMBINES.get(combine, combine)
    updates = updates.to(x.dtype).broadcast((*indices[0].shape, *x.shape[len(indices) :]))
    return x.then("scatter", updates, *indices, combine=combine)


def _rows(x: Value, axis: int, positions: Value) -> list[Value]:
    """Indices for a vector of positions along `axis`. The data is left unpermuted, so that a
    device can update a cache in place."""
    shape = (*x.shape[:axis], positions.count)
    return along_axis(positions.flatten().broadcast(shape), axis)


def _is_written_often(x: Value) -> bool:
    """Whether x comes from a scatter, or from a chain of concatenations of which each keeps a slice
    of the one before."""
    for _ in range(_MAX_CONCATENATIONS):
        while x.op in ("permute", "reshape", "sealed", "slice"):
            x = x.inputs[0]
        if x.op != "concat":
            return x.op == "scatter"
        kept = [part for part in (x.inputs[0], x.inputs[-1]) if part.op == "slice"]
        if not kept:
            return False
        x = kept[0]
    return True


def write_slice(x: Value, new: Value, axis: int, start: Dim, step: int) -> Value:
    length = new.shape[axis]
    if step == 1 and length == x.shape[axis]:
        return new
    # A concatenation fuses with its neighbours, but computes all of x again. A scatter is in place.
    if step != 1 or x.op == "input" or _is_written_often(x):
        return _scatter(x, new, _rows(x, axis, x.builder.iota(length) * step + start), None)
    end = start + length
    parts = [x.slice(axis, 0, start), new, x.slice(axis, end, x.shape[axis] - end)]
    return concat(parts, axis).reshape(x.shape)


def write_row(x: Value, new: Value, row: Value) -> Value:
    return _scatter(x, new, [row], None)


def write_strided(x: Value, new: Value, positions: Value) -> Value:
    return _scatter(x.flatten(), new, [positions], None).reshape(x.shape)


@lowers("slice_scatter")
def slice_scatter(
    site: Site, x: Value, src: Value, dim: int, start: Dim | None, end: Dim | None, step: Dim
) -> Value:
    axis = axis_of(dim, x.rank)
    first, length, step = slice_range(x.shape[axis], start, end, step)
    new = src.to(x.dtype).broadcast(replaced(x.shape, axis, length))
    return write_slice(x, new, axis, first, step)


@lowers("select_scatter")
def select_scatter(site: Site, x: Value, src: Value, dim: int, index: Dim) -> Value:
    axis = axis_of(dim, x.rank)
    position = from_end(index, x.shape[axis])
    if not isinstance(position, int):
        checked = checked_indices(site.builder.lift(position, torch.int64), x.shape[axis], "select")
        site.builder.effects.append(checked)
    new = src.to(x.dtype).broadcast(replaced(x.shape, axis)).unsqueeze(axis)
    return write_slice(x, new, axis, position, 1)


@lowers("diagonal_scatter")
def diagonal_scatter(site: Site, x: Value, src: Value, offset: int, dim1: int, dim2: int) -> Value:
    positions = site.builder.iota(x.count).reshape(x.shape)
    return write_strided(x, src, diagonal(site, positions, offset, dim1, dim2))


@lowers("as_strided_scatter")
def as_strided_scatter(
    site: Site,
    x: Value,
    src: Value,
    size: Sequence[Dim],
    stride: Sequence[Dim],
    storage_offset: Dim | None,
) -> Value:
    example = site.node.args[0].meta["val"]
    if not example.is_contiguous() or example.storage_offset() != 0:
        raise Unsupported("it addresses the memory of a tensor that is not contiguous")
    positions = site.builder.iota(x.count)
    return write_strided(
        x, src, positions.then("strided", shape=size, strides=stride, offset=storage_offset or 0)
    )


@lowers("index_put", "_unsafe_index_put")
def index_put(
    site: Site, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool
) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype == torch.bool and values.count == 1:
        # One value under a mask needs no count of the true elements.
        axis, mask = given[0]
        value = values.to(x.dtype).reshape([])
        return mask.placed(axis, x.rank).select(x + value if accumulate else value, x)

    where = subscript(x, indices, "index_put")
    skipped = [axis for axis in range(where.axes[-1]) if axis not in where.axes]
    own, at = where.indices[0].shape, where.position
    sizes = [x.shape[axis] for axis in skipped]
    shape = (*sizes[:at], *own, *sizes[at:])
    by_axis = {
        axis: index.placed(at, len(shape)).broadcast(shape)
        for axis, index in zip(where.axes, where.indices, strict=True)
    }
    for place, axis in enumerate(skipped):
        by_axis[axis] = site.builder.coordinates(shape, place if place < at else place + len(own))
    excess = values.rank - (len(shape) + x.rank - len(by_axis))
    ordered = [by_axis[axis] for axis in sorted(by_axis)]
    return _scatter(x, values.squeeze(*range(excess)), ordered, "add" if accumulate else None)


def _averaged(sums: Value, indices: Sequence[Value], own_count: int) -> Value:
    """Divides by the number of terms, which is the same along the axes that have no index."""
    shape = [size if axis < len(indices) else 1 for axis, size in enumerate(sums.shape)]
    counts = sums.builder.full(shape, own_count, torch.int64)
    counts = _scatter(counts, sums.builder.literal(1, torch.int64), indices, "add").maximum(1)
    return sums // counts if is_integral(sums.dtype) else sums.widened() / counts


def _reduce_into(
    x: Value, updates: Value, indices: Sequence[Value], reduce: str | None, include_self: bool
) -> Value:
    if not include_self:
        start = {"prod": updates.filled(1), "amin": updates, "amax": updates}
        x = _scatter(x, start.get(reduce or "", updates.filled(0)), indices, None)
    result = _scatter(x, updates, indices, reduce)
    if reduce != "mean":
        return result
    return _averaged(result, indices, int(include_self))


def _for_whole_rows(index: Value, x: Value, axis: int) -> Value:
    """Drops the last axes of an index that was expanded across them, as graph networks do."""
    if index.op != "broadcast":
        return index
    source, rank = index.inputs[0], index.rank
    while (
        rank > axis + 1
        and source.shape[rank - 1] == 1
        and index.shape[rank - 1] == x.shape[rank - 1]
    ):
        rank -= 1
    return source.reshape(source.shape[:rank]).broadcast(index.shape[:rank])


@lowers("scatter", "scatter_reduce")
def scatter(
    site: Site,
    x: Value,
    dim: int,
    index: Value,
    src: Value | None = None,
    value: Operand = 0,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if index.count == 0:
        return x
    data = x.with_rank(max(x.rank, 1))
    axis = axis_of(dim, data.rank)
    index = index.with_rank(data.rank)
    if src is None:
        updates = site.builder.lift(value, x.dtype)
    else:
        updates = src.with_rank(data.rank)
        for at, size in enumerate(index.shape):
            updates = updates.slice(at, 0, size)
    places = checked_indices(_for_whole_rows(index, data, axis), data.shape[axis], "scatter")
    result = _reduce_into(data, updates, along_axis(places, axis), reduce, include_self)
    return result.reshape(x.shape)


@lowers("scatter_add")
def scatter_add(site: Site, x: Value, dim: int, index: Value, src: Value) -> Value:
    return scatter(site, x, dim, index, src, reduce="add")


@lowers("index_copy", "index_reduce")
def index_copy(
    site: Site,
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    data = x.with_rank(max(x.rank, 1))
    axis = axis_of(dim, data.rank)
    indices = _rows(data, axis, checked_indices(index, data.shape[axis], "index"))
    return _reduce_into(data, source, indices, reduce, include_self).reshape(x.shape)


@lowers("index_add")
def index_add(site: Site, x: Value, dim: int, index: Value, source: Value, alpha: Operand) -> Value:
    return index_copy(site, x, dim, index, source if alpha == 1 else source * alpha, "add")


@lowers("index_fill")
def index_fill(site: Site, x: Value, dim: int, index: Value, value: Operand) -> Value:
    size = x.shape[dim] if x.rank else 1
    index = checked_indices(index, size, "index_fill", wrap=True)
    return index_copy(site, x, dim, index, site.builder.lift(value, x.dtype))


@lowers("masked_scatter")
def masked_scatter(site: Site, x: Value, mask: Value, source: Value) -> Value:
    while mask.op == "broadcast" and mask.shape[-1] != mask.inputs[0].shape[-1]:
        mask = mask.inputs[0].broadcast((*mask.shape[:-1], 1))
    x = broadcast_together(x, mask)[0]
    # A mask of whole rows, as for a picture's place among tokens, moves whole rows.
    width = x.shape[-1] if x.rank and mask.with_rank(x.rank).shape[-1] == 1 else 1
    width = width if isinstance(width, int) and width > 0 else 1
    chosen = mask.to(torch.bool).broadcast(x.shape if width == 1 else (*x.shape[:-1], 1))
    rows = source.count // width
    used = chosen.flatten().to(torch.int64).then("scan", kind="sum")
    site.builder.require(used <= rows, "masked_scatter: the source has too few elements")
    supply = source.flatten().slice(0, 0, rows * width).reshape((rows, width))
    if not isinstance(rows, int) or rows == 0:
        # The extra row gives an empty source something to clamp to.
        supply = supply.pad([0, 0], [1, 0])
    return chosen.select(supply.take(0, used - 1).reshape(x.shape), x)


@lowers("embedding_bag", "_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    site: Site,
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Value | None,
    include_last_offset: bool,
    padding_idx: int | None = None,
) -> list[Value | None]:
    if any(site.needs(position) for position in (1, 2, 3)):
        raise Unsupported("the results that serve only gradients are not supported")
    builder, (vocabulary, width) = site.builder, weight.shape
    indices = checked_indices(indices, vocabulary, "embedding_bag")
    offsets = checked_indices(offsets, indices.count + 1, "embedding_bag's offsets")
    count = offsets.count - int(include_last_offset)
    bags = run_numbers(offsets.slice(0, 0, count), indices.count) - 1
    if include_last_offset:
        bags = (builder.iota(indices.count) < offsets.pick(0, count)).select(bags, count)
    # Only the public operator counts a negative padding index from the end.
    is_public = site.node.target._schema.name == "aten::embedding_bag"
    if padding_idx is not None and (padding_idx >= 0 or is_public):
        bags = indices.equal(from_end(padding_idx, vocabulary)).select(count, bags)
    rows = weight.take(0, indices).widened()
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.unsqueeze(1)
    # What belongs to no bag goes to an extra one.
    empty = builder.full([count + 1, width], 0, rows.dtype)
    kind = ("sum", "mean", "amax")[mode]
    if kind == "amax":
        reduced = _reduce_into(empty, rows, [bags], kind, include_self=False)
    else:
        reduced = _scatter(empty, rows, [bags], "sum")
    if kind == "mean":
        reduced = _averaged(reduced, [bags], 0)
    return [reduced.slice(0, 0, count), None, None, None]
