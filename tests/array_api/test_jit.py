import numpy as np
import pytest

import envoi
import envoi.array_api as xp


def formula(xp, a, c):
    return xp.exp(-a * a) * xp.sin(c) + xp.sqrt(a * a + c * c)


def test_a_function_is_traced_once_for_each_shape_and_dtype(device):
    traced = []

    @envoi.jit
    def fast(a, c):
        traced.append((a.shape, a.dtype))
        return formula(xp, a, c)

    for length, dtype in [(9, "float32"), (9, "float32"), (70, "float32"), (9, "float16")]:
        a, c = np.random.default_rng(len(traced)).normal(size=(2, length)).astype(dtype)
        result = fast(xp.asarray(a, device=device), xp.asarray(c, device=device))
        assert result.device == device
        tolerance = 4 * np.finfo(dtype).eps
        np.testing.assert_allclose(result, formula(np, a, c), rtol=tolerance, atol=tolerance)
    assert traced == [((9,), xp.float32), ((70,), xp.float32), ((9,), xp.float16)]


def test_other_arguments_are_fixed_by_value_and_type(device):
    scale = envoi.jit(lambda arrays, *, by: {"scaled": [arrays[0] * by], "by": by})
    x = xp.asarray([3], device=device)
    for by in (1, 1.0, 0.0, -0.0, np.int64(2), np.float32(2)):
        result = scale([x], by=by)
        assert repr(result["scaled"][0]) == repr(x * by)
        assert repr(result["by"]) == repr(by)


def test_an_array_from_outside_is_a_constant(device):
    offset = xp.asarray([1, 2], device=device)
    shift = envoi.jit(lambda x: x + offset[::-1])
    np.testing.assert_array_equal(shift(offset), [3, 3])
    offset += 10
    np.testing.assert_array_equal(shift(offset), [13, 13])


@pytest.mark.parametrize(
    "function",
    [lambda x: x if x[0] > 0 else -x, lambda x: x[x > 0], float, np.asarray, xp.linalg.svdvals],
    ids=["branch", "mask", "float", "numpy", "lapack"],
)
def test_needing_a_value_is_a_clear_error(device, function):
    x = xp.ones(() if function is float else 1, device=device)
    with pytest.raises(envoi.UnsupportedError, match=r"envoi\.jit cannot see an array's values"):
        envoi.jit(function)(x)


def test_what_cannot_be_traced_faithfully_is_refused(device):
    x = xp.ones(2, device=device)
    leaked = []
    envoi.jit(leaked.append)(x)
    with pytest.raises(envoi.UnsupportedError, match="used after the call"):
        leaked[0] + 1
    with pytest.raises(envoi.UnsupportedError, match="array from outside"):
        envoi.jit(lambda y: x.__iadd__(y))(x)
    with pytest.raises(envoi.UnsupportedError, match="shares memory"):
        envoi.jit(lambda a, b: a.__iadd__(1) + b)(x, x)
    with pytest.raises(ValueError, match="read-only"):
        envoi.jit(lambda a: xp.broadcast_to(a, (2, 2)).__setitem__(0, 5))(x)
    with pytest.raises(envoi.InputError, match="index is out of range"):
        envoi.jit(lambda a, i: a[i][:1])(x, xp.asarray([0, 9], device=device))
    np.testing.assert_array_equal(x, [1, 1])
