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


def _export(folder: Path, shape: str, weights: str) -> torch.Tensor:
    """Gives PROMPT's logits from transformers in float32, with the weights that the file stores."""
    path = envoi_file(folder, shape, weights)
    if not path.with_suffix(".pt").exists():
        torch.set_num_threads(4)
        model, quantize = random_model(shape).cpu(), FORMATS[weights]
        options = {"dtype": "bfloat16", "cache_length": CACHE_LENGTH}
        envoi.language.export(model, path, quantize=quantize, **options)
        model = converted(model, torch.float32, quantize).cuda()
        logits = model(torch.tensor([PROMPT], device="cuda")).logits[0, -1]
        torch.save(logits.cpu(), path.with_suffix(".pt"))
    return torch.load(path.with_suffix(".pt"))


def prepare(folder: Path, cases: set[tuple[str, str]]) -> dict[tuple[str, str], torch.Tensor]:
    """Exports each shape and format that the folder lacks, and gives the logits to expect."""
    with ProcessPoolExecutor(len(cases), multiprocessing.get_context("spawn")) as exporters:
        futures = {case: exporters.submit(_export, folder, *case) for case in cases}
        return {case: future.result() for case, future in futures.items()}
