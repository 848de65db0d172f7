"""The integer kernels, in each instruction set, beside PyTorch's reference operators."""

import random

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F

import envoi
from support import running
from support.int8 import int8_steps

ops = torch.ops.quantized_decomposed
SETS = ("baseline", "avx2", "avx_vnni", "avx512_vnni", "amx_int8_stand_in", "amx_int8")
each_device = pytest.mark.parametrize("device", ["cpu", "cuda"])


def run_on_tensor_cores(program, inputs, monkeypatch):
    """With wgmma where the GPU has it, and then with mma.sync."""
    for portable in "01":
        monkeypatch.setenv("ENVOI_CUDA_PORTABLE", portable)
        model = running.load(program, "cuda")
        result = model(*inputs)
        assert int8_steps(model)
        yield model, result


def run_in_each_set(exported, inputs, monkeypatch, device="cpu", **options):
    """Gives each model with its result, for the sets that this processor runs."""
    program = envoi.export(exported)
    if device == "cuda":
        yield from run_on_tensor_cores(program, inputs, monkeypatch)
        return
    for name in SETS:
        monkeypatch.setenv("ENVOI_CPU_INT8", name)
        model = envoi.load(program, device="cpu", **options)
        try:
            result = model(*inputs)
        except envoi.DeviceError as error:
            if name == "baseline" or "this processor runs" not in str(error):
                raise
            continue
        assert int8_steps(model)
        assert all(f"int8 with {name}" in step for step in int8_steps(model))
        yield model, result


def codes(*shape, dtype=torch.int8):
    """A third of them are at the ends of the range, where 16-bit sums would saturate."""
    info = torch.iinfo(dtype)
    values = torch.randint(info.min, info.max + 1, shape)
    ends = torch.where(torch.rand(shape) < 0.5, info.min, info.max)
    return torch.where(torch.rand(shape) < 0.33, ends, values).to(dtype)


def dequantized(x, scale, zero):
    info = torch.iinfo(x.dtype)
    return ops.dequantize_per_tensor(x, scale, zero, info.min, info.max, x.dtype)


def quantized(x, scale, zero, dtype=torch.uint8):
    info = torch.iinfo(dtype)
    return ops.quantize_per_tensor(x, scale, zero, info.min, info.max, dtype)


def per_channel(weight, scales):
    return ops.dequantize_per_channel(weight, scales, None, 0, -128, 127, torch.int8)


def assert_within_one_step(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    differences = (actual.int() - expected.int()).abs()
    assert differences.max() <= 1
    assert differences.sum() <= 1 + differences.numel() // 200
    assert expected.unique().numel() > min(expected.numel() // 8, 20)


@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(1, 4, 2), (7, 3, 17), (49, 70, 130), (530, 1024, 64)]
)
@pytest.mark.parametrize("is_stored", [False, True])
@each_device
def test_int_mm_is_exact(rows, depth, columns, is_stored, monkeypatch, device):
    torch.manual_seed(0)
    x, weight = codes(rows, depth), codes(columns, depth)
    x[0], weight[0], weight[-1] = 127, -128, 127
    if is_stored:
        inputs, function = (x,), lambda x: torch._int_mm(x, weight.T)
    else:
        inputs, function = (x, weight.T.contiguous()), torch._int_mm
    for _, result in run_in_each_set(
        running.export(function, *inputs), inputs, monkeypatch, device
    ):
        running.assert_matches(result, x.int() @ weight.int().T, exact=True)


@pytest.mark.parametrize("zero", [0, 64, 128, 200, 255])
@each_device
def test_every_pair_of_codes_is_exact_beside_the_largest_weights(zero, monkeypatch, device):
    """AVX2 adds two products in 16 bits, and must find each pair that would saturate."""
    x = torch.cartesian_prod(torch.arange(256), torch.arange(256)).to(torch.uint8)
    x = F.pad(x, (0, 2), value=zero)
    weight = torch.cartesian_prod(*[torch.tensor([-128, 127], dtype=torch.int8)] * 4)

    def function(x):
        return F.linear(dequantized(x, 1.0, zero), dequantized(weight, 1.0, 0))

    for _, result in run_in_each_set(running.export(function, x), (x,), monkeypatch, device):
        running.assert_matches(result, function(x), exact=True)


@pytest.mark.parametrize(("heads", "length", "width"), [(1, 2, 3), (3, 37, 16), (9, 70, 22)])
def test_attention_multiplies_integers(heads, length, width, monkeypatch):
    """Each operand has a zero point of its own, and lies with its heads inside its tokens."""
    torch.manual_seed(0)
    inputs = [codes(2, length, heads, width, dtype=torch.uint8) for _ in range(3)]
    inputs.append(codes(2, heads, length, length, dtype=torch.uint8))
    inputs[2][..., 0] = 7

    def function(queries, keys, values, weights):
        queries, keys, values = (
            dequantized(x, 0.5, zero).transpose(1, 2)
            for x, zero in [(queries, 120), (keys, 141), (values, 7)]
        )
        mixed = (dequantized(weights, 2.0**-8, 0) @ values).transpose(1, 2)
        return queries @ keys.mT, mixed.contiguous(), quantized(mixed, 256.0, 9)

    exported = running.export(function, *inputs)
    for model, results in run_in_each_set(exported, inputs, monkeypatch, threads=3):
        running.assert_matches(results, function(*inputs), exact=True)
        assert len(int8_steps(model)) == 2


def test_a_dynamic_depth_stays_in_floats_since_its_sums_could_overflow():
    def function(queries, keys):
        queries, keys = dequantized(queries, 1.0, -128), dequantized(keys, 1.0, 5)
        return queries @ keys.mT, queries.mT @ keys

    length = {1: torch.export.Dim("length", min=1)}
    exported = running.export(function, codes(2, 6, 8), codes(2, 6, 8), dynamic=(length, length))
    model = running.load(exported, "cpu")
    for size in (1, 9, 200):
        inputs = codes(2, size, 8), codes(2, size, 8)
        running.assert_matches(model(*inputs), function(*inputs), exact=True)
        assert len(int8_steps(model)) == 1


@pytest.mark.parametrize("by_token", [False, True])
@each_device
def test_parameters_that_each_call_chooses_are_applied_in_registers(by_token, monkeypatch, device):
    torch.manual_seed(0)
    x, weight, scales, bias = torch.randn(70, 600), codes(45, 600), torch.rand(45), torch.randn(45)
    x[3], x[5, 2], bias[7] = 0, 30, 0
    limits = -128, 127, torch.int8

    def function(x):
        if by_token:
            chosen = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
            x = ops.quantize_per_token(x, *chosen, *limits)
            x = ops.dequantize_per_token(x, *chosen, *limits, torch.float32)
        else:
            chosen = ops.choose_qparams.tensor(x, -128, 127, 1e-5, torch.int8)
            x = ops.quantize_per_tensor.tensor(x, *chosen, *limits)
            x = ops.dequantize_per_tensor.tensor(x, *chosen, *limits)
        return F.linear(x, per_channel(weight, scales), bias)

    for model, result in run_in_each_set(running.export(function, x), (x,), monkeypatch, device):
        torch.testing.assert_close(result, function(x), rtol=1e-5, atol=5e-3)
        assert result[3, 7] == 0
        assert device == "cuda" or "in registers" in int8_steps(model)[0]


def random_convolution(seed):
    choose = random.Random(seed).choice
    rank = choose([1, 2, 2, 2, 3])
    channels = choose([1, 3, 8, 20, 72])
    groups, outputs = choose([(1, 5), (1, 80), (channels, channels), (channels, 2 * channels)])
    if channels % 4 == 0 and seed % 5 == 0:
        groups, outputs = 2, 36
    window = [choose([1, 2, 3, 3, 5] if rank < 3 else [1, 3]) for _ in range(rank)]
    options = {
        "stride": [choose([1, 1, 2, 3]) for _ in window],
        "padding": [choose([0, size // 2, size]) for size in window],
        "dilation": [choose([1, 1, 2]) for _ in window],
        "groups": groups,
    }
    sizes = [2 * size - 1 + choose([0, 4, 30 // rank]) for size in window]
    return (choose([1, 3]), channels, *sizes), (outputs, channels // groups, *window), options


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 200))]
)
@each_device
def test_convolutions_sum_exactly(seed, monkeypatch, device):
    """With scales of 1, float32 holds every sum."""
    torch.manual_seed(seed)
    shape, weight_shape, options = random_convolution(seed)
    if device == "cuda":
        # Grouped ones stay in floats there.
        weight_shape, options["groups"] = (weight_shape[0], shape[1], *weight_shape[2:]), 1
    dtype, zero = [(torch.uint8, 0), (torch.uint8, 201), (torch.int8, -7)][seed % 3]
    x, weight = codes(*shape, dtype=dtype), codes(*weight_shape)
    if seed % 2:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    convolve = getattr(F, f"conv{len(shape) - 2}d")

    def function(x):
        return convolve(dequantized(x, 1.0, zero), dequantized(weight, 1.0, 0), **options)

    expected = convolve(x.double() - zero, weight.double(), **options).float()
    exported = running.export(function, x)
    for _, result in run_in_each_set(exported, (x,), monkeypatch, device, threads=1 + seed % 3):
        running.assert_matches(result, expected, exact=True)


def rounded(x):
    return dequantized(quantized(x, 0.04, -9, torch.int8), 0.04, -9)


#: What follows the product, and whether all of it stays in registers.
EPILOGUES = {
    "plain": (lambda y, other: y, True),
    "relu": (lambda y, other: y.relu(), True),
    "narrow clamp": (lambda y, other: y.clamp(-0.5, 1.25), True),
    "residual codes": (lambda y, other: (y + dequantized(other, 0.02, 90)).relu(), True),
    "rounded first": (lambda y, other: dequantized(other, 0.02, 90) + rounded(y), True),
    "clamped first": (lambda y, other: y.relu() + dequantized(other, 0.02, 90), False),
    "gelu": (lambda y, other: F.gelu(y), True),
    "used twice": (lambda y, other: y * y.sigmoid(), False),
    "rolled": (lambda y, other: y.roll(3, 0), False),
}


@pytest.mark.parametrize("name", EPILOGUES)
@each_device
def test_requantizing_is_within_one_step(name, monkeypatch, device):
    torch.manual_seed(0)
    epilogue, is_in_registers = EPILOGUES[name]
    inputs = codes(59, 40, dtype=torch.uint8), codes(59, 85, dtype=torch.uint8)
    weight, scales, bias = codes(85, 40), torch.rand(85) * 4e-3, torch.randn(85)

    def function(x, other):
        y = F.linear(dequantized(x, 0.01, 131), per_channel(weight, scales), bias)
        return quantized(epilogue(y, other), 0.03, 101)

    for model, result in run_in_each_set(
        running.export(function, *inputs), inputs, monkeypatch, device
    ):
        assert_within_one_step(result, function(*inputs))
        (step,) = model._core.describe_last_run().splitlines()
        assert device == "cuda" or is_in_registers == ("in registers" in step)


@each_device
def test_ties_round_to_even_before_the_zero_point_is_added(monkeypatch, device):
    x, weight = codes(40, 8), torch.randint(-1, 2, (20, 8), dtype=torch.int8)

    def function(x):
        return quantized(F.linear(dequantized(x, 0.5, 0), dequantized(weight, 1.0, 0)), 1.0, 77)

    for _, result in run_in_each_set(running.export(function, x), (x,), monkeypatch, device):
        running.assert_matches(result, function(x), exact=True)


@each_device
def test_a_float_residual_keeps_nan_and_infinities(monkeypatch, device):
    inputs = codes(9, 12), torch.randn(9, 33)
    inputs[1][2, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    weight = codes(33, 12)

    def function(x, residual):
        return (F.linear(dequantized(x, 0.25, 3), dequantized(weight, 0.5, 0)) + residual).relu()

    for _, result in run_in_each_set(
        running.export(function, *inputs), inputs, monkeypatch, device
    ):
        running.assert_matches(result, function(*inputs), exact=True)


@each_device
def test_any_size_runs_in_int8(device):
    weight = codes(8, 4, 3, 3)

    def function(x):
        return F.conv2d(dequantized(x, 1.0, 5), dequantized(weight, 1.0, 0), padding=1)

    dynamic = {
        axis: torch.export.Dim(f"size{axis}", min=0 if axis == 0 else 1) for axis in (0, 2, 3)
    }
    model = running.load(running.export(function, codes(2, 4, 5, 6), dynamic=(dynamic,)), device)
    for batch, height, width in [(3, 7, 2), (1, 1, 1), (0, 4, 4), (2, 40, 300), (70, 2, 2)]:
        x = codes(batch, 4, height, width)
        running.assert_matches(model(x), function(x), exact=True)
        assert len(int8_steps(model)) == (batch > 0)


@each_device
def test_views_of_operands_keep_their_scales(device):
    """A scale and a zero point for each token, and a slice that is moved before the product."""
    inputs = codes(2, 6, 16), torch.rand(2, 6, 1), torch.randint(-99, 99, (2, 6, 1))
    weight, scales = codes(9, 16), torch.rand(9)

    def function(x, token_scales, zeros):
        tokens = ops.dequantize_per_token(x, token_scales, zeros, -128, 127, x.dtype, torch.float32)
        matrix = per_channel(weight, scales)
        return [
            F.linear(tokens.transpose(0, 1).reshape(12, 16), matrix[2:7]),
            F.linear(tokens[:, 1::2], matrix),
            F.linear(dequantized(x, 0.1, 4), matrix)[:, -1],
        ]

    model = running.load(running.export(function, *inputs), device)
    torch.testing.assert_close(model(*inputs), function(*inputs), rtol=1e-5, atol=1e-2)
    assert len(int8_steps(model)) == 3


@each_device
def test_what_no_integer_sum_can_give_stays_in_floats(device):
    x, weight = codes(6, 16), codes(5, 16)
    scales, zeros = torch.rand(16), torch.arange(16) - 8

    def function(x):
        by_input = ops.dequantize_per_channel(x, scales, zeros, 1, -128, 127, torch.int8)
        return [
            F.linear(by_input, dequantized(weight, 0.01, 0)),
            F.conv1d(dequantized(x, 0.01, 0)[:2], dequantized(weight, 0.01, 3).reshape(5, 2, 8)),
            F.linear(dequantized(x, 0.01, 0), per_channel(weight.T, scales).T),
        ]

    model = running.load(running.export(function, x), device)
    torch.testing.assert_close(model(x), function(x), rtol=1e-5, atol=1e-4)
    assert int8_steps(model) == []


def test_a_set_that_the_processor_lacks_is_an_error(monkeypatch):
    monkeypatch.setenv("ENVOI_CPU_INT8", "amx")
    inputs = codes(3, 8), codes(8, 8)
    with pytest.raises(envoi.DeviceError, match=r"ENVOI_CPU_INT8 is 'amx'.*baseline"):
        running.load(running.export(torch._int_mm, *inputs), "cpu")(*inputs)
