"""Times decoding on the cuda device beside torch.compile in a CUDA graph, in bfloat16.

Everything is exported and compiled side by side, and then measured in interleaved rounds.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import envoi.language
from benchmarks import models
from benchmarks.cuda import costs
from benchmarks.decoding import peer, workload
from benchmarks.decoding.workload import CACHED, DECODED, FORMATS, PROMPT
from benchmarks.language import files

ROUNDS = 7
PREFILLED = 512
MIB = 2**20
HEADER = "Shape | Weights | Tokens/s | Peer | Ratio | Of bandwidth | Top-p | Prefill"
MEMORY_HEADER = "Shape | Weights | Weights and cache | Early | Full | Error / eager's / peer's"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", choices=files.SHAPES, default=list(files.SHAPES))
    add("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    add("--keep", type=Path, help="a folder in which to keep, and reuse, the models")
    return parser.parse_args()


def decoding_rate(cache: envoi.language.Cache, **sampling: Any) -> float:
    """From CACHED tokens on, until the last new one has reached Python."""
    cache.rollback(len(cache) - CACHED + 1)
    # As in the peer's process, the GPU has turned to this one before the clock starts.
    torch.zeros(1, device="cuda").item()
    start = time.perf_counter()
    tokens = list(cache.generate(PROMPT[-1:], max_tokens=DECODED, **sampling))
    return len(tokens) / (time.perf_counter() - start)


def prefill_rate(cache: envoi.language.Cache) -> float:
    cache.rollback(len(cache))
    # A prompt that came before would be found in the cache.
    prompt = random.choices(range(1000), k=PREFILLED)
    start = time.perf_counter()
    cache.feed(prompt)
    return PREFILLED / (time.perf_counter() - start)


def used_memory() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


def measure(
    path: Path, peers: dict[str, Callable[[], float]]
) -> tuple[dict[str, float], list[int], torch.Tensor]:
    """The median rates, the GPU memory early on and with a full cache, and PROMPT's logits."""
    before = used_memory()
    cache = envoi.language.load(path, "cuda").cache()
    cache.feed(PROMPT[:-1])
    logits = torch.from_numpy(cache.feed(PROMPT[-1:]))
    memory = []
    for count in (DECODED, None):
        list(cache.generate([0], max_tokens=count))
        memory.append(used_memory() - before)

    calls = {
        "greedy": lambda: decoding_rate(cache),
        "top_p": lambda: decoding_rate(cache, temperature=0.8, top_p=0.9),
        "prefill": lambda: prefill_rate(cache),
        **peers,
    }
    rounds = [{name: call() for name, call in calls.items()} for _ in range(ROUNDS)]
    rates = {name: statistics.median(rates[name] for rates in rounds) for name in calls}
    print(path.name, rates, file=sys.stderr, flush=True)
    return rates, memory, logits


def fault_of(name: str, error: float, eager_error: float) -> list[str]:
    """Both errors must be on the same stored weights: quantized ones round in more places.

    The peer is no yardstick. It has no quantized weights, and its error varies with its tuning.
    """
    if error <= 2 * eager_error:
        return []
    return [f"Wrong: {name} has an error of {error:.1e}, over twice eager's {eager_error:.1e}"]


def print_table(header: str, rows: list[list[str]]) -> None:
    lines = [header, " | ".join(["---"] * len(rows[0])), *map(" | ".join, rows)]
    print("", *(f"| {line} |" for line in lines), sep="\n")


def main() -> int:
    arguments = parse_arguments()
    with contextlib.ExitStack() as stack:
        folder = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        spawn = multiprocessing.get_context("spawn")
        cases = list(itertools.product(arguments.shapes, arguments.formats))
        workers = {
            key: stack.enter_context(ProcessPoolExecutor(1, spawn))
            for key in itertools.product(arguments.shapes, peer.LAYERS)
        }
        compiling = {key: worker.submit(peer.prepare, *key) for key, worker in workers.items()}
        expected = workload.prepare(folder, {*cases, *((shape, "bfloat16") for shape, _ in cases)})
        peer_logits = {key: future.result() for key, future in compiling.items()}

        bandwidth = costs.measure_rates().bytes
        speeds, sizes, faults = [], [], []
        peer_errors = {}
        for shape in arguments.shapes:
            exact, eager_error = expected[shape, "bfloat16"]
            peer_errors[shape] = max(
                models.relative_error(peer_logits[shape, kind], exact) for kind in peer.LAYERS
            )
            faults += fault_of(f"the peer of {shape}", peer_errors[shape], eager_error)
        for shape, weights in cases:
            peers = {
                key[1]: lambda key=key: workers[key].submit(peer.decoding_rate, *key).result()
                for key in workers
                if key[0] == shape
            }
            path = files.envoi_file(folder, shape, weights)
            rates, memory, logits = measure(path, peers)
            rate, peer_rate = rates["greedy"], max(rates[kind] for kind in peers)
            cache_bytes = files.cache_bytes(shape) // 2
            read = path.stat().st_size + cache_bytes * (CACHED + DECODED / 2) / files.CACHE_LENGTH
            figures = [f"{x:,.0f}" for x in (rate, peer_rate, rates["top_p"], rates["prefill"])]
            shares = [f"{rate / peer_rate:.2f}", f"{read * rate / bandwidth:.0%}"]
            speeds.append([shape, weights, *figures[:2], *shares, *figures[2:]])

            exact, eager_error = expected[shape, weights]
            error = models.relative_error(logits, exact)
            faults += fault_of(f"{shape} in {weights}", error, eager_error)
            errors = [error, eager_error, *([peer_errors[shape]] if weights == "bfloat16" else [])]
            held = [f"{x / MIB:,.0f}" for x in (path.stat().st_size + cache_bytes, *memory)]
            sizes.append([shape, weights, *held, " / ".join(f"{x:.1e}" for x in errors)])

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {bandwidth / 1e12:.2f} TB/s")
    print_table(HEADER, speeds)
    print_table(MEMORY_HEADER, sizes)
    print("", *faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
