"""Tells whether a node can be lowered, by lowering it alone. No weight is touched."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from envoi._core import GraphError
from envoi._lowering.aliasing import Aliases
from envoi._lowering.interpreter import Interpreter
from envoi._lowering.ops.random import declare_random_state
from envoi._lowering.registry import aten_op
from envoi._lowering.symbolic import Sizes
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Builder, as_number

_NUMBER_TYPES = {
    torch.SymInt: torch.int64,
    torch.SymFloat: torch.float64,
    torch.SymBool: torch.bool,
}
_FRAME = re.compile(
    r'File "(?P<file>[^"]+)", line (?P<line>\d+), in .*(?:\n +(?!File ")(?P<code>.+))?'
)


@dataclass(frozen=True)
class UnsupportedNode:
    """A node that Envoi cannot run."""

    operator: str
    reason: str
    #: The line of the model that made the node, where torch recorded one.
    source: str | None

    def __str__(self) -> str:
        place = f"\n    at {self.source}" if self.source else ""
        return f"{self.operator}: {self.reason}{place}"


def describe(node: Node, reason: str) -> UnsupportedNode:
    frames = list(_FRAME.finditer(node.meta.get("stack_trace") or ""))
    outside_torch = [
        frame for frame in frames if not frame["file"].startswith(torch.__path__[0] + "/")
    ]
    source = None
    if frames:
        frame = (outside_torch or frames)[-1]
        source = f"{frame['file']}:{frame['line']}" + (
            f": {frame['code']}" if frame["code"] else ""
        )
    target = aten_op(node.target)
    name = str(target) if hasattr(target, "_schema") else getattr(target, "__name__", str(target))
    return UnsupportedNode(name, reason, source)


def declare_input(sizes: Sizes, example: Any) -> Any:
    """Adds the graph inputs that stand for an example value."""
    if isinstance(example, list | tuple):
        return [declare_input(sizes, item) for item in example]
    if isinstance(example, torch.Tensor):
        if example.layout != torch.strided or example.is_nested:
            raise Unsupported("only dense tensors are supported")
        shape = [sizes.declare(size) for size in example.shape]
        return sizes.builder.input(example.dtype, shape)
    if type(example) in _NUMBER_TYPES:
        return as_number(sizes.builder.input(_NUMBER_TYPES[type(example)], []))
    return example


def why_unsupported(node: Node) -> UnsupportedNode | None:
    sizes = Sizes(Builder())
    interpreter = Interpreter(sizes, Aliases(torch.fx.Graph()))
    try:
        declare_random_state(sizes.builder)
        operands = [
            getattr(node.graph.owning_module, operand.target)
            if operand.op == "get_attr" and not isinstance(operand.meta.get("val"), torch.Tensor)
            else declare_input(sizes, operand.meta.get("val"))
            for operand in node.all_input_nodes
        ]
        for operand, value in zip(node.all_input_nodes, operands, strict=True):
            interpreter.define(operand, value)
        interpreter.evaluate(node)
    except (Unsupported, GraphError) as error:
        return describe(node, str(error))
    return None
