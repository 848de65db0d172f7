"""Turns each partition into the blob that the C++ backend loads."""

from collections.abc import Set

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from envoi._lowering.program import lower
from envoi._lowering.weights import external_weights
from envoi.executorch._named_data import NamedWeights, shared_memories


class EnvoiBackend(BackendDetails):  # type: ignore[misc]
    """ExecuTorch finds it by its name, which is also the backend's name in a .pte file."""

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        """The blob is a .envoi file, and so is the same for every device."""
        return _preprocess(edge_program, frozenset())

    @classmethod
    def preprocess_multimethod(
        cls,
        edge_programs: dict[str, list[ExportedProgram]],
        compile_specs: dict[str, list[list[CompileSpec]]],
    ) -> dict[str, list[PreprocessResult]]:
        """A weight that several partitions have is stored once."""
        shared = shared_memories([part for parts in edge_programs.values() for part in parts])
        return {
            method: [_preprocess(part, shared) for part in parts]
            for method, parts in edge_programs.items()
        }


def _preprocess(partition: ExportedProgram, shared: Set[int]) -> PreprocessResult:
    named = NamedWeights(partition, shared)
    with external_weights(named.make_key):
        program = lower({"forward": partition})
    return PreprocessResult(
        program.to_bytes(), data_store_output=named.stored(program.external_keys())
    )
