"""Finds the nodes that only compute a BlockMask's lists of blocks, which Envoi does not read.

torch computes them under vmap, even for a flex_attention without a mask. Leaving them out spares
the model torch's slow rewriting of vmap, which also fails on some score_mods.
"""

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten


def _is_source(node: Node) -> bool:
    is_vmap = getattr(node.target, "__module__", None) == "torch._functorch.predispatch"
    return is_vmap or str(node.target) == "envoi.block_list.default"


def _operands_read(node: Node) -> list[Node]:
    if node.target is not torch.ops.higher_order.flex_attention:
        return list(node.all_input_nodes)
    read: list[Node] = []
    torch.fx.node.map_arg((node.args[:4], node.args[5:]), read.append)
    return read


def _has_effect(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return node.op == "output" or isinstance(node.target, torch._ops.HigherOrderOperator)
    if schema.is_mutable:
        # The lists are written into zeros that vmap has made, and which have no storage.
        written = node.args[0]
        is_new = getattr(written, "target", None) is aten.new_zeros.default
        return not is_new or torch._C._has_storage(written.meta["val"])
    return not schema.returns and node.target is not aten._assert_tensor_metadata.default


def unread_block_lists(graph: Graph) -> set[Node]:
    """None of them, if the model needs the result of any vmap or list."""
    if not graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention):
        return set()
    found: set[Node] = set()
    for node in graph.nodes:
        if _is_source(node) or not found.isdisjoint(_operands_read(node)):
            found.add(node)
    return set() if any(map(_has_effect, found)) else found
