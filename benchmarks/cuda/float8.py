"""Times models that are quantized to FP8, beside the same ones in bfloat16."""

import argparse
import functools
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

import envoi
import envoi.language
from benchmarks import models, timing
from benchmarks.case import Call, channels_last
from benchmarks.cuda.report import format_table
from benchmarks.generation import shapes

ROUNDS = 5
SECONDS_PER_ROUND = 0.1
CALLS_PER_SAMPLE = 5
CALIBRATION_BATCH = 2
MOST_PROMPTS = 300
FORMATS = {"bfloat16": None, "fp8": "fp8"}


def export_network(name: str, batch: int, quantize: str | None, path: Path) -> None:
    """Every layer is quantized, whatever error it causes."""
    module, inputs = models.convert(*models.build(name, batch), "cpu", torch.bfloat16)
    torch.save(inputs, path.with_suffix(".pt"))
    # Calibrating runs the model once for each layer, so it gets a small batch.
    options: dict[str, Any] = {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}] * len(inputs)}
    if quantize is not None:
        calibration = [tuple(x[:CALIBRATION_BATCH] for x in inputs)]
        options |= {"quantize": quantize, "calibration": calibration, "max_error": 1}
    envoi.export(module, inputs, **options).save(path)


def export_language_model(shape: str, layers: int | None, quantize: str | None, path: Path) -> None:
    source = shapes.random_model(shape, layers).cpu()
    options = {"dtype": "bfloat16", "quantize": quantize, "cache_length": shapes.CACHE_LENGTH}
    envoi.language.export(source, path, **options)


def load_network(path: Path) -> tuple[Call, torch.Tensor]:
    """A call that has kernels for its own batch, and its result."""
    inputs = channels_last([x.cuda() for x in torch.load(path.with_suffix(".pt"))])
    model = envoi.load(path, "cuda")
    model.prepare(*inputs)
    return functools.partial(model, *inputs), model(*inputs)


def load_language_model(path: Path, tokens: int) -> tuple[Call, torch.Tensor]:
    """A prefill, and the logits after one prompt."""
    model = envoi.language.load(path, "cuda")
    random = np.random.default_rng(0)

    def new_prompt() -> list[int]:
        # No prefix of it is cached.
        return [*map(int, random.integers(30000, size=tokens))]

    logits = torch.from_numpy(model.cache().feed(new_prompt()))
    prompts = iter([new_prompt() for _ in range(MOST_PROMPTS)])
    return lambda: model.generate_batch([next(prompts)], 1), logits


def compare(name: str, loaded: list[tuple[Call, torch.Tensor]]) -> list[str]:
    calls, (wide_result, narrow_result) = zip(*loaded, strict=True)
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, times in zip(calls, samples, strict=True):
            times += timing.sample(call, "cuda", SECONDS_PER_ROUND, CALLS_PER_SAMPLE)
    wide, narrow = map(statistics.median, samples)
    error = models.relative_error(narrow_result, wide_result)
    return [
        name,
        f"{wide * 1e3:.3f}",
        f"{narrow * 1e3:.3f}",
        f"{wide / narrow:.2f}",
        f"{error:.3f}",
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.cuda.float8", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=["vit_base", "bert_base", "llama31_8b"])
    add("--batch", type=int, default=64, help="of a network")
    add("--tokens", type=int, default=4096, help="in a language model's prompt")
    add("--layers", type=int, help="of a language model, by default all")
    add("--keep", type=Path, help="a folder for the exported models, which later runs reuse")
    return parser.parse_args()


def export_all(arguments: argparse.Namespace, paths: dict[str, list[Path]]) -> None:
    with ProcessPoolExecutor(2 * len(paths), multiprocessing.get_context("spawn")) as pool:
        jobs = []
        for name, files in paths.items():
            export = functools.partial(export_network, name, arguments.batch)
            if name in shapes.SHAPES:
                export = functools.partial(export_language_model, name, arguments.layers)
            wanted = zip(FORMATS.values(), files, strict=True)
            jobs += [pool.submit(export, form, path) for form, path in wanted if not path.exists()]
        for job in jobs:
            job.result()


def main() -> int:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="envoi-bench-") as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        paths = {name: [folder / f"{name}-{x}.envoi" for x in FORMATS] for name in arguments.names}
        export_all(arguments, paths)
        rows = []
        for name, files in paths.items():
            prefill = functools.partial(load_language_model, tokens=arguments.tokens)
            load = prefill if name in shapes.SHAPES else load_network
            rows.append(compare(name, [load(path) for path in files]))
            print(rows[-1], file=sys.stderr, flush=True)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print(format_table("Model | bfloat16, ms | FP8, ms | Ratio | Difference", rows))
    return 0


if __name__ == "__main__":
    sys.exit(main())
