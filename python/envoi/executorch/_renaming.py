"""Moves operators that ExecuTorch would refuse to a namespace of ours, which it does not check.

It takes an aten operator only if that is Core ATen or has a decomposition, even one that a
partitioner asks for. `linalg_solve_triangular` and `searchsorted` have neither.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from envoi._lowering.registry import RENAMED_ATEN

_LIBRARY = torch.library.Library(RENAMED_ATEN, "FRAGMENT")


@functools.cache
def _renamed(op: torch._ops.OpOverload) -> Any:
    name = _LIBRARY.define(str(op._schema).removeprefix("aten::"))
    _LIBRARY.impl(name, op, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"{RENAMED_ATEN}::{name}", lambda *a, **k: op(*a, **k), lib=_LIBRARY
    )
    packet = getattr(getattr(torch.ops, RENAMED_ATEN), op.overloadpacket.__name__)
    return getattr(packet, op._overloadname)


def rename_operators(program: ExportedProgram, is_chosen: Callable[[Node], bool]) -> None:
    """It changes the program in place, to one that computes the same."""
    for module in program.graph_module.modules():
        if not isinstance(module, GraphModule):
            continue
        chosen = [node for node in module.graph.nodes if is_chosen(node)]
        for node in chosen:
            node.target = _renamed(node.target)
        if chosen:
            module.recompile()
