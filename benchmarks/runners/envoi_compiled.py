"""Envoi as the backend of torch.compile."""

from typing import Any

import torch

from benchmarks.case import Call, Case

#: It is no peer. `benchmarks.compile` runs it.
DEVICES = ()


def prepare(case: Case, **options: Any) -> Call:
    # By its function and not its name, so that a checkout works without being installed.
    from envoi._compile import backend

    torch.compiler.reset()
    options |= {"device": case.device, "threads": case.threads}
    compiled = torch.compile(case.module(), backend=backend, options=options)
    return case.bind(compiled, case.inputs())
