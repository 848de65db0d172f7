"""Random numbers, from a counter-based generator whose seed and counter are state.

The seed comes from torch's generator during the export, so `torch.manual_seed` fixes it, and
`reset()` starts the stream again. The numbers are the same on every device, but not torch's.
"""

import math
from collections.abc import Sequence

import torch

from envoi._lowering.dtypes import compute_type
from envoi._lowering.ops.sorting import count_edges_before
from envoi._lowering.registry import DType, Site, lowers
from envoi._lowering.shapes import Dim, broadcast_shapes, product
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Builder, Operand, Value

# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
_STEP = 0x9E3779B97F4A7C15
_MIXERS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
# A probability is drawn in steps of 2^-44. The remainder of 63 random bits by such a total favours
# some classes by a factor of 1 + 2^-19.
_SHARE_BITS = 44
# What SELU tends to for large negative inputs.
_SELU_FLOOR = -1.7580993408473766


class NeedsRandomState(Exception):
    """The graph draws random numbers, but has no input for the generator's state."""


def new_random_state() -> torch.Tensor:
    return torch.randint(-(2**63), 2**63 - 1, ())


def declare_random_state(builder: Builder) -> Value:
    state: Value = builder.input(torch.int64, [])
    builder.random_state = state
    return state


def _top_bits(x: Value, count: int) -> Value:
    return x.apply("shift_right", 64 - count) & ((1 << count) - 1)


def _random_bits(builder: Builder, shape: Sequence[Dim]) -> Value:
    if builder.is_nested:
        raise Unsupported("random numbers inside a branch or a loop are not supported")
    state = builder.random_state
    if state is None:
        raise NeedsRandomState
    count = product(shape)
    builder.random_state = state + builder.lift(count, torch.int64) * _STEP
    bits = builder.iota(count) * _STEP + state
    for shift, factor in _MIXERS:
        bits = (bits ^ _top_bits(bits, 64 - shift)) * factor
    return (bits ^ _top_bits(bits, 33)).reshape(shape)


def _uniform(builder: Builder, shape: Sequence[Dim], dtype: torch.dtype) -> Value:
    """In [0, 1), with no more digits than `dtype` holds, so that none rounds up to 1."""
    if not dtype.is_floating_point:
        raise Unsupported(f"random numbers of {dtype} are not supported")
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    return _top_bits(_random_bits(builder, shape), digits).to(compute_type(dtype)) * 2.0**-digits


def _normal(builder: Builder, shape: Sequence[Dim], dtype: torch.dtype) -> Value:
    """The Box-Muller transform."""
    first, second = (_uniform(builder, shape, compute_type(dtype)) for _ in range(2))
    return ((-first).apply("log1p") * -2).apply("sqrt") * (second * math.tau).apply("cos")


@lowers("rand")
def rand(site: Site, size: Sequence[Dim], dtype: DType) -> Value:
    return _uniform(site.builder, size, site.dtype)


@lowers("rand_like")
def rand_like(site: Site, x: Value, dtype: DType) -> Value:
    return _uniform(site.builder, x.shape, site.dtype)


@lowers("randn")
def randn(site: Site, size: Sequence[Dim], dtype: DType) -> Value:
    return _normal(site.builder, size, site.dtype)


@lowers("randn_like")
def randn_like(site: Site, x: Value, dtype: DType) -> Value:
    return _normal(site.builder, x.shape, site.dtype)


@lowers("uniform")
def uniform(site: Site, x: Value, from_: Operand, to: Operand) -> Value:
    fraction = _uniform(site.builder, x.shape, x.dtype)
    return fraction * (site.builder.lift(to, fraction.dtype) - from_) + from_


@lowers("normal_", "normal_functional")
def normal_like(site: Site, x: Value, mean: Operand, std: Operand) -> Value:
    return _normal(site.builder, x.shape, x.dtype) * std + mean


@lowers("normal")
def normal(
    site: Site, mean: Operand, std: Operand, size: Sequence[Dim] = (), dtype: DType = None
) -> Value:
    shape = broadcast_shapes(size, *(x.shape for x in (mean, std) if isinstance(x, Value)))
    return _normal(site.builder, shape, site.dtype) * std + mean


def _draw_with_replacement(weights: Value, count: Dim) -> Value:
    """Inverts the running sum of the weights. Integers keep it exact, so that a class of weight 0
    is never drawn, and a small weight after large ones is not lost."""
    last, builder = weights.rank - 1, weights.builder
    shares = weights / weights.reduce("maximum", [last])
    shares = shares / shares.reduce("sum", [last]) * 2.0**_SHARE_BITS
    ends = shares.to(torch.int64).then("scan", kind="sum")
    bits = _top_bits(_random_bits(builder, (*weights.shape[:last], count)), 63)
    draws = bits % ends.slice(last, ends.shape[last] - 1, 1)
    return count_edges_before(ends, draws, counts_equal=True)


@lowers("multinomial")
def multinomial(site: Site, x: Value, num_samples: Dim, replacement: bool) -> Value:
    rates, last = x.widened(), x.rank - 1
    is_valid = (rates >= 0) & (rates < math.inf)
    site.builder.require(is_valid, "multinomial: a probability is negative, infinite or NaN")
    has_class = rates.reduce("maximum", [last]) > 0
    site.builder.require(has_class, "multinomial: the probabilities of a row are all 0")
    if replacement and num_samples != 1:
        return _draw_with_replacement(rates, num_samples)
    # Each class waits an exponential time at its own rate, and the earliest are drawn.
    waits = -(-_uniform(site.builder, rates.shape, rates.dtype)).apply("log1p")
    speeds = (rates > 0).select(rates / waits, -1)
    if num_samples == 1:
        return speeds.reduce("arg_maximum", [last])
    return speeds.then("top_k", descending=True, start=0, count=num_samples)


@lowers("randint")
def randint(site: Site, high: Dim, size: Sequence[Dim], dtype: DType, low: Dim = 0) -> Value:
    return _top_bits(_random_bits(site.builder, size), 63) % (high - low) + low


@lowers("randint_like.default", "randint_like.low_dtype")
def randint_like(site: Site, x: Value, high: Dim, dtype: DType, low: Dim = 0) -> Value:
    return randint(site, high, x.shape, dtype, low)


@lowers("randperm")
def randperm(site: Site, n: Dim, dtype: DType) -> Value:
    return _random_bits(site.builder, [n]).then("argsort", descending=False)


@lowers("bernoulli")
def bernoulli(site: Site, x: Value, p: Operand | None = None) -> Value:
    return _uniform(site.builder, x.shape, torch.float32) < (x if p is None else p)


def _drop(x: Value, kept: Value, p: float) -> Value:
    return x.widened() * kept * (1 / (1 - p) if p < 1 else 0)


@lowers("native_dropout")
def native_dropout(site: Site, x: Value, p: float, train: bool | None) -> list[Value]:
    if train is False or p == 0:
        return [x, site.builder.full(x.shape, True, torch.bool)]
    kept = _kept(x, p, whole_channels=False)
    return [_drop(x, kept, p), kept]


def _kept(x: Value, p: float, whole_channels: bool) -> Value:
    shape = x.shape[:2] if whole_channels else x.shape
    return (_uniform(x.builder, shape, torch.float32) >= p).placed(0, x.rank)


def _dropouts(prefix: str, whole_channels: bool) -> None:
    @lowers(f"{prefix}dropout")
    def plain(site: Site, x: Value, p: float, train: bool) -> Value:
        return _drop(x, _kept(x, p, whole_channels), p) if train and p != 0 else x

    @lowers(f"{prefix}alpha_dropout")
    def self_normalizing(site: Site, x: Value, p: float, train: bool) -> Value:
        """It keeps a mean of 0 and a variance of 1."""
        if not train or p in (0, 1):
            return x * 0 if train and p == 1 else x
        scale: float = ((_SELU_FLOOR**2 * p + 1) * (1 - p)) ** -0.5
        return (
            _kept(x, p, whole_channels).select(x.widened(), _SELU_FLOOR) - _SELU_FLOOR * p
        ) * scale


_dropouts("", whole_channels=False)
_dropouts("feature_", whole_channels=True)


@lowers("rrelu")
def random_relu(site: Site, x: Value, lower: float, upper: float, training: bool) -> Value:
    slope = uniform(site, x, lower, upper) if training else (lower + upper) / 2
    return (x > 0).select(x, x.scale_shift(slope, -0.0))
