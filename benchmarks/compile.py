"""Compares torch.compile(backend="envoi") with the exported model, at batch 1.

Each is prepared in a process of its own, side by side. They are then measured one at a time.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks import models, timing
from benchmarks.case import Case
from benchmarks.process import RunnerProcess

MODELS = [name for name in models.NAMES if name != "chain"]
#: The exported model comes first.
RUNNERS = ("envoi", "envoi_compiled", "envoi_unguarded")
DTYPES = {"cpu": torch.float32, "cuda": torch.bfloat16}
#: Errors are relative to eager PyTorch in float32. In bfloat16, the limit follows eager's own.
FLOAT32_TOLERANCE = 1e-4
HALF_TOLERANCE_RATIO = 2
ROUNDS = 3
SECONDS_PER_ROUND = {"cpu": 0.2, "cuda": 0.04}
CORES_PER_MODEL = 2

COLUMNS = ("Model", "Calls", "Exported, ms", "torch.compile, ms", "Ratio")
COLUMNS += ("Without module guards, ms", "Ratio", "Errors of the three")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compile", description=__doc__)
    add = parser.add_argument
    add("--device", choices=DTYPES, default="cpu")
    add("--models", nargs="+", choices=MODELS, default=MODELS)
    add("--threads", type=int, default=min(os.cpu_count() or 1, 4), help="for each process")
    add("--small", action="store_true", help="the small configurations that the tests use")
    return parser.parse_args()


def find_tolerance(case: Case) -> float:
    """This also builds the model, and saves it for the runners."""
    torch.set_num_threads(case.threads)
    with torch.no_grad():
        reference = case.reference()
        if case.dtype == torch.float32:
            return FLOAT32_TOLERANCE
        eager = case.module()(*case.inputs())
    return HALF_TOLERANCE_RATIO * models.relative_error(eager, reference)


def median_times(case: Case, processes: list[RunnerProcess], gpu_calls: int) -> list[float]:
    samples: list[list[float]] = [[] for _ in processes]
    for _ in range(ROUNDS):
        for own, process in zip(samples, processes, strict=True):
            own += process.sample(case.device, SECONDS_PER_ROUND[case.device], gpu_calls)
    return [statistics.median(own) for own in samples]


def report(
    case: Case, processes: list[RunnerProcess], outputs: list[torch.Tensor], tolerance: float
) -> bool:
    """Prints one model's rows, and tells whether its outputs were right."""
    errors = [models.relative_error(output, case.reference()) for output in outputs]
    modes = {"waited for": 1}
    if case.device == "cuda":
        modes["queued"] = timing.GPU_CALLS_PER_SAMPLE
    is_right = all(error <= tolerance for error in errors)
    for mode, gpu_calls in modes.items():
        exported, *compiled = median_times(case, processes, gpu_calls)
        cells = [case.model, mode, f"{exported * 1e3:.3f}"]
        for seconds in compiled:
            cells += [f"{seconds * 1e3:.3f}", f"{seconds / exported:.2f}"]
        cells.append(", ".join(f"{error:.1e}" for error in errors) + " WRONG" * (not is_right))
        print("|", " | ".join(cells), "|", flush=True)
    return is_right


def compare(cases: list[Case]) -> bool:
    with contextlib.ExitStack() as stack:
        processes = {
            case: [stack.enter_context(contextlib.closing(RunnerProcess(name))) for name in RUNNERS]
            for case in cases
        }
        with ProcessPoolExecutor(len(cases), multiprocessing.get_context("spawn")) as builders:
            tolerances = list(builders.map(find_tolerance, cases))
        with ThreadPoolExecutor(len(cases) * len(RUNNERS)) as waiters:
            outputs = {
                case: [waiters.submit(process.prepare, case) for process in processes[case]]
                for case in cases
            }
        verdicts = [
            report(case, processes[case], [output.result() for output in outputs[case]], tolerance)
            for case, tolerance in zip(cases, tolerances, strict=True)
        ]
    return all(verdicts)


def main() -> int:
    arguments = parse_arguments()
    device, dtype = arguments.device, DTYPES[arguments.device]
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{arguments.threads} threads"
    print(f"{device}, {hardware}, torch {torch.__version__}, {dtype}\n")
    print("|", " | ".join(COLUMNS), "|")
    print("|---" * len(COLUMNS) + "|", flush=True)
    at_once = max(1, (os.cpu_count() or 1) // CORES_PER_MODEL)
    with tempfile.TemporaryDirectory(prefix="envoi-bench-") as folder:
        cases = [
            Case(model, 1, arguments.small, device, dtype, arguments.threads, Path(folder))
            for model in arguments.models
        ]
        verdicts = [compare(cases[at : at + at_once]) for at in range(0, len(cases), at_once)]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
