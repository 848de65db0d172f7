"""ExecuTorch's XNNPACK delegate. What it does not take runs on ExecuTorch's own kernels."""

import torch

from benchmarks.case import Call, Case

DEVICES = ("cpu",)


def prepare(case: Case) -> Call:
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    path, inputs = case.file(".xnnpack.pte"), case.inputs()
    if not path.exists():
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import to_edge_transform_and_lower

        exported = torch.export.export(case.module(), inputs, dynamic_shapes=case.dynamic_shapes())
        lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
        path.write_bytes(lowered.to_executorch().buffer)

    portable_lib._unsafe_reset_threadpool(case.threads)
    method = Runtime.get().load_program(path).load_method("forward")
    return case.bind(lambda *arguments: method.execute(arguments)[0], inputs)
