"""Layers that a pass or the cpu device computes in another way than they are written."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from support.running import assert_matches, export, load


def run(module, x, device):
    model = load(export(module, x), device)
    with torch.no_grad():
        assert_matches(model(x), module(x))
    return model._core.describe_last_run()


@pytest.mark.parametrize(
    ("layer", "window", "stride", "padding", "extra"),
    [
        (nn.ConvTranspose1d, 7, 3, 0, 2),
        (nn.ConvTranspose1d, 4, 4, 5, 0),
        (nn.ConvTranspose2d, 4, 2, 1, 0),
        (nn.ConvTranspose2d, (3, 1), 2, (1, 0), 1),
        (nn.ConvTranspose3d, (2, 3, 5), (2, 1, 3), (0, 1, 4), (1, 0, 0)),
    ],
)
def test_transposed_convolution_by_phases(device, layer, window, stride, padding, extra):
    torch.manual_seed(0)
    module = layer(3, 5, window, stride, padding, extra)
    x = torch.randn(2, 3, *[6] * len(module.stride))
    model = load(export(module, x, dynamic=({2: Dim.DYNAMIC},)), device)
    # A tap of zero, added to even the phases out, would turn this into NaN.
    x[1, 0, 2] = torch.inf if device == "cpu" else 1
    with torch.no_grad():
        assert_matches([model(x), model(x[:, :, :4])], [module(x), module(x[:, :, :4])])


@pytest.mark.parametrize("channels", [6, 58])
@pytest.mark.parametrize("groups", [2, 3])
def test_channel_shuffle_between_convolutions(device, channels, groups):
    torch.manual_seed(0)
    first, last = nn.Conv2d(4, channels * groups, 1), nn.Conv2d(channels * groups, 4, 3)

    class Shuffle(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = first, last

        def forward(self, x):
            left, right = self.first(x).chunk(2, 1)
            joined = torch.cat([right.relu(), left], 1)
            return self.last(joined.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2))

    run(Shuffle(), torch.randn(2, 4, 7, 9), device)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.int64])
def test_interleaving_a_short_axis(device, dtype):
    x = torch.arange(2 * 18 * 5 * 20).reshape(2, 18, 5, 20).to(dtype)
    run(nn.Sequential(nn.PixelShuffle(3), nn.ZeroPad2d(1)), x, device)


@pytest.mark.parametrize("groups", [8, 32])
def test_group_norm_over_few_channels(device, groups):
    torch.manual_seed(0)
    run(
        nn.Sequential(nn.Conv2d(3, 32, 1), nn.GroupNorm(groups, 32)),
        torch.randn(2, 3, 9, 9),
        device,
    )


def test_reflection_between_convolutions_stays_channels_last(device):
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 20, 1), nn.ReflectionPad2d((1, 2, 3, 0)), nn.Conv2d(20, 4, 3)
    )
    kernels = run(module, torch.randn(2, 3, 7, 9), device)
    assert ", 20, 7]" not in kernels
    assert ", 20, 9]" not in kernels


def test_taps_that_lie_wholly_in_the_padding(device):
    torch.manual_seed(0)
    module, x = nn.Conv2d(16, 20, 3, padding=7, dilation=7), torch.randn(2, 16, 9, 13)
    run(module, x, device)
    if device == "cpu":
        module.weight.data[0, 0, 0, 0] = torch.inf
        padded = nn.functional.pad(x, (7,) * 4)
        expected = nn.functional.conv2d(padded, module.weight, module.bias, dilation=7)
        assert_matches(load(export(module, x), device)(x), expected)


def test_a_loop_neither_copies_its_weights_nor_its_results(device):
    torch.manual_seed(0)
    kernels = run(nn.GRU(8, 16), torch.randn(60, 1, 8), device)
    if device == "cpu":
        assert "map float32[768]" not in kernels
        body = kernels[kernels.index("matmul float32[1, 48]") : kernels.index("scatter")]
        assert "float32[60, 1, 16]" not in body


@pytest.mark.parametrize("factor", [0.125, 0.3, 0.0, -2.0])
def test_a_positive_scale_of_queries_is_the_attentions_own(device, factor):
    def attend(x):
        keys = x.unflatten(2, (2, 8)).transpose(1, 2)
        queries = (x * factor).unflatten(2, (2, 8)).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(queries, keys, keys, scale=1.0)

    torch.manual_seed(0)
    plan = run(attend, torch.randn(2, 5, 16), device)
    if device != "mlx":
        assert ("multiply" in plan) == (factor <= 0)


@pytest.mark.parametrize("divisor", [1, 1.001])
def test_a_half_type_is_not_divided_by_one(device, divisor):
    x = torch.tensor([-0.0, 3, torch.nan, -torch.inf, 6e-8, 60000]).half()
    plan = run(lambda x: -(x / divisor), x, device)
    if device != "mlx":
        assert ("divide" in plan) == (divisor != 1)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_sequence_that_becomes_an_image_again_is_not_copied(device):
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.linear = nn.Conv2d(8, 8, 1), nn.Linear(8, 8)

        def forward(self, x):
            image = self.first(x.movedim(-1, 1))
            mixed = self.linear(image.flatten(2).mT).mT.reshape(image.shape)
            return (mixed + image).movedim(1, -1)

    torch.manual_seed(0)
    module, x = Mixer().half().requires_grad_(False), torch.randn(2, 4, 6, 8).half()
    model = load(export(module, x), device)
    torch.testing.assert_close(model(x), module(x), rtol=0, atol=4e-3)
    assert len(model._core.describe_last_run().splitlines()) == 2
