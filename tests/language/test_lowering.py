"""torchao's weights stay quantized, and masks that follow from positions read part of a cache."""

import functools
import math
import re

import pytest
import torch
import torch.nn.functional as F

import envoi
from support.running import Pte, Stateful, assert_matches, export, load

ao = pytest.importorskip("torchao.quantization")


class Tied(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = torch.nn.Embedding(512, width)
        self.head = torch.nn.Linear(width, 512)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.embedding(tokens))


def intx(dtype, granularity, **options):
    return ao.IntxWeightOnlyConfig(dtype, granularity, **options)


ASYMMETRIC = {"mapping_type": ao.MappingType.ASYMMETRIC}
#: Each has a configuration, a width, a dtype and the most bits that a weight may take in the file.
QUANTIZED = {
    "int4": (intx(torch.int4, ao.PerGroup(32)), 256, torch.float32, 5),
    "int4_bfloat16": (intx(torch.int4, ao.PerGroup(32)), 256, torch.bfloat16, 4.5),
    "int4_asymmetric": (intx(torch.int4, ao.PerGroup(64), **ASYMMETRIC), 256, torch.float32, 4.7),
    "int3_odd_width": (intx(torch.int3, ao.PerAxis(0), **ASYMMETRIC), 255, torch.float32, 8.2),
    "int8_rows": (ao.Int8WeightOnlyConfig(), 256, torch.float32, 8.3),
    "int8_groups": (ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(16)), 256, torch.float32, 10),
    "int8_tensor": (ao.Int8WeightOnlyConfig(granularity=ao.PerTensor()), 256, torch.float32, 8.3),
}
TOKENS = torch.tensor([[3, 511, 0], [7, 7, 100]])


@functools.cache
def quantized(name):
    config, width, dtype, _ = QUANTIZED[name]
    torch.manual_seed(0)
    module = Tied(width).to(dtype)
    ao.quantize_(module, config, lambda layer, _: layer is not module)
    exported = torch.export.export(module, (TOKENS,))
    return exported, envoi.export(exported), module(TOKENS).detach()


def assert_close(actual, expected):
    tolerance = 1e-5 if expected.dtype == torch.float32 else 1e-2
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * expected.abs().max())


def bits_for_each_weight(name, size):
    return 8 * (size - 6000) / (512 * QUANTIZED[name][1])


@pytest.mark.parametrize("name", QUANTIZED)
def test_torchao_weights(name, device):
    _, program, expected = quantized(name)
    assert_close(load(program, device)(TOKENS), expected)
    assert "quantized_matmul" in str(program)
    assert not re.search(r"float\d+\[(512, 25[56]|25[56], 512)\]", str(program))
    assert bits_for_each_weight(name, len(program._core.to_bytes())) <= QUANTIZED[name][3]


@pytest.mark.executorch
@pytest.mark.parametrize("name", ["int4_asymmetric", "int8_rows"])
def test_torchao_weights_through_executorch(name):
    exported, _, expected = quantized(name)
    pte = Pte(exported)
    pte.assert_whole()
    assert_close(pte.load("cpu")(TOKENS)[0], expected)
    assert bits_for_each_weight(name, len(pte.buffer) - 2000) <= QUANTIZED[name][3]


def test_codes_that_are_not_weights(device):
    def dequantize(codes, scales, zeros):
        return ao.dequantize_affine(codes, (2, 1, 4), scales, zeros, torch.int8)

    codes, zeros = (torch.randint(-128, 128, s, dtype=torch.int8) for s in ((4, 3, 8), (2, 3, 2)))
    inputs = codes, torch.rand(2, 3, 2), zeros
    assert_matches(load(export(dequantize, *inputs), device)(*inputs), dequantize(*inputs))


def attention_with(mask):
    return lambda q, k, v, p: F.scaled_dot_product_attention(
        q, k, v, mask(torch.arange(6), p[:, None, :, None]), enable_gqa=True
    )


def causal_bias(keys, positions):
    return torch.where(keys <= positions, 0.0, -math.inf)


#: Each has the window that it gives, or None if it must stay a mask.
MASKS = {
    "causal": (lambda k, p: k <= p, 0),
    "strict": (lambda k, p: p > k, 0),
    "window": (lambda k, p: (k <= p) & (k > p - 3), 3),
    "distance": (lambda k, p: (p - k >= 0) & (p - k <= 1), 2),
    "shifted_window": (lambda k, p: (k + 2 <= p) & (k >= p - 4), 3),
    "bias": (causal_bias, 0),
    "finite_bias": (lambda k, p: torch.where(k <= p, 0.0, -3.0), None),
    "future": (lambda k, p: k >= p, None),
    "empty_window": (lambda k, p: (k <= p) & (k > p), None),
    "fixed_start": (lambda k, p: (k <= p) & (k > 1), None),
    "window_of_another_query": (lambda k, p: (k <= p) & (k > p.flip(2) - 3), None),
    "every_other_key": (lambda k, p: (k <= p) & (k % 2 == 0), None),
    "twice_the_key": (lambda k, p: k + k <= p, None),
    "for_each_head": (lambda k, p: k <= p + torch.arange(4)[:, None, None], None),
    "transposed": (lambda k, p: k[:, None] <= p.mT, None),
}


@functools.cache
def masked(name):
    torch.manual_seed(0)
    positions = torch.tensor([[0, 1, 2, 3, 4, 5], [5, -1, 2, 2, 6, 40]])
    inputs = torch.randn(2, 4, 6, 8), torch.randn(2, 2, 6, 8), torch.randn(2, 2, 6, 8), positions
    function = attention_with(MASKS[name][0])
    return envoi.export(export(function, *inputs)), inputs, function(*inputs)


@pytest.mark.parametrize("name", MASKS)
def test_masks(name, device):
    program, inputs, expected = masked(name)
    assert_matches(load(program, device)(*inputs), expected)
    found = re.search(r"cached_attention.*window\D+(\d+)", str(program))
    assert (found and int(found[1])) == MASKS[name][1]


def decoder():
    """Written as ExecuTorch's own Llama is, with rows of a stored triangle for a mask."""

    def step(self, x, positions):
        self.keys[:, :, positions] = x
        self.values.index_copy_(2, positions, x * 2)
        return F.scaled_dot_product_attention(x, self.keys, self.values, self.mask[positions])

    keys, values = torch.zeros(1, 2, 40, 8), torch.zeros(1, 2, 40, 8)
    return Stateful(step, keys=keys, values=values, mask=torch.ones(40, 40).tril().bool())


@pytest.mark.parametrize("route", ["export", pytest.param("pte", marks=pytest.mark.executorch)])
def test_a_cache_with_a_stored_mask(route):
    steps = [(torch.randn(1, 2, 2, 8), torch.tensor([at, at + 1])) for at in (0, 2, 4)]
    exported, module = torch.export.export(decoder(), steps[0]), decoder()
    if route == "pte":
        pte = Pte(exported)
        pte.assert_whole()
        run = pte.load("cpu")
        program = envoi._core.Program.from_bytes(pte.buffer[pte.buffer.index(b"ENVO") - 8 :])
    else:
        program = envoi.export(exported)
        run = load(program, "cpu")
    for step in steps:
        assert_matches(run(*step), module(*step))
    assert "cached_attention" in str(program)
    if route == "export":
        assert "640" not in run._core.describe_last_run()
        assert "[1, 2, 40, 8]" not in run._core.describe_last_run()


def rotated(x, first=4):
    return torch.cat([-x[..., first:], x[..., :first]], -1)


@pytest.mark.parametrize(
    ("rotate", "is_view"),
    [(rotated, True), (functools.partial(rotated, first=3), False)],
    ids=["halves", "unequal_parts"],
)
def test_rotary_embedding(rotate, is_view, device):
    def function(x, cos, sin):
        return x * cos + rotate(x) * sin

    inputs = torch.randn(2, 3, 5, 8), torch.randn(5, 8), torch.randn(5, 8)
    model = load(export(function, *inputs), device)
    assert_matches(model(*inputs), function(*inputs))
    # Only this device names each view.
    if device == "mlx":
        assert ("concat" not in model._core.describe_last_run()) == is_view
