"""torchvision's pooling over regions of interest (RoIs): RoIAlign, RoIPool and their
position-sensitive (PS) forms.

Each region is cut into bins, and each bin combines a grid of samples. Positions are laid out as
[regions, bin y, bin x, tap y, tap x], and results as [regions, bin y, bin x, 1, channels].
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from envoi._core import maximum, minimum
from envoi._lowering.ops.control_flow import loop
from envoi._lowering.ops.gather import checked_indices, run_numbers
from envoi._lowering.registry import Site, lowers
from envoi._lowering.shapes import Dim, product
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Builder, Operand, Value

# The elements that one turn of the loop computes: enough to hide the host's decision on a GPU.
_CHUNK_ELEMENTS = 2**21
# A bin with more samples comes from a box that is far larger than any picture.
_MAX_SAMPLES = 2**24


class _Regions(NamedTuple):
    """Each field has a row for each region."""

    picture: Value
    #: The first coordinate of each bin, along the axes of the bins.
    top: Value
    left: Value
    #: The size of each bin.
    height: Value
    width: Value
    #: The largest grid of samples among a region's bins.
    rows: Value
    columns: Value


#: From the features, the regions, and a row and a column of the grid, to that sample of each bin.
Sampler = Callable[[Value, _Regions, Operand, Operand], Value]


def _features(x: Value, bins: Sequence[Dim], is_sensitive: bool) -> Value:
    """As [pictures, y, x, sets, channels]. The PS forms have a set for each bin."""
    sets = product(bins) if is_sensitive else 1
    return x.split_axis(1, x.shape[1] // sets, sets).permute([0, 3, 4, 2, 1])


def _read(features: Value, picture: Value, y: Value, x: Value) -> Value:
    """The channels of some pixels, as [regions * bins, taps, channels]."""
    _, height, width, sets, channels = features.shape
    index = (picture * height + y) * width + x
    if sets != 1:
        index = index * sets + features.builder.iota(sets).reshape((1, *index.shape[1:3], 1, 1))
    pixels = features.reshape((product(features.shape[:4]), channels))
    return pixels.then("gather", _by_tap(index).squeeze(2)).widened()


def _by_tap(x: Value) -> Value:
    return x.reshape((product(x.shape[:3]), product(x.shape[3:]), 1))


def _corners(site: Site, x: Value, rois: Value, scale: float) -> list[Value]:
    """The picture, and x1, y1, x2 and y2 in the features' pixels, with a row for each region."""
    picture, *corners = (rois.widened().pick(1, column).placed(0, 5) for column in range(5))
    name = site.node.target._schema.name.partition("::")[2]
    picture = checked_indices(picture, x.shape[0], f"the batch index of {name}")
    return [picture, *(corner * scale for corner in corners)]


def _bin_numbers(like: Value, count: Dim, axis: int) -> Value:
    return like.builder.iota(count).to(like.dtype).placed(axis, 5)


def _combine_ragged(
    features: Value, regions: _Regions, sample: Sampler, combine: str, initial: float
) -> Value:
    """Every sample of every region, where each region has a grid of its own size.

    The samples are numbered through, and a loop takes them in chunks. The work is thereby that of
    the samples which exist, however much larger one region is than the rest.
    """
    builder, count = features.builder, regions.picture.shape[0]
    row_shape = (regions.top.shape[1], regions.left.shape[2], 1, features.shape[4])
    counts = ((regions.rows > 0) & (regions.columns > 0)).select(regions.rows * regions.columns, 0)
    counts = counts.checked(counts <= _MAX_SAMPLES, "a region of interest is infinite or too large")
    counts = counts.to(torch.int64).flatten()
    ends = counts.then("scan", kind="sum")
    total = counts.reduce("sum", [0]).reshape([])
    chunk = maximum(minimum(_CHUNK_ELEMENTS // maximum(product(row_shape), 1), 4 * count), 16)

    def advance(inner: Builder, operands: list[Any]) -> list[Value]:
        first, results, _, starts, ends, features, *fields = operands
        owners = run_numbers(ends - first, chunk)
        own = _Regions(*(field.take(0, owners) for field in fields))
        numbers = (inner.iota(chunk) + first - starts.take(0, owners)).placed(0, 5)
        columns = own.columns.to(torch.int64)
        row, column = (part.to(own.top.dtype) for part in (numbers // columns, numbers % columns))
        samples = sample(features, own, row, column)
        return [first + chunk, results.then("scatter", samples, owners, combine=combine)]

    # The numbers past the last sample fall to one extra row.
    results = builder.full((count + 1, *row_shape), initial, regions.top.dtype)
    fixed = [total, ends - counts, ends, features, *regions]
    _, results = loop(builder, [0, results], fixed, lambda _, now: [now[0] < now[2]], advance)
    return results.slice(0, 0, count)


# Bilinear sampling.


def _taps(
    start: Value, length: Value, grid: Value, first: Operand, count: int, axis: int, size: Dim
) -> list[Value]:
    """The two pixels beside each of `count` samples, their weights, and whether they count."""
    taps = start.builder.iota(2 * count).placed(axis, 5)
    sample, side = (taps // 2).to(start.dtype) + first, taps % 2
    position = start + (sample + 0.5) * length / grid
    is_inside = (position >= -1) & (position <= size)
    position = is_inside.select(position, 0).maximum(0).minimum(size - 1)
    low = position.apply("floor")
    pixel = (low.to(torch.int64) + side).minimum(size - 1)
    return [pixel, side.equal(1).select(position - low, 1 - (position - low)), is_inside]


def _bilinear(
    features: Value, regions: _Regions, row: Operand, column: Operand, count: int = 1
) -> Value:
    """The sum of a square of `count` by `count` samples."""
    height, width = features.shape[1:3]
    y, y_weight, has_y = _taps(regions.top, regions.height, regions.rows, row, count, 3, height)
    x, x_weight, has_x = _taps(
        regions.left, regions.width, regions.columns, column, count, 4, width
    )
    terms = _read(features, regions.picture, y, x) * _by_tap(y_weight * x_weight)
    total = _by_tap(has_y & has_x).select(terms, 0).reduce("sum", [1])
    return total.reshape((*y.shape[:2], x.shape[2], 1, features.shape[4]))


def _sum_of_samples(
    features: Value, corners: list[Value], bins: Sequence[Dim], ratio: int, aligned: bool
) -> tuple[Value, Value]:
    """The sum over each bin, and the number of samples in it."""
    picture, *sides = corners
    x1, y1, x2, y2 = (side - 0.5 for side in sides) if aligned else sides
    height, width = (size if aligned else size.maximum(1) for size in (y2 - y1, x2 - x1))
    height, width = height / bins[0], width / bins[1]
    top = y1 + _bin_numbers(y1, bins[0], 1) * height
    left = x1 + _bin_numbers(x1, bins[1], 2) * width
    rows, columns = (
        size.filled(ratio) if ratio > 0 else size.is_nan().select(0, size.apply("ceil"))
        for size in (height, width)
    )
    regions = _Regions(picture, top, left, height, width, rows, columns)
    if ratio > 0:
        return _bilinear(features, regions, 0, 0, ratio), rows * columns
    return _combine_ragged(features, regions, _bilinear, "add", 0), rows * columns


@lowers("torchvision::roi_align")
def roi_align(
    site: Site,
    x: Value,
    rois: Value,
    spatial_scale: float,
    pooled_height: Dim,
    pooled_width: Dim,
    sampling_ratio: int,
    aligned: bool,
) -> Value:
    bins, corners = (pooled_height, pooled_width), _corners(site, x, rois, spatial_scale)
    total, count = _sum_of_samples(
        _features(x, bins, False), corners, bins, sampling_ratio, aligned
    )
    return (total / count.maximum(1)).squeeze(3).move(3, 1)


def _without_positions(site: Site, result: Value) -> list[Value | None]:
    if site.needs(1):
        raise Unsupported("its second result, which is only for gradients, is not supported")
    return [result.squeeze(3).move(3, 1), None]


@lowers("torchvision::ps_roi_align")
def ps_roi_align(
    site: Site,
    x: Value,
    rois: Value,
    spatial_scale: float,
    pooled_height: Dim,
    pooled_width: Dim,
    sampling_ratio: int,
) -> list[Value | None]:
    bins, corners = (pooled_height, pooled_width), _corners(site, x, rois, spatial_scale)
    total, count = _sum_of_samples(_features(x, bins, True), corners, bins, sampling_ratio, True)
    return _without_positions(site, total / count)


# Whole pixels.


def _round_half_away(x: Value) -> Value:
    whole = x.apply("trunc")
    return whole + ((x - whole) * 2).apply("trunc")


def _whole_bins(start: Value, size: Value, count: Dim, axis: int, limit: Dim) -> list[Value]:
    """Each bin's first pixel along one axis and its length there, and the largest length."""
    numbers, step = _bin_numbers(start, count, axis), size.maximum(1) / count
    edges = (numbers * step).apply("floor"), ((numbers + 1) * step).apply("ceil")
    first, end = ((edge + start).maximum(0).minimum(limit) for edge in edges)
    return [first, end - first, (end - first).reduce("maximum", [axis])]


def _whole_regions(
    corners: list[Value], bins: Sequence[Dim], extra: int, limits: Sequence[Dim]
) -> _Regions:
    x1, y1, x2, y2 = map(_round_half_away, corners[1:])
    top, height, rows = _whole_bins(y1, y2 - y1 + extra, bins[0], 1, limits[0])
    left, width, columns = _whole_bins(x1, x2 - x1 + extra, bins[1], 2, limits[1])
    return _Regions(corners[0], top, left, height, width, rows, columns)


def _pixel(features: Value, regions: _Regions, row: Operand, column: Operand) -> list[Value]:
    """A pixel of each bin, and whether the bin is large enough to have it."""
    y, x = (regions.top + row).to(torch.int64), (regions.left + column).to(torch.int64)
    is_inside = (regions.height > row) & (regions.width > column)
    pixels = _read(features, regions.picture, y, x)
    return [pixels.reshape((*is_inside.shape[:4], features.shape[4])), is_inside]


@lowers("torchvision::roi_pool")
def roi_pool(
    site: Site, x: Value, rois: Value, spatial_scale: float, pooled_height: Dim, pooled_width: Dim
) -> list[Value | None]:
    """As in torchvision, NaN is passed over, and no maximum is below the lowest float32."""
    bins, lowest = (pooled_height, pooled_width), torch.finfo(torch.float32).min
    regions = _whole_regions(_corners(site, x, rois, spatial_scale), bins, 1, x.shape[2:])

    def sample(features: Value, own: _Regions, row: Operand, column: Operand) -> Value:
        pixel, is_inside = _pixel(features, own, row, column)
        is_candidate: Value = is_inside & (pixel > lowest)
        return is_candidate.select(pixel, lowest)

    largest = _combine_ragged(_features(x, bins, False), regions, sample, "maximum", lowest)
    return _without_positions(site, (regions.height * regions.width > 0).select(largest, 0))


@lowers("torchvision::ps_roi_pool")
def ps_roi_pool(
    site: Site, x: Value, rois: Value, spatial_scale: float, pooled_height: Dim, pooled_width: Dim
) -> list[Value | None]:
    """As in torchvision, no bin reaches the last row or column."""
    bins, limits = (pooled_height, pooled_width), [size - 1 for size in x.shape[2:]]
    regions = _whole_regions(_corners(site, x, rois, spatial_scale), bins, 0, limits)

    def sample(features: Value, own: _Regions, row: Operand, column: Operand) -> Value:
        pixel, is_inside = _pixel(features, own, row, column)
        return is_inside.select(pixel, 0)

    total = _combine_ragged(_features(x, bins, True), regions, sample, "add", 0)
    area = regions.height * regions.width
    return _without_positions(site, (area > 0).select(total / area, 0))
