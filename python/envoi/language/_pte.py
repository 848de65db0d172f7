"""Writes a .pte whose one method is one call of the delegate."""

from pathlib import Path
from typing import Any

import torch
from executorch import exir
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from envoi._core import FormatError
from envoi._program import Program
from envoi._writing import replacing
from envoi.executorch import EnvoiBackend
from envoi.language._tracing import LanguageStep


class _Shape(torch.nn.Module):  # type: ignore[misc]
    """All that ExecuTorch must know of the model, whose graph would take it minutes to convert."""

    def __init__(self, result: torch.Tensor) -> None:
        super().__init__()
        self.shape, self.dtype = tuple(result.shape), result.dtype

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
        return (torch.zeros(self.shape, dtype=self.dtype),)


class _Call(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, delegate: LoweredBackendModule) -> None:
        super().__init__()
        self.delegate = delegate

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.delegate(*inputs)


def save_pte(program: Program, step: LanguageStep, exported: ExportedProgram, path: Path) -> None:
    """If that fails, a file already at `path` stays as it was."""
    inputs, dynamic = zip(*step.examples(), strict=True)

    def to_edge(module: torch.nn.Module) -> Any:
        return exir.to_edge(torch.export.export(module, inputs, dynamic_shapes=(dynamic,)))

    logits = exported.graph.output_node().args[0][-1].meta["val"]
    delegate = LoweredBackendModule(
        to_edge(_Shape(logits)).exported_program(),
        EnvoiBackend.__name__,
        program._core.to_bytes(),
        [CompileSpec("device", b"auto")],
    )
    manager = to_edge(_Call(delegate)).to_executorch()
    try:
        with replacing(path) as draft, draft.open("wb") as file:
            manager.write_to_file(file)
    except OSError as error:
        raise FormatError(f"cannot write '{path}': {error.strerror}") from error
