"""Operators whose plain form would take far more time or memory than eager PyTorch's."""

import pytest
import torch
import torch.nn.functional as F
from torch import fft, nn
from torch.export import Dim

import envoi
from support.running import assert_matches, export, load
from support.table import INF, NAN, floats, integers


def run(function, device, *inputs, dynamic=None):
    """The results, and the kernels that gave them."""
    model = load(export(function, *inputs, dynamic=dynamic), device)
    return model(*inputs), model._core.describe_last_run()


def test_an_fft_of_dynamic_length_is_a_library_call(device):
    def transforms(x):
        spectrum = fft.rfft(x, norm="ortho")
        return [spectrum, fft.irfft(spectrum, x.shape[1], norm="ortho")]

    model = load(export(transforms, floats(3, 50), dynamic=({1: Dim.DYNAMIC},)), device)
    for length in (16000, 1009, 4):
        x = floats(3, length)
        assert_matches(model(x), transforms(x))
    kernels = model._core.describe_last_run()
    assert {"cpu": "pocketfft", "cuda": "cuFFT", "mlx": "fft("}[device] in kernels
    assert "matmul" not in kernels


@pytest.mark.parametrize("length", [64, 63, 1009])
def test_rows_of_an_fft_do_not_meet(device, length):
    def transforms(x, z):
        return [fft.rfft(x, norm="ortho"), fft.irfft(z, length, norm="ortho")]

    x, z = floats(6, length), floats(6, length // 2 + 1, dtype=torch.complex64)
    x[1, 5], x[2, 0], x[4], z[1, 5], z[2, 1], z[4] = 1e30, NAN, 0, 1e30, NAN, 0
    results, _ = run(transforms, device, x, z)
    for result, expected in zip(results, transforms(x, z), strict=True):
        assert_matches(result[[0, 3, 5]], expected[[0, 3, 5]])
        assert not result[4].any()


@pytest.mark.parametrize("width", [8, 7])
def test_a_spectrum_without_symmetry_has_the_inverse_of_its_symmetric_part(device, width):
    def inverses(z):
        return [fft.irfft2(z, (6, width)), fft.irfftn(z, (2, 3, 6, width)), z * 2]

    z = floats(2, 3, 6, width // 2 + 1, dtype=torch.complex64)
    assert_matches(run(inverses, device, z)[0], inverses(z))


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8], ids=str
)
@pytest.mark.parametrize("length", [50, 9001])
def test_top_k_takes_places_of_the_stable_order(device, dtype, length):
    x = integers(3, length, low=0, high=200).to(dtype)
    x[2] = torch.arange(length)
    if dtype.is_floating_point:
        x[0, ::7], x[1, 3], x[1, 5], x[1, 40:43] = NAN, INF, -0.0, NAN

    def places(x):
        tops = [x.topk(k, largest=largest).indices for k in (5, 40) for largest in (True, False)]
        return [*tops, x.kthvalue(length // 3, keepdim=True).indices, x.argsort(stable=True)]

    down, up = (x.argsort(descending=descending, stable=True) for descending in (True, False))
    expected = [down[:, :5], up[:, :5], down[:, :40], up[:, :40], up[:, length // 3 - 1, None], up]
    results, kernels = run(places, device, x)
    assert_matches(results, expected)
    assert device == "mlx" or kernels.count("top_k") >= 5


def exact_distances(x, y, order):
    return torch.cdist(x.double(), y.double(), order, "donot_use_mm_for_euclid_dist").float()


@pytest.mark.parametrize("order", [1, 2])
def test_distances_do_not_cancel(device, order):
    x, y = floats(2, 1, 37, 70) + 1000, floats(3, 45, 70) + 1000
    y[0, :37], x[1, 0, 3, 5], y[2, 7, 0] = x[0, 0], 1e15, NAN
    result, kernels = run(lambda x, y: torch.cdist(x, y, order), device, x, y)
    assert_matches(result, exact_distances(x, y, order))
    assert not result[0, 0].diagonal().any()
    assert device == "mlx" or "distance" in kernels


@pytest.mark.parametrize("device", ["mlx"])
@pytest.mark.parametrize("order", [2, INF])
def test_the_differences_of_all_pairs_are_never_held(device, order):
    x, y = floats(300, 128), floats(250, 128)
    result, kernels = run(lambda x, y: torch.cdist(x, y, order), device, x, y)
    assert_matches(result, exact_distances(x, y, order))
    assert not [line for line in kernels.splitlines() if "subtract" in line and "[300, " in line]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_loop_of_writes_moves_only_what_it_writes(device, axis):
    def fill(x):
        y = x.new_zeros(24, 24)
        rows = y if axis == 0 else y.T
        for i in range(1, 24):
            rows[i] = rows[i - 1] * 0.5 + x * i
        return y

    x = floats(24)
    result, kernels = run(fill, device, x)
    assert_matches(result, fill(x))
    whole = [line for line in kernels.splitlines() if "[24, 24]" in line or "[576]" in line]
    assert device == "mlx" or len(whole) <= 4


def test_a_write_leaves_an_earlier_value_that_is_still_needed(device):
    def fill(x, index):
        first = (x * 2).index_fill(0, index[:1], 1)
        second = first.index_fill(0, index[1:], 2)
        return [second.index_add(0, index, first[:2]), first.flip(0) + 1]

    inputs = floats(5, 3), torch.tensor([3, 0])
    assert_matches(run(fill, device, *inputs)[0], fill(*inputs))


@pytest.mark.parametrize(
    ("layer", "window", "stride", "options"),
    [
        (nn.ConvTranspose1d, 100, 40, {"padding": 7, "output_padding": 11}),
        (nn.ConvTranspose1d, 3, 50, {}),
        (nn.ConvTranspose1d, 9, 20, {"dilation": 6, "padding": 2, "groups": 2}),
        (nn.ConvTranspose1d, 7, 3, {"dilation": 2, "output_padding": 1}),
        (nn.ConvTranspose1d, 3, 2, {"dilation": 4}),
        (nn.ConvTranspose2d, (36, 5), (18, 2), {"padding": (9, 1), "groups": 4}),
    ],
)
def test_a_transposed_convolution_skips_the_zeros_between_inputs(
    device, layer, window, stride, options
):
    torch.manual_seed(0)
    module = layer(4, 8, window, stride, **options).requires_grad_(False)
    x = floats(2, 4, *[5] * len(module.stride))
    model = load(export(module, x, dynamic=({2: Dim.DYNAMIC},)), device)
    assert_matches(model(x[:, :, :3]), module(x[:, :, :3]))
    # It must reach only the outputs that one of its taps does.
    x[1, 0, 2] = NAN
    assert_matches(model(x), module(x))
    if device == "mlx":
        assert "input_dilations=[1" in model._core.describe_last_run()


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_an_antialiased_resize_reads_only_its_windows(device, mode):
    def resize(x):
        return F.interpolate(x, (7, 31), mode=mode, antialias=True)

    x = floats(1, 2, 40, 23)
    x[0, 0, 3, 4] = NAN
    assert_matches(run(resize, device, x)[0], resize(x))


def test_draws_with_replacement_follow_their_probabilities(device):
    weights = torch.tensor([[0, 1e30, 0, 3e30, 0], [1e-30, 0, 0, 0, 1e-30], [0, 0, 5, 0, 0]])
    model = load(export(lambda p: torch.multinomial(p, 20000, True), weights), device)
    shares = F.one_hot(model(weights), 5).float().mean(1)
    expected = weights / weights.sum(1, keepdim=True)
    # Five standard deviations.
    torch.testing.assert_close(shares, expected, rtol=0, atol=0.018)
    assert torch.equal(shares == 0, expected == 0)
    with pytest.raises(envoi.InputError, match="all 0"):
        model(weights * 0)
