"""Tells whether two traces of one module compute the same, by comparing their nodes."""

import operator
from collections.abc import Hashable, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from envoi._lowering.size_questions import Point
from envoi._lowering.symbolic import expression_of

_NUMBERS = (torch.SymBool, torch.SymFloat, torch.SymInt)


def is_same_program(first: ExportedProgram, second: ExportedProgram, point: Point) -> bool:
    """For calls in which the symbols of the point have its values."""
    return first.call_spec == second.call_spec and _outline(first, point) == _outline(second, point)


def _outline(program: ExportedProgram, point: Point) -> list[Hashable]:
    placeholders = program.graph.find_nodes(op="placeholder")
    inputs: dict[Node, Hashable] = {}
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        constant = program.constants.get(spec.target)
        inputs[node] = (spec.target or node.name, _contents(constant))
    return _steps(program.graph_module, inputs, point)


def _contents(constant: Any) -> Hashable:
    """Each trace makes its own tensors of the literals in the model's code."""
    if not isinstance(constant, torch.Tensor):
        return None
    if type(constant) is not torch.Tensor or constant.layout != torch.strided or constant.is_meta:
        return id(constant)
    dense = constant.detach().cpu().resolve_conj().resolve_neg().contiguous()
    data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().tobytes()
    return constant.dtype, tuple(constant.shape), data


def _steps(module: GraphModule, inputs: Mapping[Node, Hashable], point: Point) -> list[Hashable]:
    """Arithmetic on sizes is written out where it is used, so that what is unused drops out."""
    names: dict[Node, _Name] = {}
    steps: list[Hashable] = []
    for node in module.graph.nodes:
        arguments = repr(map_arg((node.args, node.kwargs), names.__getitem__))
        example = node.meta.get("val")
        if _is_about_sizes(node):
            is_size = isinstance(example, torch.SymInt)
            names[node] = _Name(_size_at(example, point) if is_size else (node.target, arguments))
        elif _changes_nothing(node, point):
            names[node] = names[node.args[0]]
        else:
            names[node] = _Name(f"%{len(steps)}")
            if node.op == "placeholder":
                steps.append(inputs.get(node))
            elif node.op == "get_attr":
                steps.append(_attribute(operator.attrgetter(node.target)(module), point))
            else:
                steps.append((node.target, arguments))
    return steps


def _attribute(value: Any, point: Point) -> Hashable:
    return tuple(_steps(value, {}, point)) if isinstance(value, GraphModule) else _contents(value)


def _size_at(size: Any, point: Point) -> Any:
    return sympy.sympify(expression_of(size)).xreplace(point)


def _is_about_sizes(node: Node) -> bool:
    reads_data = torch.Tag.data_dependent_output in getattr(node.target, "tags", ())
    is_number = isinstance(node.meta.get("val"), _NUMBERS)
    return node.op == "call_function" and is_number and not reads_data


def _changes_nothing(node: Node, point: Point) -> bool:
    """Models often expand a tensor to the batch only `if` that is larger than 1."""
    if node.target is not torch.ops.aten.expand.default:
        return False
    shapes = (x.meta["val"].shape for x in (node.args[0], node))
    before, after = ([_size_at(size, point) for size in shape] for shape in shapes)
    return before == after


class _Name(str):
    """Has no quotes, so it is unlike any argument that is a string."""

    def __repr__(self) -> str:
        return str(self)
