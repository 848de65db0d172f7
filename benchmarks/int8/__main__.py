"""Times the benchmark models in int8 on the cpu, each peer with its own quantizer."""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import models
from benchmarks.__main__ import Result, describe_hardware, format_cell, measure, print_row
from benchmarks.case import Case
from benchmarks.process import RunnerProcess

MODELS = tuple(name for name in models.NAMES if name != "chain")
PEERS = ("openvino", "onnxruntime", "xnnpack")
#: Envoi's error may be this many times the largest of its peers'.
TOLERANCE_RATIO = 1.5


def parse_arguments() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.int8", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=MODELS)
    add("--peers", nargs="+", choices=PEERS, default=PEERS)
    add("--batch", type=int, default=1)
    add("--threads", type=int, default=cores)
    add("--rounds", type=int, default=5, help="0 only quantizes and checks")
    add("--seconds", type=float, default=0.3, help="for each runner in each round")
    add("--keep", type=Path, help="a folder in which to keep, and reuse, the quantized models")
    return parser.parse_args()


def judged(measured: dict[str, Result]) -> dict[str, Result]:
    """By the libraries' names. No int8 model meets float32's tolerance, so the peers set it."""
    results = {name.removesuffix("_int8"): result for name, result in measured.items()}
    worst = max((results[peer].error for peer in PEERS if peer in results), default=0)
    for name, result in results.items():
        result.is_wrong = name == "envoi" and not result.error <= TOLERANCE_RATIO * worst
    return results


def main() -> int:
    arguments = parse_arguments()
    names = ["envoi", *arguments.peers]
    print(f"{describe_hardware('cpu', arguments.threads)}, int8, batch {arguments.batch}")
    print("median ms, time relative to Envoi's, [relative error against float32 PyTorch]")
    print_row("", names)
    all_right, ratios = True, []
    with contextlib.ExitStack() as stack:
        folder = arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        runners = [contextlib.closing(RunnerProcess(f"{name}_int8")) for name in names]
        processes = [stack.enter_context(runner) for runner in runners]
        for model in arguments.models:
            case = Case(
                model, arguments.batch, False, "cpu", torch.float32, arguments.threads, folder
            )
            results = judged(measure(case, processes, arguments.rounds, arguments.seconds))
            print_row(model, [format_cell(name, results) for name in names])
            all_right &= "envoi" in results and not results["envoi"].is_wrong
            times = {name: statistics.median(r.samples) for name, r in results.items() if r.samples}
            if (ours := times.pop("envoi", None)) and times:
                ratios.append(min(times.values()) / ours)
    if ratios:
        print(f"The fastest peer's time over Envoi's: {statistics.geometric_mean(ratios):.2f}")
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())
