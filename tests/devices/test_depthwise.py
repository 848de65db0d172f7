"""Depthwise convolutions that are large enough for the cuda device to take them in strips."""

import pytest
import torch
from torch import nn

from support.products import TOLERANCES
from support.running import export, load


class Residual(nn.Module):
    def __init__(self, convolution):
        super().__init__()
        self.convolution = convolution

    def forward(self, x, residual):
        return self.convolution(x.movedim(-1, 1)).movedim(1, -1) + residual


@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((8, 28, 28, 224), {"kernel_size": 7, "padding": 3}),
        ((3, 75, 61, 96), {"kernel_size": 3}),
        ((5, 113, 111, 90), {"kernel_size": 3, "stride": 2, "padding": 1}),
        ((40, 100, 1, 320), {"kernel_size": (3, 5), "padding": 2, "dilation": (2, 1)}),
        ((4, 4001, 81), {"kernel_size": 4, "padding": 3}),
        ((2, 9, 30, 31, 80), {"kernel_size": 3, "padding": 1}),
    ],
    ids=str,
)
def test_strips(shape, options, dtype, device):
    torch.manual_seed(0)
    channels = shape[-1]
    convolution = getattr(nn, f"Conv{len(shape) - 2}d")
    module = Residual(convolution(channels, channels, groups=channels, **options))
    module.to(dtype).requires_grad_(False)
    x = torch.randn(shape).to(dtype)
    x.view(-1)[::50021] = torch.nan
    x.view(-1)[7::60013] = torch.inf
    residual = torch.randn(module.float()(x.float(), 0).shape).to(dtype)
    expected = module(x.float(), residual.float())
    model = load(export(module.to(dtype), x, residual), device)
    torch.testing.assert_close(
        model(x, residual).float(), expected, rtol=0, atol=5 * TOLERANCES[dtype], equal_nan=True
    )
    assert "positions" in model._core.describe_last_run()
