"""ExecuTorch's XNNPACK delegate, with its quantizer. It is for `python -m benchmarks.int8`."""

import torch

from benchmarks.case import Call, Case
from benchmarks.int8 import peers
from benchmarks.runners import xnnpack

DEVICES = ()


def prepare(case: Case) -> Call:
    path = case.file(".int8.xnnpack.pte")
    if not path.exists():
        xnnpack.save(_quantized(case), path)
    return xnnpack.load(case, path)


def _quantized(case: Case) -> torch.export.ExportedProgram:
    """As in ExecuTorch's examples: dynamic for transformers, and static for the others."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnnpack_quantizer.get_symmetric_quantization_config(
        is_per_channel=True, is_dynamic=peers.is_transformer(case)
    )
    quantizer = xnnpack_quantizer.XNNPACKQuantizer().set_global(config)
    if peers.is_transformer(case):
        # This step only serves static sums, and would turn BERT's indices into floats.
        quantizer.transform_for_annotation = lambda module: module
    prepared = prepare_pt2e(torch.export.export(case.module(), case.inputs()).module(), quantizer)
    for batch in peers.calibration(case):
        prepared(*batch)
    return torch.export.export(convert_pt2e(prepared), case.inputs())
