"""What a method takes for granted about the user's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.utils import _pytree as pytree

from envoi._core import UnsupportedError
from envoi._lowering.guards import assume, dynamic_sizes, expect, only_excludes_tiny_sizes
from envoi._lowering.saved_guards import saved_guards
from envoi._lowering.symbolic import Sizes
from envoi._lowering.value import Value


def require_distinct_examples(program: ExportedProgram) -> None:
    """Given one tensor twice, torch reads one of the two wherever the model reads either."""
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = list(zip(placeholders, program.graph_signature.input_specs, strict=True))
    inputs = [node for node, spec in specs if spec.kind == InputKind.USER_INPUT]
    examples = pytree.tree_leaves(program.example_inputs)
    if len(examples) != len(inputs):
        return
    tensors = {**program.state_dict, **program.constants}
    holders = {id(tensors[spec.target]): node for node, spec in specs if spec.target in tensors}
    for node, example in zip(inputs, examples, strict=True):
        if not isinstance(example, torch.Tensor):
            continue
        other = holders.setdefault(id(example), node)
        if other is not node and (other.users or node.users):
            raise UnsupportedError(
                f"torch.export was given one tensor as the example for both {other.name} and "
                f"{node.name}, so the graph reads only one of them; export again with a copy, "
                "such as `x.clone()`, or pass the module itself to envoi.export"
            )


def _is_from_torch(guard: Any) -> bool:
    """Whether one of torch's operators asked, and not the model's own code."""
    place = guard.sloc.framework_loc
    return str(getattr(place, "filename", place)).startswith(torch.__path__[0] + "/")


def input_examples(program: ExportedProgram) -> list[Any]:
    """Those of the user's inputs, as tracing saw them."""
    placeholders = program.graph.find_nodes(op="placeholder")
    specs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    return [node.meta.get("val") for node, spec in specs if spec.kind == InputKind.USER_INPUT]


def shape_environment(examples: Sequence[Any]) -> Any:
    """None if nothing about the examples is dynamic."""
    numbers = (size for example in examples for size in getattr(example, "shape", [example]))
    return next((n.node.shape_env for n in numbers if isinstance(n, torch.SymInt)), None)


def assumed_guards(program: ExportedProgram, examples: Sequence[Any]) -> list[sympy.Basic]:
    """What torch assumed, beyond their bounds, about the numbers that it was free to choose."""
    environment = shape_environment(examples)
    if environment is None:
        return []
    found = [
        (environment.replace(guard.expr), _is_from_torch(guard)) for guard in environment.guards
    ]
    if not environment.var_to_sources:
        found += [(guard, True) for guard in saved_guards(program, examples)]
    sizes = dynamic_sizes(program.graph.nodes) if found else ()
    return [
        guard
        for guard, may_be_about_layout in dict.fromkeys(found)
        if not (may_be_about_layout and only_excludes_tiny_sizes(guard, sizes))
    ]


def check_inputs(sizes: Sizes, program: ExportedProgram, inputs: Mapping[Node, Any]) -> None:
    """Adds the checks that the types of the graph's inputs do not make."""
    examples = [node.meta.get("val") for node in inputs]
    for (node, value), example in zip(inputs.items(), examples, strict=True):
        if isinstance(example, torch.Tensor):
            for axis, (size, traced) in enumerate(zip(value.shape, example.shape, strict=True)):
                if isinstance(traced, torch.SymInt):
                    expect(sizes, size, traced, f"axis {axis} of {node.name}")
        elif isinstance(value, Value) and isinstance(example, int | torch.SymInt):
            expect(sizes, value, example, node.name)
            low, high = sizes.declared_bounds(example)
            if low is not None:
                sizes.builder.require(value >= low, f"{node.name} must be at least {low}")
            if high is not None:
                sizes.builder.require(value <= high, f"{node.name} must be at most {high}")
    for guard in assumed_guards(program, examples):
        assume(sizes, guard, "the model")
