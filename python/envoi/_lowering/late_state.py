"""Refuses state that a module creates in its first call, as in `if self.hidden is None`.

A program would repeat that first call for ever. But most tensors that a module comes to hold are
tables or are kept for inspection, so a trace of two calls has to tell which kind they are.
"""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from envoi._core import UnsupportedError
from envoi._lowering.aliasing import Aliases, is_in_place
from envoi._lowering.attributes import Slot, Snapshot, held_tensors
from envoi._lowering.uses import reads_elements

# Any node would do that takes a tensor and a text. This graph is never run.
_MARK = torch.ops.aten._assert_async.msg


def refuse_late_state(
    module: torch.nn.Module, created: Collection[Slot], export: Callable[[], ExportedProgram]
) -> None:
    """`created` are the slots that the first call fills."""
    snapshot = Snapshot(module)
    paths = {f"the state {slot.path}": slot.path for slot in created}
    replaced: set[str] = set()

    def call_again(root: torch.nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
        first = {slot: x for slot, x in held_tensors(root).items() if slot in created}
        for slot, tensor in first.items():
            _MARK(tensor, f"the state {slot.path}")
        # With inputs of its own, the second call reads the first one's only through the module.
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.empty_like, (args, kwargs))
        result = root.forward(*args, **kwargs)
        second = held_tensors(root)
        replaced.update(slot.path for slot in first if second.get(slot) is not first[slot])
        return result

    try:
        with module.register_forward_hook(call_again, with_kwargs=True):
            program = export()
    finally:
        for slot in created:
            snapshot.restore(slot)
    aliases = Aliases(program.graph)
    marks = [node for node in aliases.nodes if node.target is _MARK and node.args[1] in paths]
    if not marks:
        return
    second_call = aliases.nodes[aliases.nodes.index(marks[-1]) + 1 :]
    read = {aliases.root(operand) for node in second_call for operand in _read_by(node)}
    read.update(map(aliases.root, program.graph.output_node().all_input_nodes))
    varying = _varying(program, aliases)
    varying.update(aliases.root(node) for node in second_call if is_in_place(node))
    for mark in marks:
        root, path = aliases.root(mark.args[0]), paths[mark.args[1]]
        if root in read and (root in varying or path in replaced):
            raise UnsupportedError(
                f"the model creates {path} in its first call and reads it in the next; state must "
                "exist before the export, so register a buffer with its first value"
            )


def _read_by(node: Node) -> list[Node]:
    return [operand for operand in node.all_input_nodes if reads_elements(node, operand)]


def _varying(program: ExportedProgram, aliases: Aliases) -> set[Node]:
    """The tensors that may differ from call to call, unlike a table that follows from sizes."""
    inputs = program.graph_signature.user_inputs
    varying = {node for node in program.graph.find_nodes(op="placeholder") if node.name in inputs}
    for node in aliases.nodes:
        if any(aliases.root(operand) in varying for operand in _read_by(node)):
            varying.add(aliases.root(node))
    return varying
