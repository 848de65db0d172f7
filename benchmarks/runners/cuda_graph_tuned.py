"""The cuda_graph peer with max-autotune, which takes minutes to compile a model."""

import os
from pathlib import Path

import torch

from benchmarks.case import Call, Case
from benchmarks.runners import cuda_graph

DEVICES = ("cuda",)


def prepare(case: Case) -> Call:
    # Inductor's workers compile with torch's ptxas, and its main process with Triton's. That misses
    # their cache, and compiles every candidate again, one at a time.
    ptxas = Path(torch.__file__).parent / "bin" / "ptxas"
    if ptxas.exists():
        os.environ.setdefault("TRITON_PTXAS_PATH", str(ptxas))
    return cuda_graph.prepare(case, mode="max-autotune-no-cudagraphs")
