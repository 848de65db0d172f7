"""With an alpha or a beta of 0, addmm and its kin leave an operand unread where eager does."""

import math

import pytest
import torch

from support.running import assert_matches, export, load
from support.table import floats


def products(x, left, right, zero):
    matrices = left[0], right[0]
    calls = [
        (torch.addmm, x, *matrices),
        (torch.addbmm, x, left, right),
        (torch.baddbmm, x, left, right),
        # Eager multiplies matrices as small as these itself.
        (torch.baddbmm, x[:2, :2], left[:, :2], right[..., :2]),
        (torch.addmv, x[0], left[0], right[0, 0]),
        (torch.addr, x, left[0, 0], right[0, 0]),
    ]
    factors = [(0, 2), (2, 0), (0, 0)]
    results = [op(*operands, alpha=a, beta=b) for op, *operands in calls for a, b in factors]
    return *results, torch.addmm(x, *matrices, alpha=zero.item(), beta=0)


@pytest.fixture(scope="module")
def operands():
    x, left, right = floats(8, 8), floats(2, 8, 8), floats(2, 8, 8)
    x[0, 1], left[0, 0, 0], right[0, 1, 1] = math.nan, math.nan, math.inf
    return x, left, right, torch.tensor(0.0)


@pytest.fixture(scope="module")
def exported(operands):
    return export(products, *operands)


def test_nan_comes_through_only_where_it_does_in_eager(exported, operands, device):
    assert_matches(load(exported, device)(*operands), products(*operands))
