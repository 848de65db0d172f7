"""The time and memory of a call, measured in the same way for eager PyTorch and for Envoi."""

import ctypes
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import timing

ROUNDS = 3
SECONDS_FOR_A_ROUND = 0.02


def _processor_seconds(call: Callable[[], Any]) -> float:
    """On one thread, this leaves out the time that other processes take."""
    times: list[float] = []
    while sum(times) < SECONDS_FOR_A_ROUND:
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def least_seconds(calls: list[Callable[[], Any]], device: str) -> list[float]:
    """For each call, the best of interleaved rounds."""

    def sample(call: Callable[[], Any]) -> float:
        if device == "cuda":
            return min(timing.sample(call, device, SECONDS_FOR_A_ROUND / 4, gpu_calls=10))
        return _processor_seconds(call)

    rounds = [[sample(call) for call in calls] for _ in range(ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _status_bytes(name: str) -> int:
    found = re.search(rf"{name}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def _peak_host_bytes(call: Callable[[], Any]) -> tuple[Any, int]:
    # Memory that the allocator has kept would be used again unseen.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    result = call()
    return result, max(_status_bytes("VmHWM") - before, 0)


def _peak_gpu_bytes(call: Callable[[], Any]) -> tuple[Any, int]:
    """Both keep what they have taken from the driver, so its count afterwards is the peak."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before = torch.cuda.mem_get_info()[0]
    result = call()
    torch.cuda.synchronize()
    return result, max(before - torch.cuda.mem_get_info()[0], 0)


def peak_bytes(call: Callable[[], Any], device: str) -> tuple[Any, int]:
    """The result, and the most memory that the call added."""
    gc.collect()
    return _peak_gpu_bytes(call) if device == "cuda" else _peak_host_bytes(call)
