"""Runs every one of PyTorch's operator samples on every device: `make opinfo`.

It goes over all the entries in rounds, each of which takes more of their shuffled samples, so a run
that is stopped has covered them evenly. Worker processes run them, so that a crash is counted.
What has passed is kept in the results file and not run again; delete the file to start afresh.
"""

import argparse
import collections
import gc
import json
import logging
import multiprocessing
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch

import envoi
from support import opinfo

ROUNDS = [slice(0, 40), slice(40, 160), slice(160, 640), slice(640, None)]


def prepare_worker():
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    # Stack traces, and collections that visit all of torch, are much of a small export's time.
    torch.fx.config.do_not_emit_stack_traces = True
    opinfo.entries()
    gc.freeze()


def run_round(name, part, devices):
    counts, failures, has_more = collections.Counter(), [], False
    for dtype in opinfo.dtypes_of(name):
        samples = opinfo.samples_of(name, dtype)
        found, problems = opinfo.check(samples[part], devices)
        counts += found
        failures += [f"{dtype} {problem}" for problem in problems]
        has_more |= len(samples) > (part.stop or len(samples))
    return {"counts": counts, "failures": failures, "has_more": has_more}


def sweep(names, part, devices, jobs):
    """A worker serves entries until one of them kills it."""
    context = multiprocessing.get_context("spawn")
    workers = {}

    def run(name):
        thread = threading.get_ident()
        if thread not in workers:
            workers[thread] = ProcessPoolExecutor(1, context, prepare_worker)
        try:
            return name, workers[thread].submit(run_round, name, part, devices).result()
        except Exception as error:
            if isinstance(error, BrokenProcessPool):
                del workers[thread]
            counts = {opinfo.Outcome.CRASHES.name: 1}
            return name, {"counts": counts, "failures": [repr(error)], "has_more": False}

    with ThreadPool(jobs) as threads:
        yield from threads.imap_unordered(run, names)
    for worker in workers.values():
        worker.shutdown()


class Results:
    """The latest record of each entry and round, in a file that only grows."""

    def __init__(self, path, settings):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self._path, self._settings = path, settings
        self.records = {
            (record["name"], record["round"]): record
            for record in map(json.loads, path.read_text().splitlines())
            if record["settings"] == settings
        }

    def add(self, name, number, record):
        self.records[name, number] = record
        line = {"name": name, "round": number, **record, "settings": self._settings}
        with self._path.open("a") as file:
            print(json.dumps(line), file=file)

    def has_passed(self, name, number):
        return (name, number) in self.records and not self.records[name, number]["failures"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries of op_db to run again; all by default")
    parser.add_argument("--devices", nargs="+", default=envoi.devices())
    parser.add_argument(
        "--rounds",
        type=int,
        choices=range(1, len(ROUNDS) + 1),
        default=len(ROUNDS),
        help=f"stop after this many; the first has {ROUNDS[0].stop} samples for each dtype",
    )
    parser.add_argument("--samples", type=int, help="instead, one round of so many for each dtype")
    parser.add_argument("--jobs", type=int, default=1, help="how many workers run at once")
    parser.add_argument("--results", type=Path, default=Path("build/opinfo.jsonl"))
    options = parser.parse_args()

    rounds = [slice(options.samples)] if options.samples else ROUNDS[: options.rounds]
    results = Results(options.results, [torch.__version__, options.devices, options.samples])
    names = options.names or list(opinfo.entries())
    for number, part in enumerate(rounds):
        due = [name for name in names if options.names or not results.has_passed(name, number)]
        for name, record in sweep(due, part, options.devices, options.jobs):
            results.add(name, number, record)
            counts, failures = dict(record["counts"]), record["failures"]
            print(f"round {number + 1}: {name} {counts}", *failures[:3], sep="\n    ", flush=True)
        names = [name for name in names if results.records[name, number]["has_more"]]

    totals = collections.Counter()
    for record in results.records.values():
        totals.update(record["counts"])
    entries = {name for name, _ in results.records}
    print(f"\n{len(entries)} entries on {', '.join(options.devices)}")
    for outcome in opinfo.Outcome:
        print(f"{totals[outcome.name]:7}  {outcome}")
    return any(record["failures"] for record in results.records.values())


if __name__ == "__main__":
    sys.exit(main())
