"""The cuda device's kernels for very shallow and very deep products, beside PyTorch in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

from support.running import export, has_wgmma, load

pytestmark = [pytest.mark.parametrize("device", ["cuda"]), pytest.mark.usefixtures("first_choices")]

each_half = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


class Compared:
    def __init__(self, module, example, device, dynamic=None):
        module = module.to(example.dtype).requires_grad_(False)
        self.model = load(export(module, example, dynamic=dynamic), device)
        self.oracle = copy.deepcopy(module).double()

    def check(self, x):
        """Every element must be right. Returns the description of the kernels that ran."""
        exact = self.oracle(x.double())
        step = torch.finfo(x.dtype).eps
        actual = self.model(x.cuda()).cpu().double()
        assert_close(actual, exact, rtol=2 * step, atol=2 * step, equal_nan=True)
        return self.model._core.describe_last_run()


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Gate(nn.Linear):
    def forward(self, x):
        gate, value = super().forward(x).chunk(2, -1)
        return F.silu(gate) * value


def sparse(shape, dtype):
    return (torch.randn(shape) * (torch.rand(shape) < 0.7)).to(dtype)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


SHALLOW = {
    "stem": (lambda: nn.Conv2d(3, 64, 7, 2, 3), (9, 3, 231, 218)),
    "expansion": (lambda: nn.Sequential(nn.Conv2d(24, 144, 1), nn.ReLU6()), (31, 24, 57, 55)),
    "residual": (lambda: Residual(nn.Conv2d(16, 16, 3, 1, 2, 2)), (5, 16, 151, 150)),
    "one_channel": (lambda: nn.Conv1d(1, 5, 10, 5), (3, 1, 200_003)),
    "linear": (lambda: nn.Sequential(nn.Linear(40, 72), nn.GELU()), (100_001, 40)),
}


@each_half
@pytest.mark.parametrize("name", SHALLOW)
def test_many_rows_by_few_weights(name, dtype, device):
    make, shape = SHALLOW[name]
    x = channels_last(sparse(shape, dtype))
    assert "shallow" in Compared(make(), x, device).check(x)


@pytest.mark.parametrize("arrange", [channels_last, torch.clone])
@pytest.mark.parametrize("channels", [3, 8])
def test_infinities_and_nans_reach_only_their_windows(channels, arrange, device):
    x = arrange(sparse((8, channels, 224, 224), torch.bfloat16))
    x[0, 0, 0, 0] = x[3, -1, 100, -1] = torch.nan
    x[1, 1, -1, -1] = x[7, 0, 51, 0] = torch.inf
    assert "shallow" in Compared(nn.Conv2d(channels, 24, 3, 2, 1), x, device).check(x)


def test_pictures_of_any_size(device, monkeypatch):
    # Among the kernels for dynamic sizes, a model of their cost chooses.
    monkeypatch.delenv("ENVOI_CUDA_CHOICES")
    example = sparse((2, 3, 40, 50), torch.float16)
    dynamic = ({0: Dim("batch"), 2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)
    compared = Compared(nn.Conv2d(3, 32, 3, 2, 1), example, device, dynamic)
    for shape in [(1, 3, 9, 7), (0, 3, 8, 8), (3, 3, 33, 61), (7, 3, 301, 250)]:
        kernels = compared.check(sparse(shape, torch.float16))
    assert "shallow" in kernels


DEEP = {
    "convolution": (lambda: Residual(nn.Conv2d(1280, 1280, 3, 1, 1)), (2, 1280, 14, 18)),
    "linear": (lambda: nn.Linear(16384, 1000), (505, 16384)),
    "gate": (lambda: Gate(16384, 2 * 768), (250, 16384)),
}


@each_half
@pytest.mark.parametrize("name", DEEP)
def test_a_cluster_shares_the_depth_of_a_few_large_tiles(name, dtype, device):
    make, shape = DEEP[name]
    x = channels_last(sparse(shape, dtype))
    x[(-1,) * x.dim()] = torch.nan
    kernels = Compared(make(), x, device).check(x)
    assert ("streamed by 2, split" in kernels) == has_wgmma()


@each_half
def test_a_convolution_of_sequences_is_streamed(dtype, device):
    x = sparse((5, 3001, 128), dtype).mT
    x[1, 5, -1] = torch.nan
    kernels = Compared(nn.Conv1d(128, 256, 3, 2, 1), x, device).check(x)
    assert ("streamed" in kernels) == has_wgmma()
