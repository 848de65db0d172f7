"""How the nodes of an fx graph use each other's tensors."""

from collections.abc import Sequence

import torch
from torch.fx import Node

from envoi._lowering.aliasing import is_in_place
from envoi._lowering.registry import aten_op

_ARITHMETIC_TAGS = {torch.Tag.pointwise, torch.Tag.reduction}


def shared_nodes(nodes: Sequence[Node]) -> set[Node]:
    """Those with several uses that lead to an output, and need more than a size or a type."""
    is_needed: dict[Node, bool] = {}
    shared = set()
    for node in reversed(nodes):
        uses = sum(is_needed.get(user, True) for user in node.users)
        if uses > 1:
            shared.add(node)
        gives_tensors = isinstance(node.meta.get("val"), torch.Tensor | list | tuple)
        is_needed[node] = gives_tensors and (uses > 0 or is_in_place(node))
    return shared


def is_arithmetic(node: Node) -> bool:
    op = aten_op(node.target)
    return op is not torch.ops.aten.clone.default and not _ARITHMETIC_TAGS.isdisjoint(op.tags)


def is_same_call(node: Node, operand: Node) -> bool:
    """Whether both come from one call of a function that torch defines in Python."""
    call = node.meta.get("torch_fn", ("", ""))
    return bool(call[1].startswith("function.") and call == operand.meta.get("torch_fn"))
