"""ONNX Runtime, with its own quantizer. It is for `python -m benchmarks.int8`."""

from benchmarks import exports
from benchmarks.case import Call, Case
from benchmarks.int8 import peers
from benchmarks.runners import onnxruntime

DEVICES = ()


def prepare(case: Case) -> Call:
    path = case.file(".int8.onnx")
    if not path.exists():
        onnx, batches = exports.onnx_file(case), peers.calibration(case)
        peers.with_onnxruntime(onnx, path, batches, transformer=peers.is_transformer(case))
    return onnxruntime.load(case, path)
