"""Group and instance norms in the cuda device's kernel for them."""

import pytest
import torch
import torch.nn.functional as F

from support.products import assert_near
from support.running import assert_matches, export, load

pytestmark = pytest.mark.parametrize("device", ["cuda"])


class ChannelsLast(torch.nn.Module):
    def __init__(self, norm, after=F.silu):
        super().__init__()
        self.norm, self.after = norm, after
        for parameter in norm.parameters():
            torch.nn.init.normal_(parameter)

    def forward(self, x):
        return self.after(self.norm(x.movedim(-1, 1))).movedim(1, -1)


def load_norm(module, x, device, dynamic=None):
    module.to(x.dtype).requires_grad_(False)
    return load(export(module, x, dynamic=dynamic), device)


def kernels_of(model):
    return model._core.describe_last_run().splitlines()


def assert_only_norms(model):
    kernels = kernels_of(model)
    assert 1 <= len(kernels) <= 2
    assert all("by groups" in kernel for kernel in kernels), kernels


def pictures(*shape):
    """Each channel has a mean and a spread of its own."""
    torch.manual_seed(0)
    return torch.randn(shape) * torch.rand(shape[-1]).add(0.5) + torch.randn(shape[-1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((2, 8, 8, 320), 32),
        ((2, 33, 31, 320), 32),
        ((1, 64, 64, 960), 32),
        ((1, 300, 301, 64), 16),
        ((3, 17, 21), 7),
        ((2, 3, 5, 7, 48), 1),
        ((70, 9, 9, 96), 96),
        ((5, 1, 2, 64), 4),
    ],
    ids=str,
)
def test_a_group_norm(shape, groups, dtype, device):
    x = pictures(*shape).to(dtype)
    module = ChannelsLast(torch.nn.GroupNorm(groups, shape[-1]))
    model = load_norm(module, x, device)
    assert_near(model(x), module.double()(x.double()), dtype)
    assert_only_norms(model)


@pytest.mark.parametrize("affine", [False, True])
def test_an_instance_norm(affine, device):
    x = pictures(2, 40, 50, 24).half()
    module = ChannelsLast(torch.nn.InstanceNorm2d(24, affine=affine), after=torch.relu)
    model = load_norm(module, x, device)
    assert_near(model(x), module.double()(x.double()), torch.float16)
    assert_only_norms(model)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("groups", [3, 12, None], ids=["groups", "channels", "instance"])
def test_a_norm_with_the_channels_first(groups, layout, device):
    x = pictures(2, 72, 100, 12).movedim(-1, 1).contiguous(memory_format=layout)
    norm = torch.nn.GroupNorm(groups, 12) if groups else torch.nn.InstanceNorm2d(12, affine=True)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    model = load_norm(norm, x, device)
    assert_near(model(x), norm.double()(x.double()), torch.float32)
    assert_only_norms(model)


def test_a_batch_norm_by_its_own_statistics(device):
    x = pictures(5, 9, 7, 24)
    module = ChannelsLast(torch.nn.BatchNorm2d(24, track_running_stats=False))
    model = load_norm(module, x, device)
    assert_matches(model(x), module(x))
    assert_only_norms(model)


@pytest.mark.parametrize("side", [12, 60, 400])
def test_values_that_a_sum_of_squares_would_lose(side, device):
    x = pictures(2, side, side, 40)
    x[0, ..., :4] += 3000
    x[0, ..., 4:8] = 1234.567
    x[0, ..., 8:12] = 0
    x[0, 0, 0, 12] = x[0, -1, -1, 16] = 1e6
    x[1, 3, 5, 1], x[1, -1, -1, 22] = torch.nan, torch.inf
    module = ChannelsLast(torch.nn.GroupNorm(10, 40, affine=False), after=torch.positive)
    model = load_norm(module, x, device)
    # 3000 has a last place of 2e-4.
    torch.testing.assert_close(
        model(x).double(), module(x.double()), rtol=1e-5, atol=5e-4, equal_nan=True
    )
    assert_only_norms(model)


@pytest.mark.parametrize("axes", [[0], [0, 1, 2]], ids=str)
def test_sizes_that_change(axes, device):
    module = ChannelsLast(torch.nn.GroupNorm(8, 80))
    dynamic = (dict.fromkeys(axes, torch.export.Dim.DYNAMIC),)
    model = load_norm(module, pictures(2, 9, 11, 80), device, dynamic)
    for sizes in [(0, 9, 11), (2, 9, 11), (1, 2, 2), (3, 90, 70), (150, 3, 4)]:
        x = pictures(*sizes[: len(axes)], *(2, 9, 11, 80)[len(axes) :])
        assert_matches(model(x), module(x))
    assert_only_norms(model)


def test_what_follows_a_norm_takes_it_unrounded_and_channels_last(device):
    x = pictures(2, 6, 6, 32).bfloat16()
    module = ChannelsLast(torch.nn.GroupNorm(4, 32), after=lambda y: y.amax(1, keepdim=True))
    model = load_norm(module, x, device)
    assert_near(model(x), module.double()(x.double()), torch.bfloat16)
    norm, _ = kernels_of(model)
    assert "by groups" in norm
    assert "multiply add" in norm
