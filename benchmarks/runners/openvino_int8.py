"""OpenVINO, quantized by NNCF and tuned for latency. It is for `python -m benchmarks.int8`."""

from benchmarks import exports
from benchmarks.case import Call, Case
from benchmarks.int8 import peers

DEVICES = ()


def prepare(case: Case) -> Call:
    openvino = peers.import_openvino()
    path = case.file(".int8.xml")
    if not path.exists():
        onnx, batches = exports.onnx_file(case), peers.calibration(case)
        quantized = peers.with_nncf(onnx, batches, transformer=peers.is_transformer(case))
        openvino.save_model(quantized, path, compress_to_fp16=False)
    settings = {"INFERENCE_NUM_THREADS": case.threads, "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return case.bind(
        lambda *inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0],
        [x.numpy() for x in case.inputs()],
    )
