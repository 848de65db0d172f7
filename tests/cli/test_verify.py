"""`envoi verify`, on models that really give other values than PyTorch's."""

import linecache
import math

import numpy as np
import pytest
import torch
from torch import nn

from envoi._comparison import compare
from support.running import Stateful


class Noisy(nn.Module):
    """Envoi draws other random numbers than PyTorch."""

    def forward(self, x):
        return x + torch.rand_like(x)


class Sandwich(nn.Module):
    def __init__(self, filling):
        super().__init__()
        self.first, self.filling, self.last = nn.Linear(64, 64), filling, nn.Linear(64, 4)

    @torch.no_grad()
    def forward(self, x):
        values, _ = self.first(x).relu_().sort()
        return self.last(self.filling(values.tanh())).softmax(-1)


class Magnifier(nn.Module):
    """The last bit of an operand decides the result."""

    def forward(self, x):
        large = x * 1e7
        return torch.sin(large)


def save(module, *examples):
    torch.export.save(torch.export.export(module, examples), "model.pt2")
    return "model.pt2"


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(32, 64)


def test_a_precision_brings_its_own_tolerance(cli, x):
    arguments = ("verify", save(nn.Linear(64, 8), x), "--device=cpu", "--precision=bfloat16")
    report = cli(*arguments, "--json").json
    assert 1e-4 < report["results"][0]["error"] < report["tolerance"]


def assert_names(divergence, operator, code):
    assert divergence["operator"] == operator
    file, line = divergence["source"].split(":")[:2]
    assert (file, linecache.getline(file, int(line)).strip()) == (__file__, code)


def test_a_right_model_agrees(cli, x, device):
    model = save(Sandwich(nn.GELU()), x)
    np.save("x.npy", -x.numpy())
    report = cli("verify", model, "x.npy", "--device", device, "--json").json
    assert (report["device"], report["agrees"], report["divergence"]) == (device, True, None)
    assert report["results"][0]["error"] < report["tolerance"] == 1e-4


def test_the_node_that_differs_is_named_with_its_line(cli, x, device):
    model = save(Sandwich(Noisy()), x)
    divergence = cli("verify", model, "--device", device, "--json", status=1).json["divergence"]
    assert_names(divergence, "aten.rand_like.default", "return x + torch.rand_like(x)")
    assert (divergence["module"], divergence["magnifies"]) == ("filling", False)


def test_magnified_rounding_is_told_apart(cli, x):
    model = save(Sandwich(Magnifier()), x)
    divergence = cli("verify", model, "--json", status=1).json["divergence"]
    assert_names(divergence, "aten.sin.default", "return torch.sin(large)")
    assert divergence["magnifies"]
    assert "return torch.sin(large)" in cli("verify", model, status=1).out
    assert "agrees with PyTorch within 5" in cli("verify", model, "--tolerance", 5).out


def test_dynamic_sizes_with_guards(cli, x):
    class Pairs(nn.Module):
        def forward(self, x):
            rows = x.reshape(x.shape[0] // 2, -1).cumsum(0)
            return (rows * torch.rand_like(rows)).sum() / x.shape[0]

    sizes = ({0: torch.export.Dim.AUTO},)
    torch.export.save(torch.export.export(Pairs(), (x,), dynamic_shapes=sizes), "model.pt2")
    np.save("x.npy", x[:6].numpy())
    report = cli("verify", "model.pt2", "x.npy", "--json", status=1).json
    assert report["divergence"]["operator"] == "aten.rand_like.default"


def test_a_line_is_found_inside_nested_blocks(cli, x):
    class Blocks(nn.Module):
        def forward(self, x):
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                square = x @ x.T
                noise = torch.randn_like(square)
            return noise + x @ x.T / 100, square

    report = cli("verify", save(Blocks(), x), "--json", status=1).json
    assert report["tolerance"] > report["results"][1]["error"]
    code = "noise = torch.randn_like(square)"
    assert_names(report["divergence"], "aten.randn_like.default", code)


def test_state_and_changed_inputs_are_compared(cli):
    def forward(self, x, factor):
        before = self.total * factor
        x.mul_(2)
        self.total.add_(torch.randn_like(x))
        return before

    model = save(Stateful(forward, total=torch.ones(8)), torch.ones(8), 3)
    report = cli("verify", model, "--json", status=1).json
    differing = {result["name"]: result["error"] > 0 for result in report["results"]}
    assert differing == {
        "result 0": False,
        "input inputs_0": False,
        "result 0, second call": True,
        "input inputs_0, second call": False,
    }
    assert report["divergence"]["operator"] == "aten.randn_like.default"


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([math.nan, math.inf, 1.0], [math.nan, math.inf, 1.0], 0),
        ([math.nan, 1.0], [1.0, 1.0], math.inf),
        ([1.0, 1.0], [math.nan, 1.0], math.inf),
        ([math.inf], [-math.inf], math.inf),
        ([0.5, 4.0], [0.0, 4.0], 0.125),
        ([-3e38, 3.0], [-3e38, 2.0], 0.5),
        ([10**9 + 1], [10**9], math.inf),
        ([1 + 2j], [1 + 1j], 1),
        (3.0, 2.0, 0.5),
        ([], [], 0),
        ([1.0], [[1.0]], math.inf),
    ],
)
def test_the_measure(actual, expected, error):
    assert compare(torch.tensor(actual), torch.tensor(expected)).error == error
