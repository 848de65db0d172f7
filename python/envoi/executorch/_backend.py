"""Turns each partition into the blob that the C++ backend loads."""

from collections.abc import Set

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram
from torch.fx import GraphModule

from envoi._lowering.program import lower
from envoi._lowering.weights import external_weights
from envoi.executorch._named_data import NamedWeights, shared_memories
from envoi.executorch._shared_buffers import require_shareable
from envoi.executorch._specs import read_shared_buffers


class EnvoiBackend(BackendDetails):  # type: ignore[misc]
    """ExecuTorch finds it by its name, which is also the backend's name in a .pte file."""

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        """The blob is a .envoi file, and so is the same for every device."""
        results = EnvoiBackend.preprocess_multimethod({"": [edge_program]}, {"": [compile_specs]})
        return results[""][0]

    @classmethod
    def preprocess_multimethod(
        cls,
        edge_programs: dict[str, list[ExportedProgram]],
        compile_specs: dict[str, list[list[CompileSpec]]],
    ) -> dict[str, list[PreprocessResult]]:
        """A weight that several partitions have is stored once."""
        methods = {
            method: list(zip(parts, map(read_shared_buffers, compile_specs[method]), strict=True))
            for method, parts in edge_programs.items()
        }
        require_shareable(methods)
        memories = shared_memories([part for parts in edge_programs.values() for part in parts])
        return {
            method: [_preprocess(part, memories, buffers) for part, buffers in parts]
            for method, parts in methods.items()
        }


def _preprocess(
    partition: ExportedProgram, memories: Set[int], shared_buffers: Set[str]
) -> PreprocessResult:
    named = NamedWeights(partition, memories)
    with external_weights(named.make_key):
        program = lower({"forward": partition}, shared_buffers=shared_buffers)
    return PreprocessResult(
        program.to_bytes(),
        debug_handle_map=_debug_handle_map(partition),
        data_store_output=named.stored(program.external_keys(), bool(shared_buffers)),
    )


def _debug_handle_map(partition: ExportedProgram) -> dict[str, tuple[int]]:
    """The Inspector looks for these keys in the names that events.cpp gives to events."""
    modules = [x for x in partition.graph_module.modules() if isinstance(x, GraphModule)]
    handles = (node.meta.get("debug_handle") for module in modules for node in module.graph.nodes)
    return {f"[node {handle}]": (handle,) for handle in handles if handle is not None}
