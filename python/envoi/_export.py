"""From a PyTorch module to a program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from envoi._core import InputError
from envoi._extras import require
from envoi._program import Program

if TYPE_CHECKING:
    import torch
    from torch.export import ExportedProgram


def export(
    module: torch.nn.Module | ExportedProgram | Mapping[str, ExportedProgram],
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
) -> Program:
    """Lowers a module, for inputs like `args` and `kwargs`, to a program for any device.

    The arguments mean what they do to `torch.export.export`, whose result may be given instead.
    A mapping from names to such results makes a program with several methods, which share their
    weights and mutable buffers.

    Raises UnsupportedError, which lists every operator that Envoi cannot run.
    """
    require("export")
    # Importing envoi must not import torch.
    import torch

    from envoi._lowering.program import lower
    from envoi._lowering.tracing import trace

    if isinstance(module, torch.nn.Module):
        if args is None and kwargs is None:
            raise InputError("export needs example inputs for a module")
        return Program(lower({"forward": trace(module, args or (), kwargs, dynamic_shapes)}))
    methods = module if isinstance(module, Mapping) else {"forward": module}
    if not methods or not all(
        isinstance(m, torch.export.ExportedProgram) for m in methods.values()
    ):
        raise InputError(
            "export takes a torch.nn.Module, an ExportedProgram or a mapping from names to "
            f"ExportedPrograms, but got {type(module).__name__}"
        )
    if not (args is None and kwargs is None and dynamic_shapes is None):
        raise InputError("an ExportedProgram already has its example inputs and dynamic shapes")
    return Program(lower(methods))
