"""float32 products as three TF32 ones on the tensor cores, beside PyTorch in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support.int8 import relative_error
from support.running import export, has_wgmma, load

pytestmark = pytest.mark.parametrize("device", ["cuda"])

#: Each with the shape of its input. The large ones take the kernel that TMA feeds.
LAYERS = {
    "small": (lambda: nn.Linear(45, 7), (3, 45)),
    "deep": (lambda: nn.Linear(9000, 96), (40, 9000)),
    "large": (lambda: nn.Linear(1000, 416), (9001, 1000)),
    "stem": (lambda: nn.Conv2d(3, 20, 7, 2, 3), (3, 3, 31, 30)),
    "grouped": (lambda: nn.Conv2d(64, 48, 3, 1, 1, groups=2), (3, 64, 9, 10)),
    "picture": (lambda: nn.Conv2d(64, 128, 3, 1, 1), (20, 64, 40, 41)),
}


@pytest.fixture(autouse=True)
def on_hopper(device):
    if not has_wgmma():
        pytest.skip("a library multiplies float32 on this GPU")
    torch.manual_seed(0)


def prepare(name):
    make, shape = LAYERS[name]
    return make().requires_grad_(False), torch.randn(shape)


def load_layer(layer, x, device):
    model = load(export(layer, x), device)
    model(x)
    assert "three TF32 products" in model._core.describe_last_run()
    return model


def exactly(layer, x):
    return copy.deepcopy(layer).double()(x.double())


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("is_positive", [False, True])
def test_the_error_is_float32s(name, is_positive, device):
    """Tensor cores truncate, which would add up where all the terms have one sign."""
    layer, x = prepare(name)
    if is_positive:
        layer.weight.abs_(), x.abs_()
    model = load_layer(layer, x, device)
    assert relative_error(model(x), exactly(layer, x)) < 4 * torch.finfo(x.dtype).eps


@pytest.mark.parametrize("name", LAYERS)
def test_infinities_nans_and_extremes_stay_where_they_are(name, device):
    layer, x = prepare(name)
    layer.bias.zero_()
    layer.weight[1], layer.weight[2] = 0, 0.5
    model = load_layer(layer, x, device)
    x[1] = 0
    for number in (torch.inf, -torch.inf, torch.nan, torch.finfo(x.dtype).max, 1e30):
        x[0].view(-1)[5] = x[-1].view(-1)[-1] = number
        expected = exactly(layer, x).float()
        actual = model(x)
        assert_close(actual, expected, rtol=1e-5, atol=1e-4, equal_nan=True)
        assert not actual[1].any()


@pytest.mark.parametrize("name", ["small", "large"])
def test_a_weight_that_is_not_finite(name, device):
    layer, x = prepare(name)
    layer.weight[1, 3], layer.weight[4, -1] = -torch.inf, torch.nan
    x[2, 3] = 0
    actual = load_layer(layer, x, device)(x)
    assert_close(actual, exactly(layer, x).float(), rtol=1e-5, atol=1e-5, equal_nan=True)


def test_any_number_of_rows_with_a_gate(device):
    both = nn.Linear(200, 256).requires_grad_(False)
    layer = nn.Sequential(both, nn.GLU())
    dynamic = ({0: torch.export.Dim("rows")},)
    model = load(export(layer, torch.randn(5, 200), dynamic=dynamic), device)
    for rows in (0, 1, 2, 77, 30001):
        x = torch.randn(rows, 200)
        assert_close(model(x), exactly(layer, x).float(), rtol=1e-6, atol=1e-6)
    assert "three TF32 products" in model._core.describe_last_run()


def test_small_whole_numbers_are_exact(device):
    layer = nn.Linear(300, 64, bias=False).requires_grad_(False)
    layer.weight.copy_(torch.randint(-9, 10, (64, 300)))
    x = torch.randint(-5000, 5000, (33, 300)).float()
    assert torch.equal(load_layer(layer, x, device)(x), exactly(layer, x).float())
