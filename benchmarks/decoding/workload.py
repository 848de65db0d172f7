"""What both runtimes decode."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import envoi.language
from benchmarks.language.files import CACHE_LENGTH, SHAPES, envoi_file
from benchmarks.models import relative_error
from envoi.language._converting import _Packed, converted

FORMATS = {"bfloat16": None, "int8": "int8", "int4": "int4"}
CACHED = 200
DECODED = 56
PROMPT = list(range(100, 100 + CACHED))


def random_model(shape: str) -> Any:
    """In bfloat16 on the GPU, and the same in every process."""
    config = transformers.LlamaConfig(**SHAPES[shape], tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


def _export(folder: Path, shape: str, weights: str) -> None:
    path = envoi_file(folder, shape, weights)
    if not path.exists():
        options = {"quantize": FORMATS[weights], "dtype": "bfloat16", "cache_length": CACHE_LENGTH}
        envoi.language.export(random_model(shape).cpu(), path, **options)


class Expected(NamedTuple):
    #: PROMPT's, from transformers in float32, with the weights that the file stores.
    logits: torch.Tensor
    #: By how much transformers misses them in bfloat16.
    eager_error: float


def _expect(shape: str, weights: str) -> Expected:
    model = converted(random_model(shape).cpu(), torch.bfloat16, FORMATS[weights]).cuda()
    prompt = torch.tensor([PROMPT], device="cuda")
    eager = model(prompt).logits[0, -1]
    for parameter in model.parameters():
        parameter.data = parameter.data.float()
    for layer in model.modules():
        if isinstance(layer, _Packed):
            layer.dtype = torch.float32
    logits = model(prompt).logits[0, -1].cpu()
    return Expected(logits, relative_error(eager, logits))


def prepare(folder: Path, cases: set[tuple[str, str]]) -> dict[tuple[str, str], Expected]:
    """Exports each shape and format that the folder lacks, and gives the logits to expect."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2 * len(cases), spawn, torch.set_num_threads, (1,)) as workers:
        exports = [workers.submit(_export, folder, *case) for case in cases]
        expected = {case: workers.submit(_expect, *case) for case in cases}
        for export in exports:
            export.result()
        return {case: future.result() for case, future in expected.items()}
