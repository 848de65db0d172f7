"""Keeps a runner in a process of its own, so that no two share threads, allocators or libraries."""

import importlib
import multiprocessing
import traceback
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch

from benchmarks import timing
from benchmarks.case import WARM_UP_CALLS, Call, Case


class RunnerError(Exception):
    """A runner raised an exception, or its process died."""


class _Server:
    def __init__(self, name: str) -> None:
        self._name = name
        self._call: Call | None = None

    def prepare(self, case: Case) -> np.ndarray:
        self._call = None
        torch.set_num_threads(case.threads)
        torch.backends.cudnn.allow_tf32 = False
        self._call = importlib.import_module(f"benchmarks.runners.{self._name}").prepare(case)
        for _ in range(WARM_UP_CALLS):
            output = self._call()
        return torch.as_tensor(output).float().cpu().numpy()

    def sample(self, *arguments: Any) -> list[float]:
        return timing.sample(self._call, *arguments)


def _serve(name: str, connection: Connection) -> None:
    torch.set_grad_enabled(False)
    server = _Server(name)
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((getattr(server, method)(*arguments), None))
        except Exception:
            connection.send((None, traceback.format_exc()))


class RunnerProcess:
    """A module of `benchmarks.runners`. It does nothing between requests."""

    def __init__(self, name: str) -> None:
        self.name = name
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(name, theirs))
        self._process.start()
        theirs.close()

    def prepare(self, case: Case) -> torch.Tensor:
        """Replaces the process's model, and returns its output once it is warm."""
        return torch.from_numpy(self._request("prepare", case))

    def sample(self, *arguments: Any) -> list[float]:
        """`timing.sample` of the process's model."""
        return self._request("sample", *arguments)

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _request(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            result, failure = self._connection.recv()
        except (EOFError, OSError) as error:
            raise RunnerError(f"the process of {self.name} died") from error
        if failure:
            raise RunnerError(failure)
        return result
