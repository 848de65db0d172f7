"""Sends the cuda device a new size on every call, in bfloat16 with an empty kernel cache.

Each part is prepared in a process of its own, all at once. They are then measured one at a time.
"""

import argparse
import functools
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.sizes import memory, traffic
from benchmarks.sizes.chat import Chat
from benchmarks.sizes.networks import Network, Row

PARTS = (*traffic.NAMES, "chat", "memory")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sizes", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", default=PARTS, choices=PARTS)
    add("--no-compile", action="store_true", help="leave out torch.compile")
    add("--cpu", action="store_true", help="only measure the memory of the cpu device")
    return parser.parse_args()


def run_part(part: str, folder: Path, with_compiled: bool, prepared: Any, turn: Any) -> Row | str:
    torch.set_grad_enabled(False)
    torch.set_num_threads(2)
    torch.backends.cudnn.allow_tf32 = False
    try:
        if part == "memory":
            measure = functools.partial(memory.measure, "cuda")
        elif part == "chat":
            measure = Chat(folder).measure
        else:
            measure = Network(part, folder, with_compiled=with_compiled).measure
    finally:
        prepared.wait()
    with turn:
        result = measure()
        print(result, file=sys.stderr, flush=True)
    return result


def main() -> int:
    arguments = parse_arguments()
    if arguments.cpu:
        print(memory.measure("cpu"))
        return 0
    spawn, parts = multiprocessing.get_context("spawn"), arguments.parts
    with (
        tempfile.TemporaryDirectory(prefix="envoi-bench-") as folder,
        spawn.Manager() as manager,
        ProcessPoolExecutor(len(parts), spawn) as workers,
    ):
        shared = Path(folder), not arguments.no_compile, manager.Barrier(len(parts)), manager.Lock()
        futures = [workers.submit(run_part, part, *shared) for part in parts]
        results = [future.result() for future in futures]
    rows = [result for result in results if isinstance(result, Row)]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", Row.HEADER, sep="\n")
    print(*rows, *(result for result in results if isinstance(result, str)), sep="\n")
    return 0 if all(row.error_ratio <= 2 for row in rows) else 1
