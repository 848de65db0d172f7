"""Exports the cases and compiles their peers, all at the same time."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import sys

import torch

from benchmarks import exports
from benchmarks.case import Case
from benchmarks.process import RunnerError, RunnerProcess

#: Each runner's process and its output.
Peers = dict[str, tuple[RunnerProcess, torch.Tensor]]


def export(case: Case) -> None:
    torch.set_num_threads(case.threads)
    torch.set_grad_enabled(False)
    case.reference()
    exports.envoi_file(case)


def prepare_peers(
    cases: list[Case], names: list[str], patience: float, stack: contextlib.ExitStack
) -> dict[Case, Peers]:
    """Exports each case, and gives its peers that were ready in time, with their outputs."""
    spawn = multiprocessing.get_context("spawn")
    workers = min(len(cases), os.cpu_count() or 1)
    peers: dict[Case, Peers] = {case: {} for case in cases}
    processes = {
        (case, name): stack.enter_context(contextlib.closing(RunnerProcess(name)))
        for case in cases
        for name in names
    }
    with (
        # Each ends with its export, since the peers need its memory.
        concurrent.futures.ProcessPoolExecutor(workers, spawn, max_tasks_per_child=1) as exporters,
        concurrent.futures.ThreadPoolExecutor(len(processes) + 1) as waiters,
    ):
        exporting = {case: exporters.submit(export, case) for case in cases}

        def prepare(case: Case, name: str) -> None:
            exporting[case].result()
            try:
                peers[case][name] = processes[case, name], processes[case, name].prepare(case)
            except RunnerError as error:
                print(f"{name} is left out for {case.model}: {error}", file=sys.stderr)

        waiting = {waiters.submit(prepare, *key): process for key, process in processes.items()}
        for late in concurrent.futures.wait(waiting, patience).not_done:
            print(f"{waiting[late].name} did not compile in time", file=sys.stderr)
            waiting[late].close()
        for exported in exporting.values():
            exported.result()
    return peers
