"""torchvision's deformable convolution: bilinear samples, gathered as by im2col, and a matmul."""

import torch

from envoi._lowering.ops.matmul import matrix_product
from envoi._lowering.registry import Site, lowers
from envoi._lowering.shapes import Dim, Shape
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Builder, Value


def _require_shape(builder: Builder, name: str, actual: Shape, wanted: Shape) -> None:
    """torchvision checks this when it runs, but not when it is traced."""
    if len(actual) != len(wanted):
        raise Unsupported(f"its {name} must have {len(wanted)} axes")
    for axis, (size, needed) in enumerate(zip(actual, wanted, strict=True)):
        if size == needed:
            continue
        if isinstance(size, int) and isinstance(needed, int):
            raise Unsupported(f"axis {axis} of its {name} must have size {needed}, not {size}")
        fits = builder.lift(size, torch.int64).equal(needed)
        builder.require(fits, f"deform_conv2d: axis {axis} of the {name} has the wrong size")


def _regular_positions(
    builder: Builder, axis: int, windows: Dim, taps: Dim, stride: Dim, pad: Dim, dilation: Dim
) -> Value:
    starts = builder.iota(windows).placed(1 + axis, 6) * stride - pad
    return starts + builder.iota(taps).placed(3 + axis, 6) * dilation


def _bilinear(pixels: Value, y: Value, x: Value) -> Value:
    """Samples [batch, y, x, offset groups, channels], which is 0 beyond its edges."""
    builder = pixels.builder
    batch, height, width, groups, channels = pixels.shape
    # No pixel is read from here, not even with a weight of 0.
    is_outside = (y <= -1) | (y >= height) | (x <= -1) | (x >= width)
    corners = builder.iota(4)
    index, exists = builder.iota(batch).placed(0, 7), ~is_outside.unsqueeze(6)
    shares = []
    for position, side, size in ((y, corners // 2, height), (x, corners % 2, width)):
        position = is_outside.select(0, position).unsqueeze(6)
        low = position.apply("floor")
        pixel, fraction = low.to(torch.int64) + side, position - low
        shares.append(side.equal(1).select(fraction, 1 - fraction))
        index = index * size + pixel
        exists = exists & (pixel >= 0) & (pixel < size)
    index = index * groups + builder.iota(groups).unsqueeze(1)
    weight = shares[0] * shares[1]
    rows = pixels.reshape((batch * height * width * groups, channels))
    values = rows.then("gather", index.reshape((y.count, 4))).widened()
    terms = exists.reshape((y.count, 4, 1)).select(values, 0) * weight.reshape((y.count, 4, 1))
    return terms.reduce("sum", [1]).reshape((*y.shape, channels))


@lowers("torchvision::deform_conv2d")
def deform_conv2d(
    site: Site,
    x: Value,
    weight: Value,
    offset: Value,
    mask: Value,
    bias: Value,
    stride_h: Dim,
    stride_w: Dim,
    pad_h: Dim,
    pad_w: Dim,
    dilation_h: Dim,
    dilation_w: Dim,
    groups: Dim,
    offset_groups: Dim,
    use_mask: bool,
) -> Value:
    """Positions are laid out as [batch, output y, output x, tap y, tap x, offset groups]."""
    builder, (batch, channels, *size) = site.builder, x.shape
    outputs, _, *window = weight.shape
    taps, per_group = window[0] * window[1], channels // groups
    geometry = [(window[0], stride_h, pad_h, dilation_h), (window[1], stride_w, pad_w, dilation_w)]
    grid = [
        (length + 2 * pad - dilation * (count - 1) - 1) // stride + 1
        for length, (count, stride, pad, dilation) in zip(size, geometry, strict=True)
    ]
    _require_shape(builder, "offset", offset.shape, (batch, 2 * offset_groups * taps, *grid))

    def by_position(field: Value, parts: int) -> Value:
        field = field.widened().reshape((batch, offset_groups, *window, parts, *grid))
        return field.permute([0, 5, 6, 2, 3, 1, 4])

    shifts = by_position(offset, 2)
    positions = [
        shifts.pick(6, axis) + _regular_positions(builder, axis, grid[axis], *geometry[axis])
        for axis in (0, 1)
    ]
    pixels = x.move(1, 3).split_axis(3, offset_groups, channels // offset_groups)
    samples = _bilinear(pixels, *positions)
    if use_mask:
        _require_shape(builder, "mask", mask.shape, (batch, offset_groups * taps, *grid))
        samples = samples * by_position(mask, 1)

    rows = batch * grid[0] * grid[1]
    columns = samples.to(x.dtype).reshape((rows, taps, groups, per_group)).move(2, 0)
    columns = columns.reshape((groups, rows, taps * per_group))
    filters = weight.move(1, 3).reshape((groups, outputs // groups, taps * per_group)).move(1, 2)
    if groups == 1:
        columns, filters = columns.squeeze(0), filters.squeeze(0)
    result = matrix_product(columns, filters).with_rank(3).move(0, 1)
    return (result.reshape((batch, *grid, outputs)) + bias).move(3, 1)
