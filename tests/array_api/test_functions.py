"""Every function of the namespace gives NumPy's values, shape and dtype, eagerly and under jit."""

import re

import numpy as np
import pytest

import envoi
import envoi.array_api as xp


def operands():
    generator = np.random.default_rng(3)

    def normal(*shape):
        return generator.normal(size=shape).astype(np.float32)

    square = normal(2, 4, 4)
    return {
        "x": normal(3, 4, 37),
        "y": normal(4, 1) * 3,
        "v": normal(9),
        "m": square,
        "spd": square @ square.mT + np.eye(4, dtype=np.float32),
        "z": normal(5, 6) + 1j * normal(5, 6),
        "i": generator.integers(-9, 9, (4, 37), dtype=np.int32),
        "u": generator.integers(0, 5, 37, dtype=np.uint8),
        "k": generator.integers(-4, 4, (2, 3)),
        "b": generator.random((4, 37)) < 0.4,
        "n": np.array([2, np.nan, -0.0, 0, np.inf, -1.5, 2, 2.5, np.nan], np.float32),
    }


# Each is evaluated with `xp` as NumPy and as ours.
TRACEABLE = """
xp.abs(i), xp.abs(z), xp.negative(u), xp.positive(x), +i, xp.sign(n), xp.sign(i), xp.square(z)
xp.ceil(n), xp.floor(n), xp.round(n), xp.trunc(n), xp.round(z * 9), xp.floor(i), xp.signbit(y)
xp.isfinite(n), xp.isinf(n), xp.isnan(n), xp.isnan(i), xp.real(z), xp.imag(z), xp.conj(z)
xp.add(x, y), xp.subtract(2, x), xp.multiply(i, u), xp.divide(z, y[0]), xp.reciprocal(y)
xp.floor_divide(x, y), xp.remainder(x, y), i // 4, 7 % (i | 1), xp.pow(i, u), 2.0**x, x**2, z**3
xp.atan2(x, 2.0), xp.copysign(1.0, y), xp.hypot(x, y), xp.logaddexp(x, y), xp.nextafter(x, y)
xp.maximum(n, v), xp.minimum(0, i), xp.clip(x, y, 1), xp.clip(i, max=2), xp.clip(n), xp.clip(u, -1, 300)
xp.equal(z, z[0]), xp.not_equal(n, n), xp.less(x, y), xp.less_equal(i, u), xp.greater(0, n), xp.greater_equal(i, 0)
xp.bitwise_and(i, u), xp.bitwise_or(b, False), xp.bitwise_xor(3, i), xp.bitwise_invert(u), ~b
xp.bitwise_left_shift(i, u), xp.bitwise_right_shift(i, 32), 1 << xp.astype(u, xp.int32)
xp.logical_and(b, b[0]), xp.logical_or(b, b[1]), xp.logical_xor(b, True), xp.logical_not(b)
xp.where(b, x, 0), xp.where(b, u, i), xp.astype(x * 9, xp.int16), xp.astype(z, xp.bool)
xp.sum(x), xp.sum(i, axis=0), xp.sum(b), xp.sum(x, axis=(0, 2), keepdims=True), xp.sum(z, axis=1)
xp.prod(u[:9] + 1), xp.prod(z, axis=0), xp.prod(x[:, :0], axis=1), xp.mean(x, axis=-1), xp.mean(z)
xp.var(x, axis=1, correction=1), xp.std(x + 50), xp.max(x, axis=(0, 1)), xp.min(i), xp.max(n)
xp.var(z), xp.std(z, axis=1)
xp.argmax(i, axis=1), xp.argmin(x), xp.argmax(n), xp.all(b, axis=0), xp.any(i), xp.count_nonzero(i, axis=1)
xp.cumulative_sum(i, axis=0, include_initial=True), xp.cumulative_prod(z, axis=1), xp.cumulative_sum(v)
xp.diff(x, n=2), xp.diff(i, axis=0, prepend=i[:1], append=i), xp.sort(n), xp.sort(x, axis=1)
xp.argsort(i, stable=True), xp.searchsorted(xp.sort(n), n), xp.searchsorted(xp.sort(v), x, side="right")
xp.isin(i, u), xp.isin(u, 3, invert=True), xp.take(x, k[0], axis=1), xp.take_along_axis(i, k.T[:1])
xp.reshape(x.mT, (-1, 6)), xp.permute_dims(x, (2, 0, 1)), xp.moveaxis(x, 0, -1), xp.matrix_transpose(m)
xp.expand_dims(v, (0, -1)), xp.squeeze(y, 1), xp.flip(x), xp.flip(x, axis=1) + x, xp.broadcast_to(y, (2, 4, 3))
xp.broadcast_arrays(y, u), xp.unstack(k, axis=1), xp.stack([z, z * 2], axis=-1), xp.tile(k, (2, 1, 2))
xp.concat([i, i[:0], u[None]]), xp.concat([v] * 40), xp.concat([x, y], axis=None), xp.repeat(k, 2, axis=1)
xp.roll(x, 5), xp.roll(x, (1, -40), axis=(0, 2)), xp.tril(x, k=1), xp.triu(i, k=-1), xp.meshgrid(v, v[:2], v[:3])
x.mT @ m[0], xp.matmul(i, u), v @ v, z @ z.T, m[:, None] @ m, xp.vecdot(z, z[0]), xp.tensordot(x, m, axes=([1], [2]))
xp.zeros_like(i), xp.ones_like(z), xp.full_like(v, 2.5), xp.empty_like(k).shape, xp.asarray([v[0], v[1]])
x[1], x[-1, ::-2, 3:30:7], x[..., None, 2], x[:, k], x[k % 3, :, 0], x[0, :, k], i[k, k], x[()], x[3:]
xp.linalg.cross(x[..., :3], m[0, :, 1:]), xp.linalg.outer(v, v), xp.linalg.diagonal(x, offset=2), xp.linalg.trace(m)
xp.linalg.matrix_power(m, 5), xp.linalg.matrix_power(m, 0), xp.fft.fftshift(x), xp.fft.ifftshift(x, axes=0)
[xp.linalg.vector_norm(z, axis=0, ord=p) for p in (0, 1, 2, 3, -1, xp.inf, -xp.inf)]
[xp.linalg.matrix_norm(m, ord=p) for p in ("fro", 1, -1, xp.inf, -xp.inf)]
xp.linalg.cholesky(spd), xp.linalg.det(m), xp.linalg.slogdet(m), xp.linalg.inv(m), xp.linalg.solve(m, y)
xp.fft.fft(z, n=4), xp.fft.ifft(z, axis=0), xp.fft.fftn(z, norm="ortho"), xp.fft.ifftn(z), xp.fft.hfft(z)
xp.fft.rfft(x), xp.fft.irfft(z), xp.fft.rfftn(x), xp.fft.irfftn(z), xp.fft.ihfft(v)
xp.linalg.inv(z[:, 1:]), xp.linalg.cholesky(z @ xp.conj(z).T, upper=True), xp.linalg.solve(m, v[:4])
xp.fft.irfft(z, n=13, axis=0, norm="forward"), xp.fft.rfftn(x, s=(5, -1), axes=(2, 0)), xp.fft.hfft(z, norm="ortho")
"""
EAGER = """
xp.nonzero(x > 1), x[x > 1], x[:, b], i[b[:, 0], 3], x[True], x[:, [3, 0]], xp.repeat(i, u, axis=1)
xp.unique_all(i), xp.unique_counts(u), xp.unique_inverse(b), xp.sort(xp.unique_values(n))
xp.unique_inverse(xp.round(z)), xp.isin(xp.round(z), xp.round(z[0])), xp.broadcast_shapes((2, 1), (3,))
xp.arange(3, 50, 7, device=d), xp.arange(1, 0, -0.3, dtype=xp.float32, device=d), xp.arange(0, 1e8 + 1, 1e8 - 1, dtype=xp.int64, device=d), xp.arange(0, device=d)
xp.linspace(-1, 2, 7, dtype=xp.float32, device=d), xp.linspace(0, 1j, 4, endpoint=False, dtype=xp.complex64, device=d)
xp.eye(3, 4, k=1, dtype=xp.int8, device=d), xp.full((2, 1), 7, device=d), xp.empty((0, 2), dtype=xp.bool, device=d)
xp.zeros(3, dtype=xp.uint16, device=d), xp.ones((), dtype=xp.complex64, device=d), xp.from_dlpack(i)
xp.linalg.det(z[:, 1:]), xp.linalg.slogdet(z[:, 1:])
xp.linalg.eigh(spd), xp.linalg.eigvalsh(spd), xp.linalg.eig(z[:, 1:]), xp.linalg.eigvals(z[:, 1:]), xp.linalg.qr(z)
xp.linalg.svd(z), xp.linalg.svdvals(m), xp.linalg.pinv(z), xp.linalg.matrix_rank(x), xp.linalg.matrix_power(spd, -2)
[xp.linalg.matrix_norm(m, ord=p, keepdims=True) for p in ("nuc", 2, -2)]
[xp.astype(f(7, d=0.5, device=d), xp.float32) for f in (xp.fft.fftfreq, xp.fft.rfftfreq)]
"""


def lines(table):
    return table.strip().splitlines()


def assert_matches(actual, expected, device):
    if isinstance(expected, tuple | list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_matches(ours, theirs, device)
    elif isinstance(actual, int):
        assert actual == expected
    else:
        assert actual.device == device
        values, expected = np.asarray(actual), np.asarray(expected)
        assert (values.shape, values.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind in "fc":
            np.testing.assert_allclose(values, expected, rtol=1e-5, atol=1e-5)
        else:
            np.testing.assert_array_equal(values, expected)


def check(source, device, wrap):
    given = {name: x for name, x in operands().items() if re.search(rf"\b{name}\b", source)}
    with np.errstate(all="ignore"):
        expected = eval(source, {"xp": np, "d": "cpu", **given})
    ours = {name: xp.asarray(x, device=device) for name, x in given.items()}
    function = wrap(lambda **arrays: eval(source, {"xp": xp, "d": device, **arrays}))
    assert_matches(function(**ours), expected, device)


@pytest.mark.parametrize("source", lines(TRACEABLE) + lines(EAGER), ids=lambda line: line[:24])
def test_eagerly(device, source):
    check(source, device, lambda function: function)


@pytest.mark.parametrize("source", lines(TRACEABLE), ids=lambda line: line[:24])
def test_under_jit(device, source):
    check(source, device, envoi.jit)


def test_a_determinant_does_not_overflow_on_the_way(device):
    matrix = np.diag(np.array([1e30, -1e30, 3e-30, 1e-30], np.float32))
    # The logarithms that it then sums are near 69, where float32's steps are 8e-6.
    assert float(xp.linalg.det(xp.asarray(matrix, device=device))) == pytest.approx(-3, rel=5e-5)


@pytest.mark.parametrize("function", [xp.linalg.inv, xp.linalg.cholesky])
def test_a_matrix_without_a_result_raises_numpys_error(device, function):
    with pytest.raises(np.linalg.LinAlgError):
        function(xp.ones((2, 3, 3), dtype=xp.float32, device=device))


def test_every_function_has_a_row():
    from array_api.accuracy import ANALYTIC

    elsewhere = {*ANALYTIC, "can_cast", "finfo", "iinfo", "isdtype", "result_type"}
    called = set(re.findall(r"xp\.(?:linalg\.|fft\.)?(\w+)", TRACEABLE + EAGER))
    functions = {
        name
        for module in (xp, xp.linalg, xp.fft)
        for name in module.__all__
        if name[0].islower() and callable(getattr(module, name))
    }
    assert functions - called - elsewhere == set()


WRITES = [
    "x[1] = 0; x[:, ::-2, 5] = y[:2, 0]; x[..., 0] += 1",
    "i[b] = 99; i[:, 1:] = i[:, :-1]; i[k[0] % 1 + 1, k[0] * 0] = 5; i //= u + 1; i <<= 2",
    "w = x[0].T; w[3] = 7; w[::5] *= w[1]; x[0, 1] = -1; v[:] = w[:9, 1]",
    "m @= m[0]; m.mT[0, [2, 1]] = y.T; z[::2, 1] = 1j; z /= 2",
    "w = xp.reshape(i.T, (-1,)); w[0] = 99; w = xp.reshape(x[:, 1:3], (3, -1)); w += 1",
]


@pytest.mark.parametrize("source", WRITES, ids=range(len(WRITES)))
@pytest.mark.parametrize("wrap", [lambda function: function, envoi.jit], ids=["eager", "jit"])
def test_writes(device, source, wrap):
    expected = operands()
    ours = {name: xp.asarray(x, device=device, copy=True) for name, x in expected.items()}
    exec(source, {"xp": np, **expected})
    wrap(lambda **arrays: exec(source, {"xp": xp, **arrays}))(**ours)
    assert_matches(list(ours.values()), list(expected.values()), device)
