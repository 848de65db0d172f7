"""What both runtimes decode."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import envoi.language
from benchmarks.language.files import CACHE_LENGTH, SHAPES, envoi_file
from envoi.language._converting import converted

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


def _expected_logits(shape: str, weights: str) -> torch.Tensor:
    """PROMPT's, from transformers in float32, with the weights that the file stores."""
    model = random_model(shape)
    if FORMATS[weights] is None:
        model = model.float()
    else:
        model = converted(model.cpu(), torch.float32, FORMATS[weights]).cuda()
    return model(torch.tensor([PROMPT], device="cuda")).logits[0, -1].cpu()


def prepare(folder: Path, cases: set[tuple[str, str]]) -> dict[tuple[str, str], torch.Tensor]:
    """Exports each shape and format that the folder lacks, and gives the logits to expect."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(2 * len(cases), spawn, torch.set_num_threads, (1,)) as workers:
        exports = [workers.submit(_export, folder, *case) for case in cases]
        expected = {case: workers.submit(_expected_logits, *case) for case in cases}
        for export in exports:
            export.result()
        return {case: logits.result().clone() for case, logits in expected.items()}
