"""Times one runner's calls."""

import time

import torch

from benchmarks.case import Call

#: A GPU runs behind the host, so a sample there is the mean of this many calls in a row.
GPU_CALLS_PER_SAMPLE = 20
FEWEST_SAMPLES = 2


def sample(
    call: Call, device: str, seconds: float, gpu_calls: int = GPU_CALLS_PER_SAMPLE
) -> list[float]:
    """Seconds per call, sampled for about `seconds`, after one call to warm the caches."""
    on_gpu = device == "cuda"
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    count = gpu_calls if on_gpu else 1
    call()
    wait()
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while len(samples) < FEWEST_SAMPLES or time.perf_counter() < end:
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        samples.append((time.perf_counter() - start) / count)
    return samples
