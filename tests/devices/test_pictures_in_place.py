"""Upsampled and concatenated pictures, which the cuda device does not copy."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.products import assert_near
from support.running import export, load

pytestmark = pytest.mark.parametrize("device", ["cuda"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class ChannelsLast(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x.movedim(-1, 1)).movedim(1, -1)


def check(module, inputs, device, dynamic=None):
    """Compares with float64 on each input. Gives the kernels of the last."""
    dtype = inputs[0].dtype
    module.to(dtype).requires_grad_(False).eval()
    model = load(export(module, inputs[0], dynamic=dynamic), device)
    module.double()
    for x in inputs:
        assert_near(model(x), module(x.double()), dtype)
    return model._core.describe_last_run().splitlines()


def copies_among(kernels):
    return [kernel for kernel in kernels if kernel.startswith("map") and " + " not in kernel]


@pytest.mark.parametrize(
    ("shape", "factor", "taps", "padding"),
    [
        ((2, 9, 7, 24), 2, 3, 1),
        ((1, 64, 64, 128), 2, 3, 1),
        ((1, 1, 1, 8), 2, 3, 1),
        ((3, 5, 6, 3), 2, 5, 0),
        ((2, 5, 6, 16), 4, 5, 2),
        ((2, 30, 16), 2, 3, 1),
        ((1, 3, 4, 5, 16), (1, 2, 2), 3, 1),
    ],
    ids=str,
)
def test_a_convolution_reads_the_picture_before_upsampling(shape, factor, taps, padding, device):
    convolution = getattr(nn, f"Conv{len(shape) - 2}d")(shape[-1], shape[-1], taps, padding=padding)
    module = ChannelsLast(nn.Upsample(scale_factor=factor), convolution, nn.SiLU())
    (kernel,) = check(module, [torch.randn(shape).half()], device)
    assert kernel.startswith("convolution")


@pytest.mark.parametrize(("factor", "taps"), [(2, 2), (4, 3), (2, 1)])
def test_upsampling_whose_phases_differ(factor, taps, device):
    module = ChannelsLast(nn.Upsample(scale_factor=factor), nn.Conv2d(8, 16, taps))
    check(module, [torch.randn(2, 5, 6, 8).half()], device)


def test_upsampling_of_sizes_that_change(device):
    module = ChannelsLast(nn.Upsample(scale_factor=2), nn.Conv2d(16, 8, 3, padding=1))
    inputs = [torch.randn(*sizes, 16).half() for sizes in [(2, 5, 6), (1, 2, 2), (3, 40, 9)]]
    dynamic = (dict.fromkeys(range(3), torch.export.Dim.DYNAMIC),)
    (kernel,) = check(module, inputs, device, dynamic)
    assert ", 32] + " in kernel


def test_an_upsampled_nan_reaches_only_its_neighbours(device):
    module = ChannelsLast(nn.Upsample(scale_factor=2), nn.Conv2d(8, 8, 3, padding=1, bias=False))
    x = torch.zeros(1, 6, 6, 8).bfloat16()
    x[0, 0, 5, 1] = x[0, 3, 2, 7] = torch.nan
    model = load(export(module.bfloat16().requires_grad_(False), x), device)
    torch.testing.assert_close(model(x).float(), module.float()(x.float()), equal_nan=True)


def test_a_transposed_convolution_stores_its_own_crop(device):
    module = ChannelsLast(nn.ConvTranspose2d(16, 24, 4, 2, 1), nn.ReLU())
    assert len(check(module, [torch.randn(2, 7, 9, 16).bfloat16()], device)) == 1


class DenseBlock(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.first = nn.Conv2d(8, 16, 3, padding=1)
        self.layers = nn.ModuleList(
            nn.Conv2d(16 + 8 * layer, 8, 3, padding=1) for layer in range(layers)
        )

    def forward(self, x):
        parts = [self.first(x)]
        for number, layer in enumerate(self.layers):
            joined = torch.cat(parts, 1)
            parts.append(layer(joined.relu() if number % 2 else joined))
        return torch.cat(parts, 1)


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.down = nn.Conv2d(8, 64, 1), nn.Conv2d(64, 64, 3, 2, 1)
        self.norm, self.last_norm = nn.GroupNorm(4, 64), nn.GroupNorm(8, 192)
        self.up, self.shortcut = nn.Conv2d(64, 128, 3, padding=1), nn.Conv2d(192, 192, 1)

    def forward(self, x):
        skip = self.first(x)
        low = self.down(skip) + F.max_pool2d(self.norm(skip), 2)
        joined = torch.cat([self.up(F.interpolate(low, scale_factor=2)), skip], 1)
        return self.shortcut(joined) + self.last_norm(joined)


class Repeats(nn.Module):
    """One value lies in two concatenations, and twice in one of them, beside an input."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(8, 8, 1), nn.Conv2d(24, 8, 3, padding=1)

    def forward(self, x):
        y = self.first(x)
        return torch.cat([self.last(torch.cat([y, x, y], 1)), y], 1)


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("make", [lambda: DenseBlock(6), Skip], ids=["dense", "skip"])
def test_steps_write_into_a_concatenation(make, is_dynamic, device):
    batches = [2, 1, 5] if is_dynamic else [2]
    inputs = [torch.randn(batch, 12, 10, 8).half() for batch in batches]
    dynamic = ({0: torch.export.Dim.DYNAMIC},) if is_dynamic else None
    kernels = check(ChannelsLast(make()), inputs, device, dynamic)
    assert copies_among(kernels) == []
    assert not any("select" in kernel for kernel in kernels)


@pytest.mark.parametrize("make", [lambda: DenseBlock(3), Skip], ids=["dense", "skip"])
def test_float32_with_a_concatenation(make, device):
    check(ChannelsLast(make()), [torch.randn(2, 12, 10, 8)], device)


def test_a_library_gets_dense_operands(device):
    class NarrowGroups(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.down = (nn.Conv2d(8, 8, 3, step, 1, groups=4) for step in (1, 2))
            self.up = nn.ConvTranspose2d(8, 8, 4, 2, 1, groups=4)

        def forward(self, x):
            skip = self.first(x)
            return torch.cat([self.up(self.down(skip)), skip], 1).relu()

    kernels = check(ChannelsLast(NarrowGroups()), [torch.randn(2, 12, 10, 8)], device)
    assert sum("cuDNN" in kernel for kernel in kernels) == 3


def test_a_value_has_only_one_place(device):
    kernels = check(ChannelsLast(Repeats()), [torch.randn(2, 5, 7, 8).half()], device)
    assert len(copies_among(kernels)) == 3


def test_a_check_of_one_operand_leaves_the_others_in_order(device):
    class Checked(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.third = (nn.Conv2d(8, 8, 1) for _ in range(3))
            self.register_buffer("table", torch.randn(8))

        def forward(self, x):
            y = self.first(x)
            found = self.table[(y.isnan().sum() + 2).view(1)]
            joined = torch.cat([y, self.third(self.second(x))], 1)
            self.table.clamp_(max=100)
            return joined + found

    check(ChannelsLast(Checked()), [torch.randn(2, 5, 7, 8).half()], device)
