"""Composites that a jitted function writes out run as one kernel, and give what NumPy gives."""

import re

import numpy as np
import pytest

import envoi
import envoi.array_api as xp
from envoi.array_api import _jit


def softmax(xp, x):
    powers = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return powers / xp.sum(powers, axis=-1)[..., None]


def attention(xp, q, k, v, bias):
    return softmax(xp, q @ k.mT / 8**0.5 + bias) @ v


def mean_square(xp, x):
    return xp.mean(x**2, axis=-1, keepdims=True) + 1e-5


def rms_norm(xp, x, weight):
    return x / xp.sqrt(mean_square(xp, x)) * weight


def rms_norm_by_power(xp, x, weight):
    return weight * (mean_square(xp, x) ** -0.5 * x)


def rms_norm_by_reciprocal(xp, x, weight):
    return x * (1 / xp.sqrt(mean_square(xp, x))) * weight


def rope(xp, x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + xp.concat([-x[..., half:], x[..., :half]], axis=-1) * sin


def unshifted_softmax(xp, x):
    powers = xp.exp(x - 1)
    return powers / xp.sum(powers, axis=-1, keepdims=True)


def softmax_with_sums_in_a_row(xp, x):
    powers = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return powers / xp.sum(powers, axis=-1)


def rms_norm_with_another_count(xp, x):
    return x / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True) / 3 + 1e-5)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def rows(count, width):
    """The first is zeros, and the last has an outlier."""
    x = normal(count, width)
    x[:1], x[-1:, :1] = 0, 1e4
    return x


def attention_inputs(batch, queries, keys):
    """The first query sees no key, and none sees the first key unless it is the only one."""
    bias = normal(queries, keys)
    bias[:1], bias[:, : min(1, keys - 1)] = -np.inf, -np.inf
    k = normal(*batch, keys, 8)
    return normal(*batch, queries, 8), k, k[..., ::-1] * 2, bias


@pytest.fixture
def run(monkeypatch, device):
    """Checks a function against NumPy, and gives its kernels."""
    programs = []

    def make(*arguments, make=_jit._Program):
        programs.append(make(*arguments))
        return programs[-1]

    monkeypatch.setattr(_jit, "_Program", make)

    def run(function, *inputs):
        arrays = [xp.asarray(x, device=device) for x in inputs]
        actual = envoi.jit(lambda *arrays: function(xp, *arrays))(*arrays)
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(actual, function(np, *inputs), rtol=1e-5, atol=1e-5)
        return programs[-1].function.describe_last_run()

    return run


@pytest.mark.parametrize(("batch", "queries", "keys"), [((2, 3), 4, 5), ((2,), 2, 1), ((), 3, 2)])
def test_attention(run, device, batch, queries, keys):
    kernels = run(attention, *attention_inputs(batch, queries, keys))
    # cuda has no kernel for some of these sizes, and runs the recipe.
    if device != "cuda":
        assert "attention" in kernels
        assert not re.search("softmax|matmul|reduce", kernels)


@pytest.mark.parametrize("function", [rms_norm, rms_norm_by_power, rms_norm_by_reciprocal])
@pytest.mark.parametrize("width", [1, 7])
def test_rms_norm(run, function, width):
    (kernel,) = run(function, rows(3, width), normal(width)).strip().splitlines()
    assert "rms_norm" in kernel


def test_softmax(run):
    x = rows(4, 5)
    x[1], x[2, 3] = -np.inf, np.nan
    assert "softmax" in run(softmax, x)


@pytest.mark.parametrize("width", [2, 8])
def test_rope(run, width):
    assert "concat" not in run(rope, normal(2, 3, width), rows(3, width), normal(3, width))


def test_no_rows(run):
    run(attention, *attention_inputs((0, 2), 3, 4))
    run(attention, *attention_inputs((2,), 0, 4))
    run(rms_norm, rows(0, 4), normal(4))
    run(rope, normal(3, 0), normal(0), normal(0))


@pytest.mark.parametrize(
    "function", [unshifted_softmax, softmax_with_sums_in_a_row, rms_norm_with_another_count]
)
def test_near_misses_keep_their_meaning(run, function):
    assert not re.search("softmax|rms_norm", run(function, rows(4, 4)))
