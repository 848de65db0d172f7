"""Eager PyTorch in inference mode, in whichever memory format is faster."""

import torch

from benchmarks import timing
from benchmarks.case import Call, Case, channels_last

DEVICES = ("cpu", "cuda", "mlx")


def prepare(case: Case) -> Call:
    torch.backends.cudnn.benchmark = True
    module, inputs = case.module(), tuple(x.contiguous() for x in case.inputs())
    calls = [_in_modes(case, case.bind(module, inputs))]
    if any(x.dim() == 4 for x in inputs):
        converted, images = (
            case.module().to(memory_format=torch.channels_last),
            channels_last(inputs),
        )
        calls.append(_in_modes(case, lambda: converted(*images)))
        calls.sort(key=lambda call: min(timing.sample(call, case.device, seconds=0.2)))
    return calls[0]


def _in_modes(case: Case, call: Call) -> Call:
    if case.precision is not None:
        call = torch.autocast(case.torch_device, getattr(torch, case.precision))(call)
    return torch.inference_mode()(call)
