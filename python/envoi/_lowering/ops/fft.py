"""Fourier transforms. The IR's are over the last axes, of complex numbers as pairs of reals."""

from collections.abc import Sequence

from envoi._lowering.registry import Site, lowers
from envoi._lowering.shapes import Dim, product
from envoi._lowering.value import Value, stack

# As many as the IR's operator takes at once.
_MAX_AXES = 3


def _pairs(z: Value) -> Value:
    return stack([z.apply("real"), z.apply("imag")], z.rank)


def _complex(pairs: Value) -> Value:
    last = pairs.rank - 1
    return pairs.pick(last, 0).apply("complex", pairs.pick(last, 1))


def _transform(x: Value, kind: str, axes: Sequence[int], lengths: Sequence[Dim]) -> Value:
    """One operator of the IR. `axes` do not count that of the pairs."""
    rank = x.rank if kind == "real_forward" else x.rank - 1
    order = [*(axis for axis in range(rank) if axis not in axes), *axes]
    result = x.permute([*order, rank][: x.rank]).then("fft", kind=kind, lengths=lengths)
    return result.unpermute([*order, rank][: result.rank])


def _transform_pairs(pairs: Value, forward: bool, axes: Sequence[int]) -> Value:
    ascending, kind = sorted(axes), "forward" if forward else "inverse"
    for first in range(0, len(axes), _MAX_AXES):
        group = ascending[first : first + _MAX_AXES]
        pairs = _transform(pairs, kind, group, [pairs.shape[axis] for axis in group])
    return pairs


def _real_axes(dim: Sequence[int], rank: int) -> tuple[list[int], list[int]]:
    """The axes that go in complex transforms, and those of the real one, the halved one last."""
    *whole, halved = (axis % rank for axis in dim)
    axes = [*sorted(whole), halved]
    return axes[:-_MAX_AXES], axes[-_MAX_AXES:]


def _normalized(x: Value, normalization: int, lengths: Sequence[Dim]) -> Value:
    """0 leaves it, 1 divides by the square root of the count, and 2 by the count."""
    if normalization == 0:
        return x
    count = x.builder.lift(product(lengths), x.dtype)
    return x / (count.apply("sqrt") if normalization == 1 else count)


@lowers("_fft_c2c", "prims::fft_c2c")
def complex_to_complex(
    site: Site, x: Value, dim: Sequence[int], forward: bool, normalization: int = 0
) -> Value:
    pairs = _transform_pairs(_pairs(x), forward, [axis % x.rank for axis in dim])
    return _complex(_normalized(pairs, normalization, [x.shape[axis] for axis in dim]))


@lowers("_fft_r2c", "prims::fft_r2c")
def real_to_complex(
    site: Site, x: Value, dim: Sequence[int], onesided: bool, normalization: int = 0
) -> Value:
    x = x.widened()
    if not onesided:
        return complex_to_complex(site, x.apply("complex", 0), dim, True, normalization)
    others, axes = _real_axes(dim, x.rank)
    pairs = _transform(x, "real_forward", axes, [x.shape[axis] for axis in axes])
    pairs = _transform_pairs(pairs, True, others)
    return _complex(_normalized(pairs, normalization, [x.shape[axis] for axis in dim]))


@lowers("_fft_c2r", "prims::fft_c2r")
def complex_to_real(
    site: Site, x: Value, dim: Sequence[int], last_dim_size: Dim, normalization: int = 0
) -> Value:
    others, axes = _real_axes(dim, x.rank)
    pairs = _pairs(x).slice(axes[-1], 0, last_dim_size // 2 + 1)
    lengths = [*(x.shape[axis] for axis in axes[:-1]), last_dim_size]
    result = _transform(_transform_pairs(pairs, False, others), "real_inverse", axes, lengths)
    return _normalized(result, normalization, [result.shape[axis] for axis in dim])
