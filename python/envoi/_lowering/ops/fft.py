"""Fourier transforms, as small matrix products: Cooley and Tukey's, and Bluestein's for primes."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from envoi._lowering.registry import Site, lowers
from envoi._lowering.shapes import Dim, product
from envoi._lowering.value import Value, concat

# Up to this length one matrix product is the whole transform.
_MAX_DIRECT_LENGTH = 64
_MAX_DIRECT_PRIME = 512


class _Signal(NamedTuple):
    real: Value
    imag: Value

    def times(self, other: "_Signal") -> "_Signal":
        return _Signal(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    def conjugate(self) -> "_Signal":
        return _Signal(self.real, -self.imag)

    def each(self, change: Callable[[Value], Value]) -> "_Signal":
        return _Signal(change(self.real), change(self.imag))


def _roots(turns: Value, period: Dim, like: Value) -> _Signal:
    """exp(-2 pi i turns / period). The angle is reduced exactly, before it is rounded."""
    angle = ((turns + period // 2) % period - period // 2).to(like.dtype) / period * -math.tau
    return _Signal(angle.apply("cos"), angle.apply("sin"))


def _outer_roots(rows: Dim, columns: Dim, period: Dim, like: Value) -> _Signal:
    iota = like.builder.iota
    return _roots(iota(rows).unsqueeze(1) * iota(columns), period, like)


def _transform(x: _Signal) -> _Signal:
    """The forward transform along the last axis."""
    *leading, length = x.real.shape
    if isinstance(length, int) and length > _MAX_DIRECT_LENGTH:
        rows = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        if rows > 1:
            grid = x.each(lambda part: part.reshape((*leading, rows, length // rows)).move(-2, -1))
            grid = _transform(grid).times(_outer_roots(length // rows, rows, length, x.real))
            grid = _transform(grid.each(lambda part: part.move(-2, -1)))
            return grid.each(lambda part: part.move(-2, -1).reshape(x.real.shape))
        if length > _MAX_DIRECT_PRIME:
            return _by_convolution(x, length)
    cosines, sines = _outer_roots(length, length, length, x.real)
    real, imag = (part.with_rank(max(part.rank, 2)) for part in x)
    return _Signal(
        real.then("matmul", cosines) - imag.then("matmul", sines),
        real.then("matmul", sines) + imag.then("matmul", cosines),
    ).each(lambda part: part.reshape(x.real.shape))


def _by_convolution(x: _Signal, length: int) -> _Signal:
    last, padded = x.real.rank - 1, 1 << (2 * length).bit_length()
    position = x.real.builder.iota(padded)
    distance = position.minimum(padded - position)
    chirp = _roots(distance * distance, 2 * length, x.real)
    head = chirp.each(lambda part: part.slice(0, 0, length))
    signal = x.times(head).each(
        lambda part: part.pad([0] * (last + 1), [0] * last + [padded - length])
    )
    spectrum = _transform(signal).times(_transform(chirp.conjugate()))
    convolved = _transform(spectrum.conjugate()).conjugate()
    return convolved.each(lambda part: part.slice(last, 0, length) / padded).times(head)


def _along(x: _Signal, axis: int, forward: bool) -> _Signal:
    rows = x.each(lambda part: part.move(axis, -1))
    rows = _transform(rows) if forward else _transform(rows.conjugate()).conjugate()
    return rows.each(lambda part: part.move(-1, axis))


def _normalized(x: Value, normalization: int, lengths: Sequence[Dim]) -> Value:
    """0 leaves it, 1 divides by the square root of the count, and 2 by the count."""
    if normalization == 0:
        return x
    count = x.builder.lift(product(lengths), x.dtype)
    return x / (count.apply("sqrt") if normalization == 1 else count)


def _to_complex(x: _Signal, normalization: int, lengths: Sequence[Dim]) -> Value:
    real, imag = (_normalized(part, normalization, lengths) for part in x)
    return real.apply("complex", imag)


@lowers("_fft_c2c", "prims::fft_c2c")
def complex_to_complex(
    site: Site, x: Value, dim: Sequence[int], forward: bool, normalization: int = 0
) -> Value:
    signal = _Signal(x.apply("real"), x.apply("imag"))
    for axis in dim:
        signal = _along(signal, axis, forward)
    return _to_complex(signal, normalization, [x.shape[axis] for axis in dim])


@lowers("_fft_r2c", "prims::fft_r2c")
def real_to_complex(
    site: Site, x: Value, dim: Sequence[int], onesided: bool, normalization: int = 0
) -> Value:
    last = dim[-1] % x.rank
    signal = _along(_Signal(x, x.filled(0)), last, True)
    if onesided:
        signal = signal.each(lambda part: part.slice(last, 0, x.shape[last] // 2 + 1))
    for axis in dim[:-1]:
        signal = _along(signal, axis, True)
    return _to_complex(signal, normalization, [x.shape[axis] for axis in dim])


@lowers("_fft_c2r", "prims::fft_c2r")
def complex_to_real(
    site: Site, x: Value, dim: Sequence[int], last_dim_size: Dim, normalization: int = 0
) -> Value:
    signal = _Signal(x.apply("real"), x.apply("imag"))
    for axis in dim[:-1]:
        signal = _along(signal, axis, False)
    # The missing half mirrors the given one.
    last = dim[-1] % x.rank
    given = signal.each(lambda part: part.slice(last, 0, last_dim_size // 2 + 1))
    mirror = given.each(lambda part: part.slice(last, 1, (last_dim_size - 1) // 2).flip(last))
    whole = _Signal(
        *(concat(halves, last) for halves in zip(given, mirror.conjugate(), strict=True))
    )
    result = _along(whole, last, False).real
    return _normalized(result, normalization, [result.shape[axis] for axis in dim])
