"""How the mlx device decodes. Some of its kernels are only for a GPU."""

import mlx.core as mx
import numpy as np
import pytest
import torch

from envoi import language
from envoi.language._converting import converted
from support.language import language_model
from support.running import assert_matches, export, load

pytestmark = pytest.mark.parametrize("device", ["mlx"])

ON_GPU = mx.default_device() == mx.gpu
#: MLX has fused attention for this size of head.
HEADS = {"head_dim": 64}


def assert_follows(model, reference, lengths, tolerance, count=3):
    """The likeliest tokens' log-probabilities, within so many standard deviations of the logits."""
    random = np.random.default_rng(lengths)
    prompts = [random.integers(256, size=length).tolist() for length in lengths]
    replies = model.generate_batch(prompts, count, logprobs=5)
    for prompt, reply in zip(prompts, replies, strict=True):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + reply[:-1]])).logits[0, -count:]
        for row, entry in zip(logits, reply.logprobs, strict=True):
            wanted = row.log_softmax(0)[[*entry.top]]
            np.testing.assert_allclose([*entry.top.values()], wanted, atol=tolerance * row.std())


@pytest.mark.parametrize(
    ("family", "changes", "ropes"),
    [
        ("llama", {}, 4),
        ("qwen2", {}, 4),
        ("gemma2", {}, 4),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}, 0),
    ],
    ids=["llama", "window", "soft_cap", "scaled_rotation"],
)
def test_float16_takes_the_rope_of_mlx_and_writes_in_place(family, changes, ropes, device):
    source = language_model(family, **HEADS, **changes)
    model = language.load(language.export(source, dtype="float16", cache_length=320), device)
    for lengths in ([1], [300], [40, 33, 2, 3, 70]):
        assert_follows(model, source, lengths, 0.02)
        kernels = model._generator.describe_last_run()
        assert kernels.count("rope + ") == ropes
        assert kernels.count("in place: scatter") == 4
        assert kernels.count("paged_attention") == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_weights_of_16_bits_give_the_accuracy_of_float32(dtype, device):
    source = language_model("llama", vocab_size=301, **HEADS).to(dtype)
    model = language.load(language.export(source, dtype="float32", cache_length=64), device)
    reference = converted(source, torch.float32, None)
    for sequences in (1, 3, 19, 33):
        assert_follows(model, reference, [2] * sequences, 1e-4)
        products = model._generator.describe_last_run().count("gemv")
        assert products == (9 if ON_GPU and sequences <= 32 else 0)


def test_the_cache_grows_while_a_step_is_queued(device):
    source = language_model("llama", head_dim=1024, num_hidden_layers=1)
    model = language.load(language.export(source), device)
    assert_follows(model, source, [1], 1e-3)
    before = model.stats.allocated_bytes
    assert_follows(model, source, [318, 319, 350], 1e-3, count=6)
    assert model.stats.allocated_bytes > before


def test_a_kernel_of_too_many_arrays_is_split(device):
    def function(z, w):
        total = z.real
        return z.log2() + w.log2(), *[total := total * (0.5 + step) - step for step in range(30)]

    torch.manual_seed(0)
    inputs = torch.randn(2, 5, dtype=torch.complex64)
    assert_matches(load(export(function, *inputs), device)(*inputs), function(*inputs))


def test_freed_memory_is_bounded(device):
    def function(x):
        return x.cumsum(0).sum()

    lengths = torch.export.Dim("length", min=2, max=2**24)
    model = load(export(function, torch.ones(4), dynamic=({0: lengths},)), device)
    limit = mx.get_active_memory() + 2**27
    earlier = mx.set_memory_limit(limit)
    try:
        for length in range(2**18, 2**20, 2**14):
            assert model(torch.zeros(length)) == 0
            assert mx.get_cache_memory() < limit / 8 + 2**25
    finally:
        mx.set_memory_limit(earlier)


@pytest.mark.parametrize("first", [1, 2])
def test_the_cache_is_written_in_place_whatever_memory_mlx_has_kept(first, device):
    """MLX would hand out a freed buffer that is a page too large, and then not donate it."""
    source = language_model("llama")
    model = language.load(language.export(source, cache_length=96), device, cache_bytes=180_000)
    mx.clear_cache()
    mx.eval([mx.zeros(pages * 16384, mx.uint8) + 1 for pages in [*range(first, 7, 2)] * 8])
    mx.synchronize()
    assert_follows(model, source, [70], 1e-3)
