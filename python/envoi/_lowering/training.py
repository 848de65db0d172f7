"""Warns of a module that is exported in training mode by oversight."""

import warnings

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from envoi._lowering.registry import named_arguments


def _layer_in_training(node: Node) -> str | None:
    if not isinstance(node.target, torch._ops.OpOverload):
        return None
    name, arguments = node.target._schema.name, named_arguments(node)
    if "batch_norm" in name:
        keeps_statistics = arguments.get("running_mean") is not None
        return "batch norm" if arguments.get("training") and keeps_statistics else None
    # Attention and recurrent layers have dropout inside them.
    rate = arguments.get("p" if "dropout" in name else "dropout_p") or arguments.get("dropout")
    return "dropout" if rate and arguments.get("train", True) else None


def warn_of_training(module: torch.nn.Module, program: ExportedProgram, stacklevel: int) -> None:
    """The graph tells what the module's parts cannot: `F.dropout(x, training=self.training)`."""
    if not any(part.training for part in module.modules()):
        return
    graphs = (m.graph for m in program.graph_module.modules() if isinstance(m, GraphModule))
    layers = {_layer_in_training(node) for graph in graphs for node in graph.nodes}
    if names := sorted(filter(None, layers)):
        warnings.warn(
            f"the module is in training mode, so the program will run {' and '.join(names)} as in "
            "training; call module.eval() before exporting it for inference",
            stacklevel=stacklevel + 1,
        )
