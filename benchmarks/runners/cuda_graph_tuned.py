"""The cuda_graph peer with max-autotune, which takes minutes to compile a model."""

from benchmarks.case import Call, Case
from benchmarks.runners import cuda_graph

DEVICES = ("cuda",)


def prepare(case: Case) -> Call:
    return cuda_graph.prepare(case, mode="max-autotune-no-cudagraphs")
