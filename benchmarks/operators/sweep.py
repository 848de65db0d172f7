"""Runs each operator alone beside eager PyTorch, and fails where Envoi takes over three times the
time or the memory, unless that is a known limit."""

import argparse
import contextlib
import gc
import multiprocessing
import re
import statistics
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

import envoi
from benchmarks.models import relative_error
from benchmarks.operators import layer_cases, measuring, tensor_cases

CASES = tensor_cases.CASES | layer_cases.CASES
LIMIT = 3
#: A model takes a few MiB whatever it does, so less memory than this counts as this much.
LEAST_BYTES = 8 << 20
#: Only a gross error fails here. The tests hold the values to PyTorch's tolerances.
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
MANUAL = Path(__file__).parents[2] / "docs" / "performance.md"


@dataclass(frozen=True)
class Row:
    name: str
    dtype: str
    seconds: float
    eager_seconds: float
    memory_ratio: float
    error: float

    @property
    def time_ratio(self) -> float:
        return self.seconds / self.eager_seconds

    def __str__(self) -> str:
        times = f"{self.seconds * 1e3:.3f} | {self.eager_seconds * 1e3:.3f} | {self.time_ratio:.2f}"
        return (
            f"| {self.name} | {self.dtype} | {times} | {self.memory_ratio:.2f} | {self.error:.0e} |"
        )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="a regular expression for the names of cases")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtypes", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    add("--jobs", type=int, default=1, help="how many processes export and compile beforehand")
    return parser.parse_args()


def known_limits(device: str) -> set[str]:
    """The cases that the manual lists, in rows such as "| cpu | `sort` | ..."."""
    rows = re.findall(rf"^\| {device} \|([^|]*)\|", MANUAL.read_text(), re.MULTILINE)
    return {name for row in rows for name in re.findall(r"`([^`]+)`", row)}


def prepare_process() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    torch.fx.config.do_not_emit_stack_traces = True
    warnings.simplefilter("ignore")
    gc.freeze()


def on_device(name: str, dtype: str, device: str) -> tuple[torch.nn.Module, list[torch.Tensor]]:
    module, inputs = CASES[name].make(getattr(torch, dtype))
    return module.to(device), [x.to(device) for x in inputs]


def export(name: str, dtype: str, device: str, path: Path) -> bool:
    """Whether the case has that dtype on that device. Its kernels are left in the cache."""
    case = CASES[name]
    module, inputs = case.make(getattr(torch, dtype))
    if dtype != "float32" and all(x.dtype != getattr(torch, dtype) for x in inputs):
        return False
    eager, placed = on_device(name, dtype, device)
    try:
        eager(*placed)
    except RuntimeError:
        if dtype == "float32":
            raise
        return False
    envoi.export(module, inputs, dynamic_shapes=case.dynamic_shapes()).save(path)
    if device == "cuda":
        envoi.load(path, device)(*placed)
    return True


def error_of(results: Any, expected: Any, is_open: bool) -> float:
    errors = [0.0]
    for ours, theirs in zip(pytree.tree_leaves(results), pytree.tree_leaves(expected), strict=True):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return float("inf")
        if not is_open and not torch.equal(ours, theirs):
            parts = (torch.view_as_real(x) if x.is_complex() else x for x in (ours, theirs))
            errors.append(relative_error(*(x.float().cpu() for x in parts)))
    return max(errors)


def measure(name: str, dtype: str, device: str, path: Path) -> Row:
    module, inputs = on_device(name, dtype, device)
    model = None

    def start() -> Any:
        nonlocal model
        model = envoi.load(path, device, threads=1)
        return model(*inputs)

    # Neither is charged for loading its libraries.
    start(), module(*inputs)
    model = None
    expected, eager_bytes = measuring.peak_bytes(lambda: module(*inputs), device)
    results, our_bytes = measuring.peak_bytes(start, device)
    given = sum(x.nbytes for x in inputs)
    weights = sum(x.nbytes for x in module.state_dict().values())
    memory_ratio = (given + our_bytes) / max(given + weights + eager_bytes, LEAST_BYTES)
    error = error_of(results, expected, CASES[name].is_open)
    if device == "cuda" and not error <= TOLERANCES[dtype]:
        # Envoi follows eager on the CPU, which accumulates more half types in float32.
        on_cpu, operands = on_device(name, dtype, "cpu")
        expected = pytree.tree_map(torch.Tensor.cuda, on_cpu(*operands))
        error = error_of(results, expected, CASES[name].is_open)
    seconds = measuring.least_seconds([lambda: model(*inputs), lambda: module(*inputs)], device)
    return Row(name, dtype, *seconds, memory_ratio, error)


def summarize(rows: list[Row], device: str) -> bool:
    """Tells whether all is as the manual says."""
    for dtype in sorted({row.dtype for row in rows}, reverse=True):
        ratios = [row.time_ratio for row in rows if row.dtype == dtype]
        mean = statistics.geometric_mean(ratios)
        print(f"{dtype}: {len(ratios)} cases, at a geometric mean of {mean:.2f} of eager's time")
    known = known_limits(device)
    over = [row for row in rows if max(row.time_ratio, row.memory_ratio) > LIMIT]
    groups = {
        "Known limits": [row for row in over if row.name in known],
        "Over the limit": [row for row in over if row.name not in known],
        "Wrong": [row for row in rows if not row.error <= TOLERANCES[row.dtype]],
    }
    for title, group in groups.items():
        print(f"\n{title}: {len(group)}", *group, sep="\n")
    return not (groups["Over the limit"] or groups["Wrong"])


def main() -> int:
    arguments = parse_arguments()
    device = arguments.device
    names = [name for name in CASES if re.search(arguments.pattern, name)]
    prepare_process()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pairs = [(name, dtype) for name in names for dtype in arguments.dtypes]
        jobs = [(*pair, device, folder / f"{n}.envoi") for n, pair in enumerate(pairs)]
        if arguments.jobs > 1:
            spawn = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(arguments.jobs, spawn, prepare_process) as workers:
                exists = list(workers.map(export, *zip(*jobs, strict=True)))
        else:
            exists = (export(*job) for job in jobs)

        print("| Case | Type | Envoi, ms | Eager, ms | Time | Memory | Error |")
        print("|---" * 7 + "|")
        rows = []
        for job, is_exported in zip(jobs, exists, strict=True):
            if is_exported:
                rows.append(measure(*job))
                print(rows[-1], flush=True)
    return 0 if summarize(rows, device) else 1
