"""From loading a model to its first result, and peak memory, beside ONNX Runtime on the CPU.

Each measurement is a fresh process that imports NumPy and the runtime, and never torch.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

RUNTIMES = ("envoi", "onnxruntime")


def peak_megabytes() -> float:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    # Linux's getrusage would count the memory of the parent process.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10


def measure_here(runtime: str, path: str, inputs_path: str) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    library = __import__(runtime)
    inputs = list(np.load(inputs_path).values())
    start = time.perf_counter()
    if runtime == "envoi":
        library.load(path, device="cpu")(*inputs)
    else:
        session = library.InferenceSession(path, providers=["CPUExecutionProvider"])
        session.run(None, {i.name: x for i, x in zip(session.get_inputs(), inputs, strict=True)})
    print((time.perf_counter() - start) * 1e3, peak_megabytes())


def measure(runtime: str, path: Path, inputs_path: Path) -> tuple[float, float]:
    script = "import sys, benchmarks.startup as s; s.measure_here(*sys.argv[1:])"
    command = [sys.executable, "-c", script, runtime, path, inputs_path]
    milliseconds, megabytes = subprocess.check_output(command).split()
    return float(milliseconds), float(megabytes)


def report(model: str, folder: Path, rounds: int) -> None:
    import torch

    from benchmarks import exports
    from benchmarks.case import Case

    case = Case(model, 1, False, "cpu", torch.float32, 1, folder)
    case.reference()
    paths = {"envoi": exports.envoi_file(case), "onnxruntime": exports.onnx_file(case)}
    inputs_path = case.file(".inputs.npz")
    np.savez(inputs_path, *(x.numpy() for x in case.inputs()))
    samples = [
        [measure(name, paths[name], inputs_path) for name in RUNTIMES] for _ in range(rounds)
    ]
    cells = []
    for column in zip(*samples, strict=True):
        milliseconds, megabytes = map(statistics.median, zip(*column, strict=True))
        cells.append(f"{milliseconds:9.0f} ms {megabytes:5.0f} MiB")
    print(f"{model:<12}" + "".join(cells), flush=True)


def main() -> None:
    from benchmarks import models

    parser = argparse.ArgumentParser(prog="python -m benchmarks.startup", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="as for python -m benchmarks")
    arguments = parser.parse_args()
    print(" " * 12 + "".join(f"{name:>22}" for name in RUNTIMES))
    with tempfile.TemporaryDirectory(prefix="envoi-bench-") as temporary:
        folder = arguments.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for model in arguments.models:
            report(model, folder, arguments.rounds)


if __name__ == "__main__":
    main()
