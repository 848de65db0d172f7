"""torch.compile with its weights frozen, which lets it pack them and fold batch norms."""

import torch

from benchmarks.case import Call, Case

DEVICES = ("cpu",)


def prepare(case: Case) -> Call:
    from torch._inductor import config

    config.freezing = True
    torch.compiler.reset()
    compiled = torch.compile(case.module(), dynamic=case.new_lengths)
    return case.bind(compiled, case.inputs())
