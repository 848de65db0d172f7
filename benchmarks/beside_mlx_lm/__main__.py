"""Times generation on the mlx device beside mlx-lm, in interleaved rounds, on MLX's default device.

Both get the same random checkpoint, and their tokens are checked against transformers' logits.
"""

import argparse
import contextlib
import functools
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import mlx.core as mx
import numpy as np

from benchmarks.beside_mlx_lm import runners
from benchmarks.beside_mlx_lm.tasks import (
    CHECKED,
    DECODED,
    export,
    generate,
    peak_bytes,
    shortfalls,
    write_checkpoint,
)
from benchmarks.language.files import SHAPES

ROUNDS = 3
SHORT, MEDIUM, LONG = 256, 4096, 16000
SEQUENCES = 8
#: The mean distance of the chosen tokens below transformers' likeliest, in standard deviations of
#: the logits. Unrelated tokens give about 4.
MAX_SHORTFALL = 0.05
FORMATS = ("float32", "bfloat16", "int8", "int4")


class Runner:
    def __init__(
        self, subject: tuple[str, Path, str], process: ProcessPoolExecutor, vocabulary: int
    ) -> None:
        self.subject, self.process, self.vocabulary = subject, process, vocabulary
        self.random = np.random.default_rng(0)

    def prompts(self, count: int, length: int) -> list[list[int]]:
        """They are new each time, so that no prefix is cached."""
        return list(self.random.integers(self.vocabulary, size=(count, length)).tolist())

    def seconds(self, prompts: list[list[int]], count: int) -> float:
        return self.process.submit(generate, self.subject, prompts, count).result()[0]

    def decoding_rate(self, sequences: int, length: int) -> float:
        """The time for one token is taken from that for many."""
        many, one = (self.seconds(self.prompts(sequences, length), x) for x in (DECODED, 1))
        return sequences * (DECODED - 1) / (many - one)

    def prefill_rate(self, length: int) -> float:
        return length / self.seconds(self.prompts(1, length), 1)

    def prefill_rate_of_a_new_length(self) -> float:
        return self.prefill_rate(int(self.random.integers(2 * SHORT, 4 * SHORT)))

    def texts(self) -> list[list[int]]:
        """One that was generated alone, and one from a batch."""
        texts = []
        for prompts in (self.prompts(1, SHORT), self.prompts(SEQUENCES, SHORT)):
            replies = self.process.submit(generate, self.subject, prompts, CHECKED).result()[1]
            texts.append(prompts[-1] + replies[-1])
        return texts


RATES: dict[str, Callable[[Runner], float]] = {
    f"Decoding after {SHORT}": lambda runner: runner.decoding_rate(1, SHORT),
    f"Prefill of {MEDIUM:,}": lambda runner: runner.prefill_rate(MEDIUM),
    "Prefill of a new length": Runner.prefill_rate_of_a_new_length,
    f"Decoding {SEQUENCES} sequences": lambda runner: runner.decoding_rate(SEQUENCES, SHORT),
    f"Decoding after {LONG:,}": lambda runner: runner.decoding_rate(1, LONG),
}


def print_row(weights: str, work: str, ours: float, theirs: float) -> None:
    print(f"| {weights} | {work} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} |", flush=True)


def measure(weights: str, pair: list[Runner]) -> None:
    peaks = [x.process.submit(peak_bytes, x.subject, x.prompts(1, MEDIUM)[0]) for x in pair]
    print_row(weights, "Peak memory, MB", *(peak.result() / 1e6 for peak in peaks))
    for work, rate in RATES.items():
        # The first round compiles.
        rounds = [[rate(runner) for runner in pair] for _ in range(ROUNDS + 1)][1:]
        print_row(weights, work, *map(statistics.median, zip(*rounds, strict=True)))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.beside_mlx_lm", description=__doc__)
    parser.add_argument("--weights", nargs="+", choices=FORMATS, default=["bfloat16", "int4"])
    parser.add_argument("--shape", choices=SHAPES, default="llama32_1b")
    parser.add_argument("--keep", type=Path, help="a folder for the files, which later runs reuse")
    arguments = parser.parse_args()
    process = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))

    def run_apart(function: Callable[..., object], *operands: object) -> object:
        """The memory that it takes goes back before the next part starts."""
        with process() as worker:
            return worker.submit(function, *operands).result()

    with contextlib.ExitStack() as stack:
        base = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder = base / arguments.shape
        if not (folder / runners.CHECKPOINT).exists():
            run_apart(write_checkpoint, folder, arguments.shape)
        device = mx.device_info().get("device_name")
        print(f"{device}, MLX {mx.__version__}. Rates are tokens a second.")
        print("\n| Weights | Work | Envoi | mlx-lm | Ratio |\n|---|---|---|---|---|")
        texts = {}
        vocabulary = SHAPES[arguments.shape]["vocab_size"]
        for weights in arguments.weights:
            if not runners.program_file(folder, weights).exists():
                run_apart(export, folder, weights)
            with process() as first, process() as second:
                workers = zip(runners.LOADERS, (first, second), strict=True)
                pair = [Runner((name, folder, weights), x, vocabulary) for name, x in workers]
                measure(weights, pair)
                for runner in pair:
                    for kind, text in zip(("alone", "in a batch"), runner.texts(), strict=True):
                        texts[weights, runner.subject[0], kind] = text
        found = dict(zip(texts, shortfalls(folder, list(texts.values())), strict=True))
    print("\nHow far the tokens are below transformers' likeliest, in standard deviations:")
    for case, shortfall in found.items():
        print(f"{', '.join(case)}: {shortfall:.3f}")
    return 0 if all(shortfall < MAX_SHORTFALL for shortfall in found.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
