"""Writes a .pte whose `forward` is one call of the delegate."""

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
from envoi.language._settings import LanguageSettings, read_settings
from envoi.language._tracing import LanguageStep


class _Shape(torch.nn.Module):  # type: ignore[misc]
    """All that ExecuTorch must know of the model, whose graph would take it minutes to convert."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor]:
        return (torch.zeros(self.shape, dtype=torch.float32),)


class _Call(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, delegate: LoweredBackendModule) -> None:
        super().__init__()
        self.delegate = delegate

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.delegate(*inputs)


def _runner_metadata(settings: LanguageSettings, vocabulary: int) -> dict[str, Any]:
    """The methods that ExecuTorch's TextLLMRunner and optimum-executorch look for."""
    metadata = {
        "get_max_seq_len": settings.cache_length,
        "get_max_context_len": settings.cache_length,
        "get_max_batch_size": 1,
        "get_vocab_size": vocabulary,
        "get_bos_id": settings.start_token,
        "get_eos_id": settings.stop_tokens or None,
        "get_eos_ids": settings.stop_tokens or None,
        "use_kv_cache": True,
        "enable_dynamic_shape": True,
    }
    return {name: value for name, value in metadata.items() if value is not None}


def save_pte(
    program: Program, step: LanguageStep, exported: ExportedProgram, path: Path, llm_runner: bool
) -> None:
    """If that fails, a file already at `path` stays as it was."""
    examples = list(step.examples())
    logits = tuple(exported.graph.output_node().args[0][-1].meta["val"].shape)
    metadata = None
    if llm_runner:
        # The program stays the same, since the delegate adds leading axes of size 1.
        positions, axes = examples[1]
        examples[1] = (positions[0], {0: axes[1]})
        logits = (1, *logits)
        settings = read_settings(program._core, LanguageSettings)
        assert settings is not None
        metadata = _runner_metadata(settings, logits[-1])
    inputs, dynamic = zip(*examples, strict=True)

    def to_edge(module: torch.nn.Module, constants: dict[str, Any] | None = None) -> Any:
        exported = torch.export.export(module, inputs, dynamic_shapes=(dynamic,))
        return exir.to_edge(exported, constant_methods=constants)

    delegate = LoweredBackendModule(
        to_edge(_Shape(logits)).exported_program(),
        EnvoiBackend.__name__,
        program._core.to_bytes(),
        [CompileSpec("device", b"auto")],
    )
    manager = to_edge(_Call(delegate), metadata).to_executorch()
    try:
        with replacing(path) as draft, draft.open("wb") as file:
            manager.write_to_file(file)
    except OSError as error:
        raise FormatError(f"cannot write '{path}': {error.strerror}") from error
