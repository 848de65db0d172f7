"""Runs every one of PyTorch's operator samples on every device: `make opinfo`.

Each entry runs in a process of its own, so that a crash is counted. Entries that passed are kept in
the results file and not run again; delete the file to start afresh.
"""

import argparse
import collections
import json
import logging
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

from support import opinfo


def run_entry(name, devices, limit):
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    counts, failures = collections.Counter(), []
    for dtype in opinfo.dtypes_of(name):
        found, problems = opinfo.check_entry(name, dtype, devices, limit)
        counts += found
        failures += [f"{dtype} {problem}" for problem in problems]
    return {"name": name, "counts": counts, "failures": failures}


def sweep(names, devices, limit):
    """A worker serves entries until one of them kills it."""
    pending = collections.deque(names)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch.testing._internal.common_methods_invocations"])
    while pending:
        with ProcessPoolExecutor(1, context) as worker:
            while pending:
                name = pending.popleft()
                try:
                    yield worker.submit(run_entry, name, devices, limit).result()
                except Exception as error:
                    counts = {opinfo.Outcome.CRASHES.name: 1}
                    yield {"name": name, "counts": counts, "failures": [repr(error)]}
                    if isinstance(error, BrokenProcessPool):
                        break


def main():
    import envoi

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries of op_db to run again; all by default")
    parser.add_argument("--devices", nargs="+", default=envoi.devices())
    parser.add_argument("--samples", type=int, help="a seeded choice of this many for each dtype")
    parser.add_argument("--results", type=Path, default=Path("build/opinfo.jsonl"))
    options = parser.parse_args()

    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    settings = [torch.__version__, options.devices, options.samples]
    records = map(json.loads, options.results.read_text().splitlines())
    results = {record["name"]: record for record in records if record["settings"] == settings}
    passed = {name for name, record in results.items() if not record["failures"]}
    names = options.names or [name for name in opinfo.entries() if name not in passed]
    for record in sweep(names, options.devices, options.samples):
        results[record["name"]] = record
        with options.results.open("a") as file:
            print(json.dumps({**record, "settings": settings}), file=file)
        print(
            record["name"],
            dict(record["counts"]),
            *record["failures"][:3],
            sep="\n    " if record["failures"] else " ",
            flush=True,
        )

    totals = sum(
        (collections.Counter(record["counts"]) for record in results.values()),
        collections.Counter(),
    )
    print(f"\n{len(results)} entries on {', '.join(options.devices)}")
    for outcome in opinfo.Outcome:
        print(f"{totals[outcome.name]:7}  {outcome}")
    return any(record["failures"] for record in results.values())


if __name__ == "__main__":
    sys.exit(main())
