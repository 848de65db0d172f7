"""The exported forms of a model that several runners share."""

from pathlib import Path

import torch

from benchmarks.case import Case


def onnx_file(case: Case) -> Path:
    path = case.file(".onnx")
    if not path.exists():
        torch.onnx.export(
            case.module(),
            case.inputs(),
            path,
            dynamic_shapes=case.dynamic_shapes(),
            external_data=False,
            verbose=False,
        )
    return path


def envoi_file(case: Case) -> Path:
    import envoi

    path = case.file(".envoi")
    if not path.exists():
        shapes = case.dynamic_shapes()
        envoi.export(case.module("cpu"), case.inputs("cpu"), dynamic_shapes=shapes).save(path)
    return path
