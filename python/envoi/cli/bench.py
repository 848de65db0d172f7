"""Times a model, and each of its kernels."""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from envoi._text import table
from envoi.cli._description import add_size_option
from envoi.cli._errors import SUCCESS, UsageError
from envoi.cli._files import require_target, writing
from envoi.cli._inputs import add_input_options, choose_inputs, make_up
from envoi.cli._options import positive
from envoi.cli._output import print_result, progress, working
from envoi.cli._pte import is_pte
from envoi.cli._runners import EnvoiRunner, add_model_options, open_runner

_DEFAULT_SECONDS = 2.0
_LEAST_RUNS = 3
_MOST_PROFILED_RUNS = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    add_input_options(parser, default="made-up values")
    add_size_option(parser)
    parser.add_argument(
        "--runs", type=positive, metavar="N", help="calls to time (default: two seconds' worth)"
    )
    parser.add_argument("--profile", action="store_true", help="also time each kernel")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="save the kernels' times as .json, for Perfetto"
    )


def run(arguments: argparse.Namespace) -> int:
    profiles = arguments.profile or arguments.trace
    if profiles and is_pte(arguments.model):
        raise UsageError("--profile and --trace are for .envoi files; a .pte reports to ETDump")
    if arguments.trace:
        require_target(arguments.trace, (".json",))
    start = time.perf_counter()
    runner = open_runner(arguments)
    loading = time.perf_counter() - start

    inputs = choose_inputs(arguments, runner.inputs, runner.task)
    if inputs is None:
        inputs = make_up(runner.inputs, runner.input_shapes(arguments.size))
    elif arguments.size:
        raise UsageError("give either inputs or --size")

    def call() -> float:
        start = time.perf_counter()
        runner.run(inputs)
        return time.perf_counter() - start

    with working("First call"):
        first = call()
    times = sorted(_repeat(call, arguments.runs))
    report: dict[str, Any] = {
        "device": runner.device,
        "inputs": {port.name: x.shape for port, x in zip(runner.inputs, inputs, strict=True)},
        "runs": len(times),
        "seconds": {
            "load": loading,
            "first": first,
            "least": times[0],
            "median": statistics.median(times),
            "p90": times[(len(times) * 9 - 1) // 10],
        },
    }
    lines = list(_lines(report))
    if profiles and isinstance(runner, EnvoiRunner):
        with runner.model.profile() as profile:
            _repeat(call, min(len(times), _MOST_PROFILED_RUNS))
        if arguments.profile:
            report["kernels"] = [dataclasses.asdict(kernel) for kernel in profile.kernels]
            lines += ["", *str(profile).splitlines()]
        if arguments.trace:
            with writing(arguments.trace) as draft:
                profile.save(draft)
    print_result(arguments, report, lines)
    return SUCCESS


def _repeat(call: Callable[[], float], runs: int | None) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + _DEFAULT_SECONDS
    with progress("Timing", runs, "call") as bar:
        while len(times) < (runs or _LEAST_RUNS) or (not runs and time.perf_counter() < end):
            times.append(call())
            bar.update()
    return times


def _lines(report: dict[str, Any]) -> Iterator[str]:
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in report["inputs"].items())
    yield f"{report['runs']} calls on {report['device']}, with {shapes or 'no inputs'}"
    titles = {"first": "first call", "p90": "90th percentile"}
    seconds = report["seconds"].items()
    rows = [[titles.get(key, key), f"{value * 1e3:.3f} ms"] for key, value in seconds]
    yield from table(rows, right=(1,))
