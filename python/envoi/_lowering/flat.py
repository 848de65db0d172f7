"""Makes an ExportedProgram of an fx graph of aten operators that torch.export did not make."""

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymBoolArgument,
    SymFloatArgument,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node

_NUMBERS = {
    torch.SymBool: SymBoolArgument,
    torch.SymFloat: SymFloatArgument,
    torch.SymInt: SymIntArgument,
}


class _Unchecked(ExportedProgram):  # type: ignore[misc]
    def validate(self) -> None:
        """torch's rules forbid what the lowering accepts, such as a tensor in an attribute."""


def flat_program(root: GraphModule, graph: Graph, whole: ExportedProgram | None) -> ExportedProgram:
    """Its arguments and results are flat, and it changes none of its inputs.

    If the graph is a part of the program `whole`, it has the same placeholders and weights.
    Otherwise each placeholder is an argument.
    """
    results = graph.output_node().args[0]
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, _argument(node), None) for node in results]
    if whole is not None:
        signature = ExportGraphSignature(whole.graph_signature.input_specs, outputs)
        ranges, constants = whole.range_constraints, whole.constants
        return _Unchecked(root, graph, signature, whole.state_dict, ranges, [], None, constants)
    placeholders = graph.find_nodes(op="placeholder")
    inputs = [InputSpec(InputKind.USER_INPUT, _argument(node), None) for node in placeholders]
    return _Unchecked(root, graph, ExportGraphSignature(inputs, outputs), {}, {}, [])


def _argument(node: Node) -> object:
    return _NUMBERS.get(type(node.meta["val"]), TensorArgument)(node.name)
