"""Envoi as the backend of torch.compile, without Dynamo's guards on modules."""

import torch

from benchmarks.case import Call, Case
from benchmarks.runners import envoi_compiled

#: It is no peer. `benchmarks.compile` runs it.
DEVICES = ()


def prepare(case: Case) -> Call:
    skip_modules = torch.compiler.skip_guard_on_all_nn_modules_unsafe
    return envoi_compiled.prepare(case, guard_filter_fn=skip_modules)
