"""Writes a .pte in which each method is one call of the delegate. ExecuTorch stores it once."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from executorch import exir
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram

from envoi._core import FormatError
from envoi._program import Program
from envoi._writing import replacing
from envoi.executorch import EnvoiBackend
from envoi.executorch._named_data import mark_sharing
from envoi.language._settings import LanguageSettings, read_settings
from envoi.language._tracing import Example, LanguageStep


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


def _export(module: torch.nn.Module, examples: Sequence[Example]) -> ExportedProgram:
    inputs, dynamic = zip(*examples, strict=True)
    return torch.export.export(module, inputs, dynamic_shapes=(dynamic,))


def _call_of(
    blob: bytes, method: str, examples: Sequence[Example], result: tuple[int, ...]
) -> ExportedProgram:
    """`forward` has a state of its own. The methods that name themselves share theirs."""
    specs, store = [CompileSpec("device", b"auto")], NamedDataStore()
    if method != "forward":
        specs.append(CompileSpec("method", method.encode()))
        mark_sharing(store)
    delegate = LoweredBackendModule(
        exir.to_edge(_export(_Shape(result), examples)).exported_program(),
        EnvoiBackend.__name__,
        blob,
        specs,
        store.get_named_data_store_output(),
    )
    return _export(_Call(delegate), examples)


def save_pte(
    program: Program,
    step: LanguageStep,
    exported: Mapping[str, ExportedProgram],
    path: Path,
    llm_runner: bool,
) -> None:
    """If that fails, a file already at `path` stays as it was."""
    blob, calls, metadata = program._core.to_bytes(), {}, None
    for name, module in step.methods().items():
        examples = list(module.examples())
        result = tuple(exported[name].graph.output_node().args[0][-1].meta["val"].shape)
        if llm_runner:
            # The program stays the same, since the delegate adds leading axes of size 1.
            positions, axes = examples[1]
            examples[1] = (positions[0], {0: axes[1]})
            result = (1, *result)
            settings = read_settings(program._core, LanguageSettings)
            assert settings is not None
            metadata = _runner_metadata(settings, result[-1])
        calls[name] = _call_of(blob, name, examples, result)
    manager = exir.to_edge(calls, constant_methods=metadata).to_executorch()
    try:
        with replacing(path) as draft, draft.open("wb") as file:
            manager.write_to_file(file)
    except OSError as error:
        raise FormatError(f"cannot write '{path}': {error.strerror}") from error
