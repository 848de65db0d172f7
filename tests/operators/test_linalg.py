"""Gaussian elimination, and all that is lowered to it."""

import pytest
import torch
from torch import linalg
from torch.export import Dim

import envoi
from support.running import assert_matches, export, load
from support.table import NAN, Case, floats, table_test


def regular(*shape, dtype=torch.float32):
    """Well conditioned, with its large entries off the diagonal, so that rows must be swapped."""
    size = shape[-1]
    noise = floats(*shape, dtype=dtype) / (2 * max(size, 1) ** 0.5)
    return (noise / 2 + torch.eye(size)).roll(1, -2)


def positive(*shape, dtype=torch.float32):
    x = regular(*shape, dtype=dtype)
    return x @ x.mH


def with_junk_above(x):
    return x.tril() + torch.full_like(x, NAN).triu(1)


def triangular_solves(a, b):
    return [
        linalg.solve_triangular(a, b, upper=False),
        linalg.solve_triangular(a, b, upper=False, unitriangular=True),
        linalg.solve_triangular(a.mT, b, upper=True),
        linalg.solve_triangular(a.mT, b.mT, upper=True, left=False),
    ]


CAMERA = torch.tensor([[[500.0, 0, 320], [0, 480, 240], [0, 0, 1]]])
SINGULAR = torch.tensor([[[1.0, 2, 4], [2, 4, 8], [0, 1, 1]], [[0, 0, 1], [0, 1, 0], [0, 0, 1]]])

test_small_matrices = table_test(
    Case("camera", lambda k, pixels: torch.inverse(k) @ pixels, CAMERA, floats(1, 3, 10) * 100),
    Case(
        "inverse", linalg.inv, regular(2, 5, 5), also=[(regular(1, 18, 18),), (regular(0, 1, 1),)]
    ),
    Case("solve", linalg.solve, regular(3, 1, 4, 4), floats(2, 4, 3)),
    Case("solve_vectors", linalg.solve, regular(3, 4, 4), floats(3, 4)),
    Case("solve_right", lambda a, b: linalg.solve(a, b, left=False), regular(4, 4), floats(2, 4)),
    Case("determinant", lambda a: [a.det(), *a.slogdet()], regular(4, 6, 6)),
    Case("of_singular", lambda a: [a.det(), *a.slogdet(), linalg.inv_ex(a).info], SINGULAR),
    Case("of_nothing", lambda a: [a.det(), a.inverse()], regular(2, 0, 0)),
    Case("logdet", torch.logdet, positive(2, 3, 3)),
    Case("cholesky", linalg.cholesky, with_junk_above(positive(2, 7, 7))),
    Case("cholesky_upper", lambda a: linalg.cholesky(a, upper=True), positive(3, 3)),
    Case("cholesky_info", lambda a: linalg.cholesky_ex(a).info, SINGULAR @ SINGULAR.mT - 1),
    Case(
        "cholesky_solve",
        lambda factor, b: [torch.cholesky_solve(b, factor), torch.cholesky_inverse(factor)],
        linalg.cholesky(positive(4, 4)),
        floats(4, 2),
    ),
    Case("triangular", triangular_solves, with_junk_above(positive(2, 5, 5)), floats(5, 3)),
    through_pte=True,
)

test_complex_matrices = table_test(
    Case("inverse", linalg.inv, regular(2, 4, 4, dtype=torch.complex64)),
    Case("cholesky", linalg.cholesky, positive(2, 4, 4, dtype=torch.complex64)),
    Case(
        "triangular",
        triangular_solves,
        regular(4, 4, dtype=torch.complex64).roll(-1, 0),
        floats(4, 2, dtype=torch.complex64),
    ),
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_matrices_of_several_panels(device, dtype):
    def solutions(a, spd, b):
        factor = linalg.cholesky(spd)
        return [linalg.solve(a, b), a.slogdet().sign, factor, *triangular_solves(factor, b)[::2]]

    size = 70 if device == "mlx" else 203
    inputs = regular(2, size, size, dtype=dtype), positive(size, size, dtype=dtype)
    inputs += (floats(size, 37, dtype=dtype),)
    exported = export(solutions, *inputs)
    if (device, dtype) == ("mlx", torch.float64):
        with pytest.raises(envoi.UnsupportedError, match="float64"):
            load(exported, device)
        return
    model = load(exported, device)
    assert_matches(model(*inputs), solutions(*inputs))
    assert device == "mlx" or "eliminate" in model._core.describe_last_run()


@pytest.mark.parametrize(
    ("function", "message"),
    [(linalg.inv, "singular"), (linalg.cholesky, "not positive-definite")],
)
def test_a_matrix_that_has_no_result_is_an_error(device, function, message):
    model = load(export(function, positive(2, 3, 3), dynamic=({0: Dim.DYNAMIC},)), device)
    with pytest.raises(envoi.InputError, match=message):
        model(torch.cat([positive(1, 3, 3), SINGULAR[1:]]))
    good = positive(1, 3, 3)
    assert_matches(model(good), function(good))


def test_a_nan_stays_in_its_own_matrix(device):
    a = regular(3, 4, 4)
    a[1, 2, 2] = NAN
    result = load(export(linalg.inv, a), device)(a)
    assert_matches(result[::2], linalg.inv(a[::2]))
    assert result[1].isnan().any()
