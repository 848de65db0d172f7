"""The elementwise functions, against higher precision and against NumPy's special values."""

import itertools

import numpy as np
import pytest

import envoi.array_api as xp
from array_api import accuracy

SPECIAL = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.0, -3.0, np.inf, -np.inf, np.nan]


def beyond(limit, names, kind, device):
    measured = {
        (name, dtype): accuracy.worst_error(name, dtype, device)
        for name in names
        for dtype in accuracy.dtypes_of(device, kind)
    }
    return {case: worst for case, worst in measured.items() if worst[0] > limit}


def test_real_functions(device):
    assert beyond(2 if device == "cpu" else 4, accuracy.REAL, "real", device) == {}


def test_complex_functions(device):
    assert beyond(5, accuracy.COMPLEX, "complex", device) == {}


def assert_same_specials(actual, expected, operands):
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    differs = (np.signbit(actual) != np.signbit(expected)) & ~np.isnan(expected)
    assert not differs.any(), [x[differs] for x in operands]


@pytest.mark.parametrize("name", [*accuracy.REAL, "copysign", "nextafter", "remainder"])
def test_real_special_values(device, name):
    pairs = np.array(list(itertools.product(SPECIAL, repeat=2)), np.float32).T
    operands = pairs[: getattr(np, name).nin]
    actual = getattr(xp, name)(*(xp.asarray(x, device=device) for x in operands))
    with np.errstate(all="ignore"):
        assert_same_specials(np.asarray(actual), getattr(np, name)(*operands), operands)


@pytest.mark.parametrize(
    "name",
    ["sqrt", "exp", "log", "sin", "cos", "sinh", "cosh", "asin", "acos", "asinh", "acosh", "atanh"],
)
def test_complex_special_values_and_branch_cuts(device, name):
    z = np.array([complex(*parts) for parts in itertools.product(SPECIAL, repeat=2)], np.complex64)
    actual = np.asarray(getattr(xp, name)(xp.asarray(z, device=device)))
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(z)
    # C leaves many signs open once a part is NaN, or an angle is infinite.
    is_signed = np.isfinite(z) | (np.isfinite(z.imag) & np.isfinite(expected))
    for part in (np.real, np.imag):
        np.testing.assert_allclose(np.abs(part(actual)), np.abs(part(expected)), rtol=1e-6)
        assert_same_specials(part(actual[is_signed]), part(expected[is_signed]), [z[is_signed]])


def test_log_of_a_large_complex_number(device):
    z = xp.asarray([2.0**64 * (0.6 + 0.8j)], dtype=xp.complex64, device=device)
    assert float(xp.real(xp.log(z))[0]) == pytest.approx(44.3614, abs=1e-4)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint8", "uint64"])
@pytest.mark.parametrize(
    "name", ["floor_divide", "remainder", "bitwise_left_shift", "bitwise_right_shift", "multiply"]
)
def test_integer_edges(device, name, dtype):
    info = np.iinfo(dtype)
    values = [info.min, info.min + 1, -7, -1, 0, 1, 2, 7, info.bits - 1, info.bits, info.max]
    pairs = itertools.product([value for value in values if value >= info.min], repeat=2)
    left, right = np.array(list(pairs), dtype).T
    actual = getattr(xp, name)(xp.asarray(left, device=device), xp.asarray(right, device=device))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(actual, getattr(np, name)(left, right))


def test_float_floor_division_follows_the_standard(device):
    left = xp.asarray([np.inf, 1.0, -4.0, 1.0, 7.0], dtype=xp.float32, device=device)
    right = xp.asarray([2.0, -np.inf, 2.0, 0.1, -2.0], dtype=xp.float32, device=device)
    expected = np.array([np.inf, -0.0, -2, 9, -4], np.float32)
    assert_same_specials(np.asarray(left // right), expected, [])
