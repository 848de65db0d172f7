"""Times lowering beside torch.export, and measures its memory: `python -m benchmarks.lowering`."""

import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import BertConfig, BertModel

import envoi
from benchmarks import models


def _timed(function: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    start = time.process_time()
    result = function(*args)
    return result, time.process_time() - start


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def _report(name: str, module: torch.nn.Module, inputs: models.Inputs) -> None:
    exported, export_time = _timed(torch.export.export, module, inputs)
    _, lowering_time = _timed(envoi.export, exported)
    print(f"| {name} | {len(exported.graph.nodes)} | {export_time:.2f} | {lowering_time:.2f} |")


def main() -> None:
    # The first export imports much of torch.
    envoi.export(*models.build("minilm", small=True))

    module, inputs = models.build("bert_base")
    exported, before = torch.export.export(module, inputs), _peak_bytes()
    envoi.export(exported)
    copies = (_peak_bytes() - before) / sum(weight.nbytes for weight in module.parameters())
    print(f"Lowering bert_base raises the peak memory by {copies:.2f} times its weights.\n")

    print("| Model | Nodes | torch.export (CPU s) | Lowering (CPU s) |\n|---|---|---|---|")
    for name in models.NAMES[:-1]:
        _report(name, *models.build(name))
    for layers in (12, 120):
        config = BertConfig(hidden_size=48, intermediate_size=96, num_hidden_layers=layers)
        _report(
            f"a narrow BERT of {layers} layers",
            models.TextEncoder(BertModel(config)).eval(),
            inputs,
        )


if __name__ == "__main__":
    main()
