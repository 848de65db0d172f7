"""Quantizes a model as each peer's manual says, on the same batches as Envoi."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import models
from benchmarks.case import Case

CALIBRATION_BATCHES = 8


def calibration(case: Case) -> list[models.Inputs]:
    """Random inputs like the case's, which are not among them."""
    batch = case.batch
    _, inputs = models.build(case.model, batch * (1 + CALIBRATION_BATCHES), small=case.small)
    return list(zip(*(x[batch:].split(batch) for x in inputs), strict=True))


def is_transformer(case: Case) -> bool:
    return case.model not in ("mobilenetv2", "resnet50")


def import_openvino() -> Any:
    # Without this module, neither OpenVINO nor NNCF sends usage reports.
    sys.modules["openvino_telemetry"] = None
    import openvino

    return openvino


def with_nncf(onnx: Path, batches: Sequence[models.Inputs], *, transformer: bool) -> Any:
    """An OpenVINO model. For a transformer, NNCF also applies SmoothQuant."""
    openvino = import_openvino()
    import nncf

    return nncf.quantize(
        openvino.Core().read_model(onnx),
        nncf.Dataset([[x.numpy() for x in batch] for batch in batches]),
        subset_size=len(batches),
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
    )


def with_onnxruntime(
    onnx: Path, target: Path, batches: Sequence[models.Inputs], *, transformer: bool
) -> None:
    """It advises dynamic quantization for transformers, and static for convolutional networks."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx as onnx_format
    from onnxruntime import quantization

    model = onnx_format.load(onnx)
    # The quantizer transposes some weights, and would then trip over their recorded shapes.
    del model.graph.value_info[:]
    if transformer:
        quantization.quantize_dynamic(model, target, op_types_to_quantize=["MatMul"])
        return
    names = [argument.name for argument in model.graph.input]
    feeds = iter({n: x.numpy() for n, x in zip(names, batch, strict=True)} for batch in batches)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Any:
            return next(feeds, None)

    # Unsigned activations are its faster choice on x86.
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        model, target, Reader(), per_channel=True, activation_type=unsigned
    )
