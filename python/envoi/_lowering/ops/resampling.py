"""Resizing and warping. Coordinates are rounded as torch's CPU kernels round them."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction

import torch

from envoi._core import maximum, minimum
from envoi._lowering.dtypes import compute_type
from envoi._lowering.ops.views import repeat_along
from envoi._lowering.registry import Site, lowers
from envoi._lowering.shapes import Dim, ceil_divide
from envoi._lowering.symbolic import EXACT_DENOMINATOR
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Builder, Value, broadcast_together

# Positions along one axis, each with the weight of the element there.
Taps = list[tuple[Value, Value]]


def _total(terms: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, terms)


def _scaled_size(builder: Builder, size: Dim, factor: float) -> Dim:
    if isinstance(size, int):
        return int(size * factor)
    if (ratio := Fraction(factor)).denominator <= EXACT_DENOMINATOR:
        return size * ratio.numerator // ratio.denominator
    return builder.read_size((builder.lift(size, torch.float64) * factor).to(torch.int64))


def _step(x: Value, axis: int, count: Dim, factor: float | None, align_corners: bool) -> Value:
    """The distance in the input between neighbouring outputs."""
    wide = compute_type(x.dtype) if x.dtype.is_floating_point else torch.float32
    size = x.builder.lift(x.shape[axis], wide)
    if align_corners:
        return (size - 1) / maximum(count - 1, 1)
    return x.builder.literal(1 / factor, wide) if factor else size / count


def _cubic(distance: Value, a: float) -> Value:
    """Keys' kernel, for a distance from 0 to 2."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a
    return (distance <= 1).select(near, far)


def _taps(coordinate: Value, cubic: bool) -> Taps:
    floor = coordinate.apply("floor")
    fraction = coordinate - floor
    if not cubic:
        return [(floor, 1 - fraction), (floor + 1, fraction)]
    return [(floor + offset, _cubic(abs(fraction - offset), -0.75)) for offset in (-1, 0, 1, 2)]


def _nearest(x: Value, axis: int, count: Dim, factor: float | None, *, exact: bool) -> Value:
    size = x.shape[axis]
    for times in (1, 2, 4, 8):
        if count == size * times and factor in (None, times):
            return repeat_along(x, axis, times, whole=False)
    step = _step(x, axis, count, factor, False)
    outputs = x.builder.iota(count).to(step.dtype)
    return x.take(axis, ((outputs + 0.5 if exact else outputs) * step).to(torch.int64))


def _interpolate(
    x: Value, axis: int, count: Dim, step: Value, align_corners: bool, cubic: bool
) -> Value:
    outputs = x.builder.iota(count).to(step.dtype)
    coordinate = outputs * step if align_corners else (outputs + 0.5) * step - 0.5
    if not cubic:
        # A linear resize to the same size copies, whatever the scale factor.
        is_copy = x.builder.lift(count, torch.int64).equal(x.shape[axis])
        coordinate = is_copy.select(outputs, coordinate.maximum(0))
    taps = _taps(coordinate, cubic)
    return _total([x.take(axis, at.to(torch.int64)) * w.placed(axis, x.rank) for at, w in taps])


def _antialias(
    x: Value, axis: int, count: Dim, step: Value, align_corners: bool, cubic: bool
) -> Value:
    """Each output is a weighted sum over a window, which widens as the picture shrinks."""
    builder, size = x.builder, x.shape[axis]
    reach = 2 if cubic else 1
    stretch = step.maximum(1)
    centres = ((builder.iota(count).to(step.dtype) + 0.5) * step).unsqueeze(1)
    first = (centres - stretch * reach + 0.5).to(torch.int64).maximum(0)
    end = (centres + stretch * reach + 0.5).to(torch.int64).minimum(size)
    # Whether it comes from the sizes or from a scale factor, a step is at most this.
    longest_step = ceil_divide(size, maximum(count - 1, 1) if align_corners else maximum(count, 1))
    positions = first + builder.iota(minimum(2 * reach * maximum(longest_step, 1) + 1, size))

    distance = abs(positions.to(step.dtype) - centres + 0.5) / stretch
    weights = _cubic(distance, -0.5) if cubic else 1 - distance
    weights = ((distance < reach) & (positions < end)).select(weights, 0)
    sums = weights.reduce("sum", [1])
    weights = weights / sums.equal(0).select(1, sums)
    terms = x.take(axis, positions) * weights.placed(axis, x.rank + 1)
    # A weight of 0 would still let a NaN from outside the window in.
    is_inside = (positions < end).placed(axis, x.rank + 1)
    return is_inside.select(terms, 0).reduce("sum", [axis + 1]).squeeze(axis + 1)


def _resize(*names: str, along: Callable[[Value, int, Dim, float | None, bool], Value]) -> None:
    @lowers(*names)
    def handler(
        site: Site,
        x: Value,
        output_size: Sequence[Dim] | None,
        align_corners: bool = False,
        scale_factors: Sequence[float] | None = None,
        scales: float | None = None,
        scales_d: float | None = None,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> Value:
        factors = scale_factors or [scales_d, scales_h, scales_w or scales][5 - x.rank :]
        if not all(isinstance(factor, float | int | None) for factor in factors):
            raise Unsupported("the scale factors must be constants")
        # Channels last, as the convolutions around it are.
        image = x.move(1, -1)
        for axis, factor in reversed(list(enumerate(factors, 1))):
            if output_size is None:
                count = _scaled_size(site.builder, image.shape[axis], factor or 1)
            else:
                count = output_size[axis - 1]
            image = along(image, axis, count, factor, align_corners)
        return image.to(x.dtype).move(-1, 1)


def _picking(exact: bool) -> Callable[[Value, int, Dim, float | None, bool], Value]:
    return lambda x, axis, count, factor, _: _nearest(x, axis, count, factor, exact=exact)


def _blending(
    blend: Callable[[Value, int, Dim, Value, bool, bool], Value], cubic: bool
) -> Callable[[Value, int, Dim, float | None, bool], Value]:
    def along(x: Value, axis: int, count: Dim, factor: float | None, align_corners: bool) -> Value:
        if not x.dtype.is_floating_point:
            raise Unsupported(f"interpolating {x.dtype} is not supported")
        if count == x.shape[axis] and (blend is _antialias or not cubic or factor in (None, 1)):
            return x
        step = _step(x, axis, count, factor, align_corners)
        if align_corners:
            step = step * (x.builder.lift(count, torch.int64) > 1)
        return blend(x.widened(), axis, count, step, align_corners, cubic)

    return along


_resize(*(f"upsample_nearest{n}d" for n in (1, 2, 3)), along=_picking(False))
_resize(*(f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)), along=_picking(True))
_resize(
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_trilinear3d",
    along=_blending(_interpolate, False),
)
_resize("upsample_bicubic2d", along=_blending(_interpolate, True))
_resize("_upsample_bilinear2d_aa", along=_blending(_antialias, False))
_resize("_upsample_bicubic2d_aa", along=_blending(_antialias, True))

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _into_image(coordinate: Value, size: Value, padding_mode: int, align_corners: bool) -> Value:
    if padding_mode == _ZEROS:
        return coordinate
    if padding_mode == _REFLECTION:
        low, span = (0.0, size - 1) if align_corners else (-0.5, size)
        distance = abs(coordinate - low).apply("fmod", span * 2)
        coordinate = (span > 0).select(distance.minimum(span * 2 - distance) + low, 0)
    return coordinate.is_nan().select(0, coordinate).apply("clip", 0, size - 1)


@lowers("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(
    site: Site,
    x: Value,
    grid: Value,
    interpolation_mode: int,
    padding_mode: int,
    align_corners: bool,
) -> Value:
    image, grid = x.move(1, -1).widened(), grid.widened()
    per_axis: list[Taps] = []
    for axis in range(1, x.rank - 1):
        size = site.builder.lift(image.shape[axis], grid.dtype)
        unit = grid.pick(grid.rank - 1, x.rank - 2 - axis) + 1
        coordinate = unit * ((size - 1) / 2) if align_corners else unit * (size / 2) - 0.5
        inside = functools.partial(
            _into_image, size=size, padding_mode=padding_mode, align_corners=align_corners
        )
        if interpolation_mode == _BICUBIC:
            taps = [(inside(at), weight) for at, weight in _taps(coordinate, True)]
        elif interpolation_mode == _NEAREST:
            taps = [(inside(coordinate).apply("rint"), coordinate.filled(1))]
        else:
            taps = _taps(inside(coordinate), False)
        per_axis.append(taps)

    batch = site.builder.coordinates(grid.shape[:-1], 0)
    terms = []
    for corner in itertools.product(*per_axis):
        positions = [at for at, _ in corner]
        sizes = zip(positions, image.shape[1:-1], strict=True)
        valid = functools.reduce(operator.and_, ((at >= 0) & (at < size) for at, size in sizes))
        indices = broadcast_together(
            batch, *(valid.select(at, 0).to(torch.int64) for at in positions)
        )
        weight = functools.reduce(operator.mul, (weight for _, weight in corner))
        sample = valid.unsqueeze(valid.rank).select(image.then("gather", *indices), 0)
        terms.append(sample * weight.unsqueeze(weight.rank))
    return _total(terms).to(x.dtype).move(-1, 1)
