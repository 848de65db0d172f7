"""The memory of a model that never gets the same sizes twice."""

import itertools
import random
import resource

import torch

import envoi
from benchmarks import models
from benchmarks.sizes import traffic

SIZES = 10_000
REPORTS = 4


def measure(device: str) -> str:
    work = traffic.build("minilm", small=True)
    example = work.make_inputs(work.usual)
    program = envoi.export(work.module, example, dynamic_shapes=work.dynamic_shapes)
    model = envoi.load(program, device)
    sizes = random.Random(0).sample(list(itertools.product(range(1, 33), range(2, 400))), SIZES)
    host, gpu = [], []
    for count, size in enumerate(sizes, 1):
        inputs = work.make_inputs(size)
        result = model(*inputs)
        if count % (SIZES // REPORTS) == 0:
            assert models.relative_error(result, work.module(*inputs)) < 1e-4
            host.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
            if device == "cuda":
                free, total = torch.cuda.mem_get_info()
                gpu.append((total - free) >> 20)
    line = f"Memory on {device} after each {SIZES // REPORTS} sizes, in MiB: host {host}"
    return f"{line}, GPU {gpu}" if gpu else line
