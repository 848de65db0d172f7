"""Pooling over fixed and adaptive windows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from envoi._core import maximum, minimum
from envoi._lowering.dtypes import is_integral
from envoi._lowering.ops.reductions import average
from envoi._lowering.registry import Site, lowers
from envoi._lowering.shapes import Dim, ceil_divide, per_axis, product
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Builder, Value

Ints = Sequence[int]


@dataclass(frozen=True)
class _Window:
    """How a window moves along one axis."""

    size: Dim
    kernel: int
    stride: int
    padding: int = 0
    dilation: int = 1
    ceil_mode: bool = False

    @property
    def reach(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def count(self) -> Dim:
        room = self.size + 2 * self.padding - self.reach
        if not self.ceil_mode:
            return room // self.stride + 1
        # The last window has to start before the padding on the right does.
        return minimum(
            ceil_divide(room, self.stride) + 1, ceil_divide(self.size + self.padding, self.stride)
        )

    @property
    def padding_after(self) -> Dim:
        if not self.ceil_mode:
            return self.padding
        return maximum((self.count - 1) * self.stride + self.reach - self.size - self.padding, 0)

    def starts(self, builder: Builder) -> Value:
        return builder.iota(self.count) * self.stride - self.padding

    def positions(self, builder: Builder) -> Value:
        """[count, kernel], where padding repeats the nearest element that the window holds."""
        starts = self.starts(builder).unsqueeze(1)
        first = (starts < 0).select(starts % self.dilation, starts)
        last = starts + ((self.size - 1) - starts) // self.dilation * self.dilation
        return (starts + builder.iota(self.kernel) * self.dilation).apply("clip", first, last)


def _windows(
    x: Value, count: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> list[_Window]:
    columns = [
        per_axis(numbers, count) for numbers in (kernel, stride or kernel, padding, dilation)
    ]
    if not all(isinstance(number, int) for column in columns for number in column):
        raise Unsupported("the window must be a constant")
    return [
        _Window(size, kernel, stride, padding, dilation, ceil_mode)
        for size, kernel, stride, padding, dilation in zip(x.shape[-count:], *columns, strict=True)
    ]


def _channels_last(x: Value, count: int) -> Value:
    return x.with_rank(count + 2).move(1, -1)


def _channels_first(pooled: Value, x: Value) -> Value:
    return pooled.move(-1, 1).squeeze(*range(pooled.rank - x.rank))


def _pool(x: Value, kind: str, windows: Sequence[_Window]) -> Value:
    """The result is channels-last."""
    return _channels_last(x, len(windows)).then(
        "pool",
        kind=kind,
        window=[window.kernel for window in windows],
        strides=[window.stride for window in windows],
        before=[window.padding for window in windows],
        after=[window.padding_after for window in windows],
        dilations=[window.dilation for window in windows],
    )


def _largest_in_windows(x: Value, positions: Sequence[Value]) -> list[Value]:
    """The maxima and their flat positions, given [windows, elements] positions for each axis."""
    count = len(positions)
    first = x.rank - count
    flat = x.builder.literal(0, torch.int64)
    for axis, along in enumerate(positions):
        spread = along.reshape(
            [along.shape[at // count] if at % count == axis else 1 for at in range(2 * count)]
        )
        flat = flat * x.shape[first + axis] + spread
    flat = flat.reshape((*flat.shape[:count], product(flat.shape[count:])))
    elements = x.reshape((*x.shape[:first], product(x.shape[first:]))).take(first, flat)
    largest = elements.reduce("maximum", [x.rank])
    # The first of equals wins, but the last NaN.
    earliest = elements.equal(largest).select(flat, 2**62).reduce("minimum", [x.rank])
    last_nan = elements.is_nan().select(flat, -1).reduce("maximum", [x.rank])
    return [largest.squeeze(x.rank), largest.is_nan().select(last_nan, earliest).squeeze(x.rank)]


def _average_pool(
    x: Value, windows: Sequence[_Window], include_pad: bool, divisor: int | None
) -> Value:
    builder = x.builder
    # A float16 sum could overflow where the mean does not.
    sums = _pool(x.widened() if x.dtype == torch.float16 else x, "sum", windows).widened()
    divisors = builder.literal(divisor or 1, sums.dtype)
    for axis, window in enumerate(() if divisor else windows, 1):
        if not window.ceil_mode and (include_pad or window.padding == 0):
            divisors = divisors * window.kernel
            continue
        margin = window.padding if include_pad else 0
        starts = window.starts(builder)
        counts = (starts + window.kernel).minimum(window.size + margin) - starts.maximum(-margin)
        divisors = divisors * counts.placed(axis, sums.rank)
    means = sums.apply("trunc_divide" if is_integral(x.dtype) else "divide", divisors)
    return _channels_first(means.to(x.dtype), x)


def _even_windows(x: Value, output_size: Sequence[Dim]) -> list[_Window] | None:
    """The fixed windows that adaptive pooling comes to, if the sizes divide evenly."""
    windows = []
    for size, count in zip(x.shape[-len(output_size) :], output_size, strict=True):
        if not (isinstance(size, int) and isinstance(count, int) and count and size % count == 0):
            return None
        windows.append(_Window(size, size // count, size // count))
    return windows


def _adaptive_window(builder: Builder, size: Dim, count: Dim) -> tuple[Value, Value]:
    """[count, longest] positions, some beyond their window, and [count, 1] ends."""
    number = builder.iota(count).unsqueeze(1)
    ends = ((number + 1) * size + (count - 1)) // count
    longest = minimum(ceil_divide(size, maximum(count, 1)) + 1, size)
    return number * size // count + builder.iota(longest), ends


def _register(count: int) -> None:
    @lowers(f"max_pool{count}d", f"max_pool{count}d_with_indices")
    def max_pool(
        site: Site,
        x: Value,
        kernel_size: Ints,
        stride: Ints,
        padding: Ints,
        dilation: Ints,
        ceil_mode: bool,
    ) -> Value | list[Value | None]:
        windows = _windows(x, count, kernel_size, stride, padding, dilation, ceil_mode)
        pooled = _channels_first(_pool(x, "maximum", windows), x)
        if isinstance(site.node.meta["val"], torch.Tensor):
            return pooled
        if not site.needs(1):
            return [pooled, None]
        return [pooled, _largest_in_windows(x, [w.positions(site.builder) for w in windows])[1]]

    @lowers(f"avg_pool{count}d")
    def avg_pool(
        site: Site,
        x: Value,
        kernel_size: Ints,
        stride: Ints,
        padding: Ints,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: int | None = None,
    ) -> Value:
        windows = _windows(x, count, kernel_size, stride, padding, [1], ceil_mode)
        return _average_pool(x, windows, count_include_pad, divisor_override)

    @lowers(f"adaptive_avg_pool{count}d", f"_adaptive_avg_pool{count}d")
    def adaptive_avg_pool(site: Site, x: Value, output_size: Sequence[Dim]) -> Value:
        sizes = list(output_size) * (count // len(output_size))
        if all(size == 1 for size in sizes):
            return average(x, range(x.rank - count, x.rank))
        if windows := _even_windows(x, sizes):
            return _average_pool(x, windows, True, None)
        x = x.widened()
        for axis, size in enumerate(sizes, x.rank - count):
            positions, ends = _adaptive_window(site.builder, x.shape[axis], size)
            inside = (positions < ends).placed(axis, x.rank + 1)
            sums = inside.select(x.take(axis, positions), 0).reduce("sum", [axis + 1])
            x = (sums / inside.to(x.dtype).reduce("sum", [axis + 1])).squeeze(axis + 1)
        return x

    @lowers(f"adaptive_max_pool{count}d")
    def adaptive_max_pool(
        site: Site, x: Value, output_size: Sequence[Dim]
    ) -> Sequence[Value | None]:
        sizes = list(output_size) * (count // len(output_size))
        if not site.needs(1) and (windows := _even_windows(x, sizes)):
            return [_channels_first(_pool(x, "maximum", windows), x), None]
        pairs = zip(x.shape[-count:], sizes, strict=True)
        spans = [_adaptive_window(site.builder, *pair) for pair in pairs]
        return _largest_in_windows(x, [positions.minimum(ends - 1) for positions, ends in spans])


for _count in (1, 2, 3):
    _register(_count)
