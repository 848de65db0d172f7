"""Turns one partition into the blob that the C++ backend loads."""

from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from envoi._lowering.program import lower


class EnvoiBackend(BackendDetails):  # type: ignore[misc]
    """ExecuTorch finds it by its name, which is also the backend's name in a .pte file."""

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        """The blob is a .envoi file, and so is the same for every device."""
        return PreprocessResult(lower({"forward": edge_program}).to_bytes())
