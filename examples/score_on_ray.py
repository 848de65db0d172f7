"""Scores the rows of a .npy file with a .envoi model, in chunks, on a Ray cluster."""

import argparse
import os
import site
import tempfile
from pathlib import Path

import numpy as np

import envoi


class Scorer:
    """Each worker loads the program once. It needs Envoi, but not torch or the model's file."""

    def __init__(self, program: envoi.Program) -> None:
        self.model = envoi.load(program, threads=1)

    def score(self, rows: np.ndarray) -> np.ndarray:
        return self.model(rows)


def score(program: envoi.Program, rows: np.ndarray, workers: int, chunk: int) -> np.ndarray:
    """This is the same on a cluster of any size."""
    import ray

    shared = ray.put(program)
    scorers = [ray.remote(num_cpus=1)(Scorer).remote(shared) for _ in range(workers)]
    chunks = [rows[start : start + chunk] for start in range(0, max(len(rows), 1), chunk)]
    scores = ray.util.ActorPool(scorers).map(lambda scorer, part: scorer.score.remote(part), chunks)
    return np.concatenate(list(scores))


def start_local_cluster(workers: int, home: Path) -> None:
    """One that stays on the loopback interface and reports to no one."""
    # Unless it finds this file, Ray asks the clouds' metadata servers where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    os.environ.update(
        PYTHONUSERBASE=site.getuserbase(),
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
    import ray

    ray.init("local", num_cpus=workers, include_dashboard=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="with one input and one result, and a dynamic batch")
    parser.add_argument("rows", help="a .npy file")
    parser.add_argument("output", help="a .npy file")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--chunk", type=int, default=256, help="rows in one call")
    arguments = parser.parse_args()

    program, rows = envoi.Program.open(arguments.model), np.load(arguments.rows)
    with tempfile.TemporaryDirectory() as home:
        start_local_cluster(arguments.workers, Path(home))
        np.save(arguments.output, score(program, rows, arguments.workers, arguments.chunk))


if __name__ == "__main__":
    main()
