"""Times one network on its traffic, beside eager PyTorch and torch.compile."""

import copy
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import envoi
from benchmarks import models, timing
from benchmarks.case import channels_last
from benchmarks.sizes import traffic

#: The outputs of every so many calls are checked.
CHECKED = 10
HOT_CALLS = 100
#: How long the kernels of a size that keeps coming may take to arrive.
PATIENCE_SECONDS = 30


@dataclass
class Row:
    """Times are in seconds."""

    name: str
    first_result: float = 0
    envoi: float = 0
    slowest: float = 0
    eager: float = 0
    compiled: float | None = None
    #: For the usual sizes: a model exported at them, and ours right after HOT_CALLS and later.
    fixed: float = 0
    repeated: float = 0
    tuned: float = 0
    #: The largest of our error over eager's, against float32.
    error_ratio: float = 0

    HEADER = (
        "| Model | First result, s | Envoi, ms | Slowest call | Eager | Compiled "
        "| Fixed, ms | Repeated | Tuned | Error / eager's |\n" + "|---" * 10 + "|"
    )

    def __str__(self) -> str:
        def beside(seconds: float | None) -> str:
            return "-" if seconds is None else f"{seconds * 1e3:.0f} ({seconds / self.envoi:.2f})"

        cells = [
            self.name,
            f"{self.first_result:.2f}",
            f"{self.envoi * 1e3:.0f}",
            f"{self.slowest * 1e3:.1f}",
            beside(self.eager),
            beside(self.compiled),
            f"{self.fixed * 1e3:.3f}",
            f"{self.repeated / self.fixed:.2f}",
            f"{self.tuned / self.fixed:.2f}",
            f"{self.error_ratio:.2f}",
        ]
        return f"| {' | '.join(cells)} |"


def timed(function: Callable[..., Any], *inputs: Any) -> float:
    start = time.perf_counter()
    function(*inputs)
    torch.cuda.synchronize()
    return time.perf_counter() - start


class Network:
    """Making one exports and compiles, which several processes can do at once."""

    def __init__(self, name: str, folder: Path, *, with_compiled: bool) -> None:
        self.name, self.folder = name, folder
        work = traffic.build(name)
        self.exact = copy.deepcopy(work.module).cuda()
        self.module, example = models.convert(
            work.module, work.make_inputs(work.usual), "cpu", torch.bfloat16
        )
        self.dynamic, self.fixed = folder / f"{name}.envoi", folder / f"{name}-fixed.envoi"
        envoi.export(self.module, example, dynamic_shapes=work.dynamic_shapes).save(self.dynamic)
        envoi.export(self.module, example).save(self.fixed)
        self.module.to("cuda", memory_format=torch.channels_last)
        self.usual = self._placed(example)
        self.calls = [self._placed(work.make_inputs(sizes)) for sizes in work.calls]
        self.compiled = None
        if with_compiled and isinstance(self.module, models.TextEncoder):
            self.compiled = torch.compile(self.module, dynamic=True)
        for peer in [self.module] if self.compiled is None else [self.module, self.compiled]:
            for inputs in self.calls:
                peer(*inputs)
        torch.cuda.synchronize()

    def _placed(self, inputs: models.Inputs) -> models.Inputs:
        dtypes = (torch.bfloat16 if x.is_floating_point() else x.dtype for x in inputs)
        return channels_last([x.to("cuda", dtype) for x, dtype in zip(inputs, dtypes, strict=True)])

    def _error_ratio(self, model: envoi.Model, inputs: models.Inputs) -> float:
        expected = self.exact(*(x.float() if x.is_floating_point() else x for x in inputs))
        ours, eager = (
            (call(*inputs).float() - expected).norm().item() for call in (model, self.module)
        )
        return ours / eager

    def _usual_seconds(self, model: envoi.Model) -> float:
        return statistics.median(timing.sample(lambda: model(*self.usual), "cuda", 0.05, 1))

    def measure(self) -> Row:
        """It needs the GPU and the processor to itself."""
        row = Row(self.name)
        os.environ["ENVOI_CACHE_DIR"] = str(self.folder / f"{self.name}-kernels")
        start = time.perf_counter()
        model = envoi.load(self.dynamic, "cuda")
        timed(model, *self.calls[0])
        row.first_result = time.perf_counter() - start

        times = [timed(model, *inputs) for inputs in self.calls[1:]]
        row.envoi, row.slowest = sum(times), max(times)
        row.eager = sum(timed(self.module, *inputs) for inputs in self.calls[1:])
        if self.compiled is not None:
            row.compiled = sum(timed(self.compiled, *inputs) for inputs in self.calls[1:])
        errors = [self._error_ratio(model, inputs) for inputs in self.calls[::CHECKED]]

        times = [timed(model, *self.usual) for _ in range(HOT_CALLS)]
        row.repeated = self._usual_seconds(model)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while "any size" in model._core.describe_last_run() and time.monotonic() < deadline:
            times.append(timed(model, *self.usual))
        row.slowest = max(row.slowest, *times)
        row.tuned = self._usual_seconds(model)
        row.fixed = self._usual_seconds(envoi.load(self.fixed, "cuda"))
        row.error_ratio = max(*errors, self._error_ratio(model, self.usual))
        return row
