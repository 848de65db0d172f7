"""OpenVINO's CPU plugin, tuned for latency and held to float32 unless a precision is set."""

import sys

from benchmarks import exports
from benchmarks.case import Call, Case

DEVICES = ("cpu",)


def prepare(case: Case) -> Call:
    # Without this module, OpenVINO sends no usage reports.
    sys.modules["openvino_telemetry"] = None
    import openvino

    settings = {"INFERENCE_NUM_THREADS": case.threads, "PERFORMANCE_HINT": "LATENCY"}
    # By itself, it takes bfloat16 wherever the processor has that.
    if case.precision is None:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    model = openvino.Core().compile_model(exports.onnx_file(case), "CPU", settings)
    request = model.create_infer_request()
    return case.bind(
        lambda *inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0],
        [x.numpy() for x in case.inputs()],
    )
