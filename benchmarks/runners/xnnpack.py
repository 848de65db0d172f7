"""ExecuTorch's XNNPACK delegate. What it does not take runs on ExecuTorch's own kernels."""

from pathlib import Path

import torch

from benchmarks.case import Call, Case

DEVICES = ("cpu",)


def prepare(case: Case) -> Call:
    path = case.file(".xnnpack.pte")
    if not path.exists():
        shapes = case.dynamic_shapes()
        save(torch.export.export(case.module(), case.inputs(), dynamic_shapes=shapes), path)
    return load(case, path)


def save(exported: torch.export.ExportedProgram, path: Path) -> None:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
    path.write_bytes(lowered.to_executorch().buffer)


def load(case: Case, path: Path) -> Call:
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    portable_lib._unsafe_reset_threadpool(case.threads)
    method = Runtime.get().load_program(path).load_method("forward")
    return case.bind(lambda *arguments: method.execute(arguments)[0], case.inputs())
