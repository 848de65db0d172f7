"""A convolution's result depends only on what it reads, whatever fast method a device has for it.

Errors are measured against the size of each result's own terms, so a result whose terms are all
zero must be exactly zero.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support.running import Stateful, export, load

#: Sizes at which cpu takes Winograd's method, with tiles that hang over both edges.
CHANNELS, HEIGHT, WIDTH = 32, 22, 19
TOLERANCE = 1e-5


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def convolution(weight, example, device, padding=1):
    module = Stateful(lambda self, x: F.conv2d(x, self.weight, padding=padding), weight=weight)
    return load(export(module, example), device)


def assert_method(model, method):
    """Only cpu has a choice."""
    if model.device == "cpu":
        assert f"({method}," in model._core.describe_last_run()


def assert_local(model, weight, x, name, padding=1):
    actual = model(x).double()
    expected = F.conv2d(x.double(), weight.double(), padding=padding)
    terms = F.conv2d(x.double().abs(), weight.double().abs(), padding=padding)
    finite = expected.isfinite()
    torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True, msg=name)
    tolerance = max(TOLERANCE, torch.finfo(x.dtype).eps)
    wrong = ~((actual - expected).abs() <= tolerance * terms) & finite
    assert not wrong.any(), f"{name}: {wrong.sum()} results are wrong"


def picture():
    return torch.rand(2, CHANNELS, HEIGHT, WIDTH)


def changed(x, where, value):
    x[where] = value
    return x


def awkward_pictures():
    pixel, element = (..., 5, 6), (1, 3, HEIGHT - 1, WIDTH - 1)
    patch, half = (..., slice(3, 9), slice(7, 13)), (slice(None), slice(CHANNELS // 2))
    yield "ordinary", picture() - 0.5
    yield "after a ReLU", (picture() - 0.8).relu()
    yield "zeros", picture() * 0
    yield "a mask", changed(picture() * 0, patch, 1)
    yield "an impulse", changed(picture() * 0, element, 1)
    yield "a hole", changed(picture(), patch, 0)
    yield "a hole in half of the channels", changed(picture(), half + patch[1:], 0)
    yield "scattered points", picture() * (torch.rand(HEIGHT, WIDTH) < 0.05)
    yield "a ramp of magnitudes", picture() * torch.logspace(-15, 15, WIDTH)
    for tiny in (1e-6, 1e-30):
        yield f"a patch of {tiny}", changed(picture(), patch, tiny)
        yield f"a hole in {tiny}", changed(picture() * tiny, patch, 0)
    for large in (30, 300, 1e3, 1e5, -1e9, 1e19, 1e36, torch.inf, torch.nan):
        yield f"a pixel of {large}", changed(picture(), pixel, large)
        yield f"an element of {large}", changed(picture(), element, large)
        yield f"half a pixel of {large}", changed(picture(), half + pixel[1:], large)


def filters():
    return torch.randn(48, CHANNELS, 3, 3) / 20


def block_diagonal(off_diagonal):
    weight = filters()
    weight[:24, : CHANNELS // 2] *= off_diagonal
    weight[24:, CHANNELS // 2 :] *= off_diagonal
    return weight


def with_odd_filters():
    weight = filters()
    weight[1] = 0
    weight[2] = 1
    weight[3, :, 0] = 0
    weight[4, :, 1:] *= 1e-8
    weight[5, 1:] = 0
    weight[6] *= 1e-5
    weight[40, 7, 1, 1] = 50
    return weight


CROSS = torch.tensor([[0, 1, 0], [1, 1, 1], [0, 1, 0]])
CORNER = torch.tensor([[1, 0, 0], [0, 0, 0], [0, 0, 0]])
WEIGHTS = {
    "dense": (filters, "winograd"),
    "positive": (lambda: filters().abs(), "winograd"),
    "mean": (lambda: torch.full_like(filters(), 1 / (9 * CHANNELS)), "winograd"),
    "block diagonal": (lambda: block_diagonal(0), "winograd"),
    "nearly block diagonal": (lambda: block_diagonal(1e-7), "winograd"),
    "some odd filters": (with_odd_filters, "winograd"),
    "cross": (lambda: filters() * CROSS, "indirect"),
    "shift": (lambda: filters() * CORNER, "indirect"),
}


@pytest.mark.parametrize("kind", WEIGHTS)
def test_zeros_and_outliers_stay_in_their_windows(device, kind):
    make_weight, method = WEIGHTS[kind]
    weight = make_weight()
    model = convolution(weight, picture(), device)
    for name, x in awkward_pictures():
        assert_local(model, weight, x, name)
    assert_method(model, method)


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("isa", ["baseline", "avx2"])
@pytest.mark.parametrize("padding", [0, 4])
def test_other_paddings_and_instruction_sets(device, isa, padding, monkeypatch):
    if isa == "avx2" and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("the processor lacks AVX2")
    monkeypatch.setenv("ENVOI_CPU_ISA", isa)
    weight = with_odd_filters()
    model = convolution(weight, picture(), device, padding)
    for name, x in awkward_pictures():
        assert_local(model, weight, x, name, padding)
    assert_method(model, "winograd")


def test_bfloat16_keeps_its_zeros(device):
    weight = torch.randn(16, 256, 3, 3).bfloat16()
    x = changed(torch.rand(1, 256, 12, 12), (..., slice(2, 7), slice(3, 9)), 0).bfloat16()
    x[..., 9, 9] = 1e9
    model = convolution(weight, x, device)
    assert_local(model, weight, x, "a hole and a large pixel")
    has_pairs = "avx512_bf16" in model._core.describe_last_run()
    assert_method(model, "indirect" if has_pairs else "winograd")


@pytest.mark.parametrize(("counting", "method"), [(48, "indirect"), (3, "winograd")])
def test_a_mask_is_counted_exactly(device, counting, method):
    weight = filters()
    weight[:counting] = torch.randint(1, 1000, weight[:counting].shape) / 8
    weight[0] = 1
    hole = changed(torch.ones_like(picture()), (..., slice(5, 11), slice(7, 13)), 0)
    model = convolution(weight, hole, device)
    for mask in (hole, 1 - hole, picture().round()):
        expected = F.conv2d(mask.double(), weight.double(), padding=1).float()
        assert torch.equal(model(mask)[:, :counting], expected[:, :counting])
    assert_method(model, method)


def test_a_state_that_is_updated_in_place_is_added_once(device):
    def accumulate(self, x):
        self.total.add_(F.conv2d(x, self.weight, self.bias, padding=1).permute(0, 2, 3, 1))
        return self.total.relu()

    x = changed(picture(), (..., 5, 6), torch.nan)
    total = torch.zeros(2, HEIGHT, WIDTH, 48)
    module = Stateful(accumulate, weight=filters(), bias=torch.randn(48), total=total)
    model = load(export(module, x), device)
    for _ in range(2):
        torch.testing.assert_close(model(x), module(x), equal_nan=True, rtol=1e-4, atol=1e-4)
    assert_method(model, "winograd")


LAYERS = {
    "odd channels": lambda: nn.Conv2d(12, 5, 3, padding=1),
    "groups": lambda: nn.Conv2d(12, 8, 3, padding=1, groups=4),
    "depthwise": lambda: nn.Conv2d(12, 12, 5, stride=2, padding=2, groups=12),
    "gaps between windows": lambda: nn.Conv2d(12, 8, 2, stride=3, dilation=3),
    "transposed": lambda: nn.ConvTranspose2d(12, 8, 5, stride=3),
    "mean": lambda: nn.AvgPool2d(3, 2, 1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_nan_reaches_only_the_results_that_read_it(device, kind, dtype):
    """Padding a filter or a group with zeros would let it through, since 0 * NaN is NaN."""
    layer = LAYERS[kind]().to(dtype).requires_grad_(False)
    x = torch.rand(2, 12, 13, 14, dtype=dtype)
    model = load(export(layer, x), device)
    clean = model(x)
    x[1, 3, 6, 6] = x[1, 0, 0, 0] = torch.nan
    reads_it = layer.double()(x.double()).isnan()
    assert torch.equal(model(x).isnan(), reads_it)
    assert torch.equal(model(x)[~reads_it], clean[~reads_it])
