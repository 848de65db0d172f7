"""Compares the cuda device with torch.compile in bfloat16: speed, start-up and memory.

The peers compile side by side, each in its own process. Everything is then measured one at a time.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

import envoi
from benchmarks import models, timing
from benchmarks.case import Call, Case
from benchmarks.cuda import costs
from benchmarks.cuda.peers import Peers, prepare_peers
from benchmarks.cuda.report import COMPILED_PEERS, Row, draw_chart, format_tables

CASES = [f"{name}:1" for name in models.NAMES] + ["resnet50:64", "swin_tiny:64", "bert_base:64"]
ROUNDS = 3
SECONDS_PER_ROUND = 0.06


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cuda", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", default=CASES, metavar="MODEL:BATCH")
    add("--peers", nargs="*", default=COMPILED_PEERS, choices=COMPILED_PEERS)
    add("--patience", type=float, default=3600, help="seconds that the peers get to compile")
    add("--small", action="store_true", help="the small configurations that the tests use")
    add("--chart", type=Path, help="an .svg or .png file to draw, which needs matplotlib")
    return parser.parse_args()


def start(case: Case, inputs: models.Inputs) -> tuple[envoi.Model, float]:
    """A model, and the seconds from loading it to its first result."""
    began = time.perf_counter()
    model = envoi.load(case.file(".envoi"), device="cuda")
    model(*inputs)
    torch.cuda.synchronize()
    return model, time.perf_counter() - began


def measure(case: Case, peers: Peers, rates: costs.Rates) -> Row:
    row = Row(case.model, case.batch)
    inputs = case.inputs()
    eager, row.eager_bytes, row.floor = costs.measure_eager(case, rates)

    os.environ["ENVOI_CACHE_DIR"] = tempfile.mkdtemp(dir=case.folder)
    row.cold_start = start(case, inputs)[1]
    free_before = torch.cuda.mem_get_info()[0]
    model, row.warm_start = start(case, inputs)
    row.envoi_bytes = free_before - torch.cuda.mem_get_info()[0]
    row.kernels = len(model._core.describe_last_run().splitlines())

    calls: dict[str, Call] = {"envoi": lambda: model(*inputs), "eager": eager}
    outputs = {name: call() for name, call in calls.items()}
    outputs |= {name: output for name, (_, output) in peers.items()}
    row.errors = {name: models.relative_error(y, case.reference()) for name, y in outputs.items()}

    for times, count in ((row.waited, 1), (row.queued, timing.GPU_CALLS_PER_SAMPLE)):
        samples: dict[str, list[float]] = {name: [] for name in outputs}
        for _ in range(ROUNDS):
            for name, call in calls.items():
                samples[name] += timing.sample(call, "cuda", SECONDS_PER_ROUND, count)
            for name, (process, _) in peers.items():
                samples[name] += process.sample("cuda", SECONDS_PER_ROUND, count)
        times.update({name: statistics.median(values) for name, values in samples.items()})
    print(row, file=sys.stderr, flush=True)
    return row


def main() -> int:
    arguments = parse_arguments()
    torch.set_grad_enabled(False)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="envoi-bench-")))
        cases = [
            Case(model, int(batch), arguments.small, "cuda", torch.bfloat16, 4, folder)
            for model, batch in (case.split(":") for case in arguments.cases)
        ]
        peers = prepare_peers(cases, arguments.peers, arguments.patience, stack)
        began = time.perf_counter()
        torch.zeros(1, device="cuda").item()
        envoi.devices()
        context_seconds = time.perf_counter() - began
        rates = costs.measure_rates()
        rows = [measure(case, peers[case], rates) for case in cases]

    setting = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bfloat16"
    print(f"{setting}, {os.cpu_count()} cores. CUDA started in {context_seconds:.2f} s.")
    print(f"Measured: {rates.flops / 1e12:.0f} TFLOP/s, {rates.bytes / 1e12:.2f} TB/s.\n")
    print(format_tables(rows), flush=True)
    if arguments.chart:
        draw_chart(rows, setting, arguments.chart)
    return 0 if all(row.is_right for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
