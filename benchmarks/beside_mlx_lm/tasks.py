"""What the benchmark's worker processes do."""

import functools
import time
from pathlib import Path
from typing import TYPE_CHECKING

import mlx.core as mx

from benchmarks.beside_mlx_lm import runners
from benchmarks.language.files import SHAPES

if TYPE_CHECKING:
    import torch

DECODED = 128
CHECKED = 64
CACHE_LENGTH = 16384

_load = functools.cache(lambda name, *model: runners.LOADERS[name](*model))


def _fitting_four_bits(like: "torch.Tensor") -> "torch.Tensor":
    """Random weights that both quantizers keep as they are, so that one oracle serves all formats.

    Each group has both ends of the codes' range, and a sign of its own.
    """
    import torch

    codes = torch.randint_like(like, -7, 8).view(-1, 2, 32)
    codes[..., 0], codes[..., 1] = -8, 7
    signs = torch.randint_like(codes[:, :1, :1], 2) * 2 - 1
    return (codes * signs / 256).view_as(like)


def write_checkpoint(folder: Path, shape: str) -> None:
    import torch
    import transformers

    sizes = {**SHAPES[shape], "max_position_embeddings": CACHE_LENGTH}
    config = transformers.LlamaConfig(tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data = _fitting_four_bits(weight)
    model.save_pretrained(folder / runners.CHECKPOINT)


def export(folder: Path, weights: str) -> None:
    import transformers

    import envoi.language

    source = transformers.AutoModelForCausalLM.from_pretrained(folder / runners.CHECKPOINT)
    is_quantized = weights.startswith("int")
    program = envoi.language.export(
        source,
        dtype="bfloat16" if is_quantized else weights,
        quantize=weights if is_quantized else None,
        cache_length=CACHE_LENGTH,
    )
    program.save(runners.program_file(folder, weights))


def shortfalls(folder: Path, texts: list[list[int]]) -> list[float]:
    """Of the last CHECKED tokens of each text."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder / runners.CHECKPOINT)
    tokens = torch.tensor(texts)
    with torch.no_grad():
        logits = model.float()(tokens[:, :-1], logits_to_keep=CHECKED).logits
    chosen = logits.gather(2, tokens[:, -CHECKED:, None])[..., 0]
    return list(((logits.amax(2) - chosen) / logits.std()).mean(1).tolist())


def generate(
    subject: tuple[str, Path, str], prompts: list[list[int]], count: int
) -> tuple[float, list[list[int]]]:
    run = _load(*subject)
    start = time.perf_counter()
    replies = run(prompts, count)
    return time.perf_counter() - start, replies


def peak_bytes(subject: tuple[str, Path, str], prompt: list[int]) -> int:
    """Of MLX's allocator, in the first request after loading."""
    _load(*subject)
    mx.reset_peak_memory()
    generate(subject, [prompt], DECODED)
    return int(mx.get_peak_memory())
