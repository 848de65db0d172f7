"""Calls `torch.export` on a module, and makes up for what it would silently get wrong."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch._decomp import decompositions
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from envoi._core import UnsupportedError

aten = torch.ops.aten

_CONVERSIONS = (aten.alias, aten.contiguous, aten.detach, aten.to, aten.type_as)


def trace(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
) -> ExportedProgram:
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):
        # It knows the examples by identity, which the next step may change.
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    args, kwargs = _without_repeats(module, (args, kwargs))
    assignments = _Assignments()
    with (
        module.register_forward_pre_hook(assignments.before, prepend=True),
        module.register_forward_hook(assignments.after),
        _with_lstm_mended(),
    ):
        program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)
    assignments.add_to(program)
    return program


@contextlib.contextmanager
def _with_lstm_mended() -> Iterator[None]:
    """Before 2.14, torch may trace an LSTM's final state with an axis too many."""
    original = decompositions.one_layer_lstm

    def mended(x: Any, first: Any, *args: Any, **kwargs: Any) -> Any:
        outputs, last = original(x, first, *args, **kwargs)
        return outputs, tuple(new.view_as(old) for new, old in zip(last, first, strict=True))

    decompositions.one_layer_lstm = mended if torch.__version__ < "2.14" else original
    try:
        yield
    finally:
        decompositions.one_layer_lstm = original


def _own_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its buffers and plain attributes. One with a history is computed from parameters."""
    attributes = {**vars(module), **module._buffers}.items()
    return {name: x for name, x in attributes if isinstance(x, torch.Tensor) and not x.grad_fn}


def _without_repeats(module: torch.nn.Module, examples: Any) -> Any:
    """Given one tensor for two inputs, torch would trace a graph that reads only one of them."""
    leaves, structure = pytree.tree_flatten(examples)
    held = (x for part in module.modules() for x in _own_tensors(part).values())
    seen = {id(tensor) for tensor in (*module.parameters(), *held)}
    repeats = False
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and id(leaf) in seen:
            leaves[position], repeats = leaf.detach().clone(), True
        seen.add(id(leaf))
    return pytree.tree_unflatten(leaves, structure) if repeats else examples


def _place(tensor: torch.Tensor) -> Any:
    if tensor.layout != torch.strided:
        return None
    return tensor.untyped_storage()._cdata, tensor.shape, tensor.stride()


class _Assignments:
    """Finds `self.state = new`, which torch keeps only for a buffer of the outermost module."""

    def __init__(self) -> None:
        self._held: list[tuple[str, torch.nn.Module, str, torch.Tensor, Any]] = []
        self._assigned: list[str] = []

    def before(self, root: torch.nn.Module, args: Any) -> None:
        self._held = [
            (f"{path}.{name}".lstrip("."), module, name, tensor, _place(tensor))
            for path, module in root.named_modules()
            for name, tensor in _own_tensors(module).items()
        ]

    def after(self, root: torch.nn.Module, args: Any, result: Any) -> None:
        """Ends the graph with a node for each assignment, which pairs its two tensors."""
        self._assigned = []
        for path, module, name, old, place in self._held:
            if _place(old) != place:
                raise UnsupportedError(
                    f"the model changes the memory or the shape of {path} in place; "
                    "give it new values with `copy_`"
                )
            new = getattr(module, name, None)
            if new is not old and isinstance(new, torch.Tensor):
                mark = aten.type_as.default(new, old)
                # torch warns of an assigned attribute, and fails on a buffer that holds an input.
                setattr(module, name, mark if name in module._buffers else old)
                self._assigned.append(path)

    def add_to(self, program: ExportedProgram) -> None:
        """Replaces those nodes by copies into the old tensors, which thereby become state."""
        if not self._assigned:
            return
        graph = program.graph
        marks = graph.find_nodes(op="call_function", target=aten.type_as.default)
        marks = marks[-len(self._assigned) :]
        # torch's own copies come one after another, which is wrong for a swap.
        for node in graph.find_nodes(op="call_function", target=aten.copy_.default):
            if node > marks[0]:
                graph.erase_node(node)
        pairs = []
        for mark in marks:
            pairs.append(mark.args)
            mark.replace_all_uses_with(mark.args[0])
            graph.erase_node(mark)
        sources = {new for new, _ in pairs}
        updates = {}
        for path, (new, old) in zip(self._assigned, pairs, strict=True):
            if (old.users or old in sources) and not _is_converted(new, old):
                _require_same_type(path, new.meta["val"], old.meta["val"])
                updates[old] = new
        _assign_last(graph, updates)
        _rename_results(program)
        program.graph_module.recompile()


def _is_converted(new: Node, old: Node) -> bool:
    """As by `self.table = self.table.to(x)`, which gives the same on every call."""
    while getattr(new.target, "overloadpacket", None) in _CONVERSIONS:
        new = new.args[0]
    return new is old


def _require_same_type(path: str, new: torch.Tensor, old: torch.Tensor) -> None:
    types = [f"{x.dtype}{list(x.shape)}" for x in (old, new)]
    if types[0] != types[1]:
        raise UnsupportedError(
            f"the model replaces {path}, a {types[0]}, by a {types[1]}; "
            "state must keep its shape and dtype"
        )


def _assign_last(graph: torch.fx.Graph, updates: Mapping[Node, Node]) -> None:
    """The results and the new values may be views of old ones, so they are copied first."""
    output = graph.output_node()

    def call(op: Any, *operands: Node) -> Node:
        node = graph.call_function(op, operands)
        node.meta["val"] = op(*(operand.meta["val"] for operand in operands))
        return node

    old_memory = {old.meta["val"].untyped_storage()._cdata for old in updates}

    def apart(node: Node) -> Node:
        example = node.meta.get("val")
        if isinstance(example, torch.Tensor) and example.untyped_storage()._cdata in old_memory:
            return call(aten.clone.default, node)
        return node

    with graph.inserting_before(output), torch.no_grad():
        output.args = torch.fx.node.map_arg(output.args, apart)
        for old, new in [(old, apart(new)) for old, new in updates.items()]:
            call(aten.copy_.default, old, new)


def _rename_results(program: ExportedProgram) -> None:
    results = program.graph.output_node().args[0]
    for result, spec in zip(results, program.graph_signature.output_specs, strict=True):
        if isinstance(result, Node):
            spec.arg = dataclasses.replace(spec.arg, name=result.name)
