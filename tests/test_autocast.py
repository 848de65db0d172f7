"""An operator in an autocast block has eager PyTorch's dtypes and values."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import envoi
from support.running import Function, Pte, assert_matches, export, load
from support.table import floats


def assert_near(actual, expected):
    """A float32 result may have been computed from operands in bfloat16."""
    torch.testing.assert_close(list(actual), list(expected), rtol=2e-2, atol=2e-2)


def composites(x):
    """Autocast has no rule for most of these, but has for what eager PyTorch makes them of."""
    with torch.autocast("cpu", torch.bfloat16):
        low = x @ torch.eye(4)
        results = [
            torch.einsum("btc,bsc->bts", x, low),
            torch.tensordot(x, x, ([2], [2])),
            torch.linalg.multi_dot([x[0], x[0].T, x[0]]),
            F.pad(low, (1, 2), "reflect"),
            F.pad(low, (1, 2)),
            F.cross_entropy(low[0], torch.tensor([0, 3, 1])),
            low.prod(-1),
        ]
    return *results, torch.einsum("btc,bsc->bts", x, x)


@pytest.fixture(scope="module")
def exported():
    return export(composites, floats(2, 3, 4), dynamic=({0: Dim.AUTO},))


@pytest.fixture(scope="module")
def program(exported):
    before = str(exported)
    program = envoi.export(exported)
    assert str(exported) == before
    return program


def test_composites_keep_the_casts_of_their_parts(program, device):
    for x in (floats(3, 3, 4), floats(1, 3, 4)):
        results = load(program, device)(x)
        assert_near(results, composites(x))
        assert_matches(results[-1], composites(x)[-1])


@pytest.mark.executorch
def test_composites_in_a_pte():
    x = floats(2, 3, 4)
    pte = Pte(export(composites, x))
    pte.assert_whole()
    assert_near(pte.load("cpu")(x), composites(x))


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            low = self.first(x)
            with torch.autocast("cpu", enabled=False):
                full = torch.einsum("btc,dc->btd", low.float(), self.second.weight)
                with torch.autocast("cpu", torch.float16):
                    half = torch.einsum("btc,bsc->bts", x, x)
            mixed = F.scaled_dot_product_attention(full, low, low)
            return low, full, half, mixed, torch.einsum("btc,bsc->bts", full, x)


@torch.inference_mode()
def test_nested_blocks(device):
    module, x = Nested().eval(), floats(2, 5, 8)
    assert_near(load(envoi.export(module, (x,)), device)(x), module(x))


def test_a_block_around_the_export():
    def products(x):
        return x @ x, torch.einsum("ab,cb->ac", x, x), x + 1

    x = floats(3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        program, expected = envoi.export(Function(products), (x,)), products(x)
    assert_near(load(program, "cpu")(x), expected)
