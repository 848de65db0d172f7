"""Convolutions. The IR's are channels-last, and the passes cancel the permutes between them."""

from collections.abc import Sequence

import torch

from envoi._core import maximum
from envoi._lowering.ops.gather import along_axis
from envoi._lowering.registry import Site, lowers
from envoi._lowering.shapes import Dim, per_axis, product
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Value

Ints = Sequence[int]


def _reaches(weight: Value, dilations: Ints) -> list[Dim]:
    """How far a window extends beyond its first element."""
    return [(size - 1) * gap for size, gap in zip(weight.shape[2:], dilations, strict=True)]


def _mirrored(weight: Value, groups: int) -> Value:
    """[in, out / groups, window...] as the [out, in / groups, window...] that undoes it."""
    inputs, outputs, *window = weight.shape
    grouped = weight.split_axis(0, groups, inputs // groups).move(2, 1)
    weight = grouped.reshape((groups * outputs, inputs // groups, *window))
    for axis in range(2, weight.rank):
        weight = weight.flip(axis)
    return weight


@lowers("convolution", "conv1d", "conv2d", "conv3d")
def convolution(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
    transposed: bool = False,
    output_padding: Ints = (0,),
) -> Value:
    count = weight.rank - 2
    strides, dilations, ones = per_axis(stride, count), per_axis(dilation, count), [1] * count
    if not all(isinstance(number, int) for number in (*strides, *dilations, groups)):
        raise Unsupported("the strides, dilations and groups must be constants")
    reaches = _reaches(weight, dilations)
    before: Sequence[Dim]
    after: Sequence[Dim]
    if padding == "same":
        before, after = [reach // 2 for reach in reaches], [(reach + 1) // 2 for reach in reaches]
    else:
        before = after = per_axis(0 if isinstance(padding, str) else padding, count)
    if transposed:
        weight = _mirrored(weight, groups)
        before = [reach - amount for reach, amount in zip(reaches, before, strict=True)]
        after = [
            n + extra for n, extra in zip(before, per_axis(output_padding, count), strict=True)
        ]

    result = x.with_rank(weight.rank).move(1, -1)
    result = result.then(
        "convolution",
        weight.move(1, -1),
        strides=ones if transposed else strides,
        before=[maximum(amount, 0) for amount in before],
        after=[maximum(amount, 0) for amount in after],
        dilations=dilations,
        input_dilations=strides if transposed else ones,
        groups=groups,
    )
    result = result if bias is None else result + bias
    for axis, amounts in enumerate(zip(before, after, strict=True), 1):
        # The padding of a transposed convolution may crop more than its window adds.
        head, tail = (maximum(-amount, 0) for amount in amounts)
        result = result.slice(axis, head, result.shape[axis] - head - tail)
    return result.move(-1, 1).squeeze(*range(weight.rank - x.rank))


@lowers("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def transposed_convolution(
    site: Site,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> Value:
    return convolution(
        site, x, weight, bias, stride, padding, dilation, groups, True, output_padding
    )


def _count_blocks(padded: Dim, kernel: int, dilation: int, stride: int) -> Dim:
    return (padded - dilation * (kernel - 1) - 1) // stride + 1


def _block_positions(
    site: Site, size: Dim, kernel: int, dilation: int, padding: int, stride: int
) -> Value:
    """[kernel, blocks]: the position along one padded axis of each element of each block."""
    blocks = _count_blocks(size + 2 * padding, kernel, dilation, stride)
    return (site.builder.iota(kernel) * dilation).unsqueeze(1) + site.builder.iota(blocks) * stride


def _image_positions(site: Site, image: Sequence[Dim], *geometry: Ints) -> Value:
    """[elements of a block, blocks]: positions in the flattened, padded image."""
    along = zip(image, *(per_axis(numbers, 2) for numbers in geometry), strict=True)
    rows, columns = (_block_positions(site, *numbers) for numbers in along)
    width = image[1] + 2 * per_axis(geometry[2], 2)[1]
    positions = (rows * width).unsqueeze(1).unsqueeze(3) + columns.unsqueeze(1)
    height, breadth, down, across = positions.shape
    return positions.reshape((height * breadth, down * across))


@lowers("im2col")
def im2col(
    site: Site, x: Value, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Value:
    kernel, gaps, margins, steps = (
        per_axis(n, 2) for n in (kernel_size, dilation, padding, stride)
    )
    amounts = [0] * (x.rank - 2) + margins
    *leading, channels, height, width = (padded := x.pad(amounts, amounts)).shape
    down, across = map(_count_blocks, (height, width), kernel, gaps, steps)
    blocks = padded.then(
        "strided",
        shape=(product(leading) * channels, *kernel, down, across),
        strides=(height * width, gaps[0] * width, gaps[1], steps[0] * width, steps[1]),
        offset=0,
    )
    return blocks.reshape((*leading, channels * product(kernel), down * across))


@lowers("col2im")
def col2im(
    site: Site,
    x: Value,
    output_size: Sequence[Dim],
    kernel_size: Ints,
    dilation: Ints,
    padding: Ints,
    stride: Ints,
) -> Value:
    positions = _image_positions(site, output_size, kernel_size, dilation, padding, stride)
    *leading, rows, _ = x.shape
    channels, margins = rows // positions.shape[0], per_axis(padding, 2)
    height, width = (size + 2 * margin for size, margin in zip(output_size, margins, strict=True))
    blocks = x.widened().reshape((product(leading) * channels, positions.count))
    empty = site.builder.full((blocks.shape[0], height * width), 0, blocks.dtype)
    places = along_axis(positions.flatten().broadcast(blocks.shape), 1)
    image = empty.then(
        "scatter", blocks, *places, combine="maximum" if x.dtype == torch.bool else "add"
    )
    image = image.reshape((*leading, channels, height, width))
    for axis, (margin, size) in enumerate(zip(margins, output_size, strict=True), image.rank - 2):
        image = image.slice(axis, margin, size)
    return image
