"""Times Envoi beside its peers, in interleaved rounds, and checks every output."""

import argparse
import contextlib
import math
import os
import platform
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks import models, runners
from benchmarks.case import TEXTS_PER_CALL, Case
from benchmarks.process import RunnerError, RunnerProcess

FLOAT32_TOLERANCE = 1e-4
#: In a half type, the error may be this many times eager PyTorch's own.
HALF_TOLERANCE_RATIO = 2
#: Thread pools spin for a while after a call, which would slow the next runner down.
SETTLE_SECONDS = 0.05
COLUMN = 30


@dataclass
class Result:
    error: float = math.nan
    samples: list[float] = field(default_factory=list)
    is_wrong: bool = False


def parse_arguments() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "--devices", nargs="+", choices=("cpu", "cuda", "mlx"), help="default: cpu, and cuda if any"
    )
    add("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    add("--peers", nargs="+", default=[], help="besides eager: modules of runners/, or all")
    add("--batch", type=int, default=1)
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="default: bfloat16 on cuda")
    add(
        "--precision",
        choices=("bfloat16",),
        help="for float32 models: Envoi's option, eager's autocast, and OpenVINO's own choice",
    )
    add("--threads", type=int, default=cores)
    add("--rounds", type=int, default=5, help="0 only exports and checks")
    add("--seconds", type=float, default=0.3, help="for each runner in each round")
    add("--small", action="store_true", help="the small configurations that the tests use")
    add(
        "--new-lengths",
        action="store_true",
        help=f"time the text models on {TEXTS_PER_CALL} texts in a row, each of a new length",
    )
    add("--keep", type=Path, help="a folder in which to keep, and reuse, the exported models")
    arguments = parser.parse_args()
    arguments.devices = arguments.devices or ["cpu", *["cuda"] * torch.cuda.is_available()]
    known = {"all"}.union(*map(runners.names, arguments.devices))
    if unknown := set(arguments.peers) - known:
        parser.error(f"unknown peers {sorted(unknown)}; choose from {sorted(known)}")
    if arguments.new_lengths:
        if (
            arguments.small
            or arguments.batch > 1
            or arguments.rounds > 5
            or arguments.devices != ["cpu"]
        ):
            parser.error("--new-lengths needs the cpu, full size, batch 1 and at most 5 rounds")
        arguments.models = [name for name in arguments.models if name in ("bert_base", "minilm")]
        # Every runner then makes the same calls.
        arguments.seconds = 0
    return arguments


def measure(
    case: Case, processes: list[RunnerProcess], rounds: int, seconds: float
) -> dict[str, Result]:
    """A runner that fails is reported, and has no result."""
    expected = case.reference()
    results = {}
    for process in processes:
        try:
            output = process.prepare(case)
        except RunnerError as error:
            print(f"{process.name} failed on {case.model}: {error}", file=sys.stderr)
            continue
        fits = output.shape == expected.shape
        results[process.name] = Result(
            models.relative_error(output, expected) if fits else math.inf
        )

    tolerance = FLOAT32_TOLERANCE
    if case.dtype != torch.float32 or case.precision is not None:
        tolerance = HALF_TOLERANCE_RATIO * results.get("eager", Result()).error
    for result in results.values():
        result.is_wrong = not result.error <= tolerance

    ready = [process for process in processes if process.name in results]
    for _ in range(rounds):
        for process in ready:
            time.sleep(SETTLE_SECONDS)
            results[process.name].samples += process.sample(case.device, seconds)
        ready = ready[1:] + ready[:1]
    return results


def format_cell(name: str, results: dict[str, Result]) -> str:
    if name not in results:
        return "failed"
    result = results[name]
    cell = f"[{result.error:.0e}]" + " WRONG" * result.is_wrong
    if not result.samples:
        return cell
    median = statistics.median(result.samples)
    if name != "envoi" and "envoi" in results:
        cell = f"{median / statistics.median(results['envoi'].samples):.2f}x {cell}"
    return f"{median * 1e3:.3f} {cell}"


def describe_hardware(device: str, threads: int) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        processor = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].splitlines()[0]
    return f"{processor}, {threads} threads"


def print_row(model: str, cells: list[str]) -> None:
    print(f"{model:<12}" + "".join(f"{cell:>{COLUMN}}" for cell in cells), flush=True)


def run_device(device: str, arguments: argparse.Namespace, folder: Path) -> bool:
    """Prints one table. Returns whether Envoi ran every model and was right."""
    dtype = arguments.dtype or ("bfloat16" if device == "cuda" else "float32")
    peers = [name for name in runners.names(device) if {name, "all"} & set(arguments.peers)]
    names = list(dict.fromkeys(["envoi", "eager", *peers]))
    print(f"\n{device} ({describe_hardware(device, arguments.threads)}), {dtype}, ", end="")
    if arguments.precision is not None:
        print(f"products in {arguments.precision}, ", end="")
    print(f"batch {arguments.batch}, torch {torch.__version__}")
    print("median ms, time relative to Envoi's, [relative error against float32 PyTorch]")
    print_row("", names)

    all_right = True
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(contextlib.closing(RunnerProcess(name))) for name in names]
        for model in arguments.models:
            case = Case(
                model=model,
                batch=arguments.batch,
                small=arguments.small,
                device=device,
                dtype=getattr(torch, dtype),
                threads=arguments.threads,
                folder=folder,
                new_lengths=arguments.new_lengths,
                precision=arguments.precision,
            )
            results = measure(case, processes, arguments.rounds, arguments.seconds)
            print_row(model, [format_cell(name, results) for name in names])
            all_right &= "envoi" in results and not results["envoi"].is_wrong
    return all_right


def main() -> int:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="envoi-bench-") as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        passed = [run_device(device, arguments, folder) for device in arguments.devices]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
