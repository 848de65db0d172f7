"""What a model must cost on this GPU, and what it costs in eager PyTorch."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import timing
from benchmarks.case import Call, Case


@dataclass(frozen=True)
class Rates:
    """The most operations and bytes that the GPU was seen to get through in a second."""

    #: In a half type, and in float32 without TF32.
    flops: float
    float32_flops: float
    bytes: float


def measure_rates() -> Rates:
    size = 8192

    def flops_in(dtype: torch.dtype) -> float:
        matrix = torch.randn(size, size, device="cuda", dtype=dtype)
        return 2 * size**3 / min(timing.sample(lambda: matrix @ matrix, "cuda", 0.1))

    # These come first, or cuBLAS's workspace would pin a large freed block and hide eager's memory.
    flops = flops_in(torch.bfloat16), flops_in(torch.float32)
    block = torch.randn(size, 4 * size, device="cuda")
    copy = min(timing.sample(block.clone, "cuda", 0.1))
    return Rates(*flops, bytes=2 * block.nbytes / copy)


def measure_eager(case: Case, rates: Rates) -> tuple[Call, int, float]:
    """The eager call, the most GPU memory that it took, and the floor for any runtime in seconds.

    The floor is the longer of the time for the matrix operations and the time to move each weight,
    input and output once. Embedding tables are left out, since a call reads few of their rows.
    """
    inputs = case.inputs()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    module = case.module().to(memory_format=torch.channels_last)
    output = module(*inputs)
    peak = torch.cuda.max_memory_reserved() - before

    with FlopCounterMode(display=False) as counter:
        module(*inputs)
    layers = [layer for layer in module.modules() if not isinstance(layer, nn.Embedding)]
    weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
    moved = sum(tensor.nbytes for tensor in (*weights, *inputs, output))
    flops = rates.float32_flops if case.dtype == torch.float32 else rates.flops
    floor = max(counter.get_total_flops() / flops, moved / rates.bytes)
    return lambda: module(*inputs), peak, floor
