"""ONNX Runtime's CPU provider, with all of its graph optimizations."""

import os
from pathlib import Path

from benchmarks import exports
from benchmarks.case import Call, Case

DEVICES = ("cpu",)


def prepare(case: Case) -> Call:
    return load(case, exports.onnx_file(case))


def load(case: Case, path: Path) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = case.threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [argument.name for argument in session.get_inputs()]
    return case.bind(
        lambda *inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0],
        [x.numpy() for x in case.inputs()],
    )
