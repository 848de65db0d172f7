"""How the nodes of an fx graph use each other's tensors."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from envoi._lowering.aliasing import is_in_place
from envoi._lowering.registry import aten_op

_ARITHMETIC_TAGS = {torch.Tag.pointwise, torch.Tag.reduction}


def _name_of(node: Node) -> str:
    op = aten_op(node.target)
    return op.overloadpacket.__name__ if isinstance(op, torch._ops.OpOverload) else ""


def reads_elements(user: Node, operand: Node) -> bool:
    """Some operators take only the shape or the dtype of an operand."""
    name = _name_of(user)
    if name.startswith("new_") or name.endswith("_like"):
        return operand in user.args[1:]
    return not name.endswith("_as") or user.args[0] is operand


def readers_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each node, the users through which its elements reach the outputs."""
    is_needed: dict[Node, bool] = {}
    readers = {}
    for node in reversed(nodes):
        readers[node] = [
            user for user in node.users if is_needed.get(user, True) and reads_elements(user, node)
        ]
        gives_tensors = isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
        is_needed[node] = gives_tensors and (bool(readers[node]) or is_in_place(node))
    return readers


def is_arithmetic(node: Node) -> bool:
    op = aten_op(node.target)
    return op is not torch.ops.aten.clone.default and not _ARITHMETIC_TAGS.isdisjoint(op.tags)


def is_same_call(node: Node, operand: Node) -> bool:
    """Whether both come from one call of a function that torch defines in Python."""
    call = node.meta.get("torch_fn", ("", ""))
    return bool(call[1].startswith("function.") and call == operand.meta.get("torch_fn"))
