"""Gives in-place operators and views their meaning in a graph of immutable values.

The example tensors that torch records on the nodes tell which of them share memory. A result
that shares an operand's memory is a view, and any other tensor is a root. A write through a view
becomes a new value of the root, and the other views are then taken again.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from envoi._lowering.block_lists import unread_block_lists
from envoi._lowering.ops.complex_numbers import as_pairs, from_pairs
from envoi._lowering.ops.scatter import write_slice, write_strided
from envoi._lowering.registry import aten_op, named_arguments
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Value

# These update their running statistics, although their schemas do not say so.
_HIDDEN_WRITERS = {
    "aten::batch_norm": "training",
    "aten::native_batch_norm": "training",
    "aten::instance_norm": "use_input_stats",
}
_DROPOUTS = {f"aten::{kind}dropout" for kind in ("", "alpha_", "feature_", "feature_alpha_")}


@functools.cache
def _written_arguments(target: Any) -> list[int]:
    if not isinstance(target, torch._ops.OpOverload) or torch.Tag.inplace_view in target.tags:
        return []
    arguments = enumerate(target._schema.arguments)
    return [
        at for at, argument in arguments if argument.alias_info and argument.alias_info.is_write
    ]


@functools.cache
def _may_give_views(target: Any) -> bool:
    """The examples of some other operators share memory, where their real results do not."""
    if not isinstance(target, torch._ops.OpOverload) or "unsafe" in target._schema.name:
        return True
    return any(result.alias_info for result in target._schema.returns) or target._can_decompose()


def is_in_place(node: Node) -> bool:
    return _written_arguments(aten_op(node.target)) == [0]


def _is_idle_dropout(node: Node) -> bool:
    """It returns its very operand, though torch 2.11 traces it as a copy."""
    target = aten_op(node.target)
    if not isinstance(target, torch._ops.OpOverload) or target._schema.name not in _DROPOUTS:
        return False
    arguments = named_arguments(node)
    return not arguments["train"] or arguments["p"] == 0


def _storage(example: Any) -> int | None:
    if isinstance(example, torch.Tensor) and torch._C._has_storage(example):
        return int(example.untyped_storage()._cdata)
    return None


def _wrapped_graph(node: Node) -> tuple[GraphModule, list[Any]] | None:
    """The body and the operands of a `no_grad` block, or of one that turns autocast off."""
    name = getattr(node.target, "__name__", None)
    if name == "wrap_with_set_grad_enabled":
        body, *operands = node.args[1:]
    elif name == "wrap_with_autocast" and not node.args[2]:
        body, *operands = node.args[4:]
    else:
        return None
    return operator.attrgetter(body.target)(node.graph.owning_module), operands


def _bodies(node: Node) -> list[GraphModule]:
    """The branches of a `cond`, or the like."""
    names = (operand.target for operand in node.all_input_nodes if operand.op == "get_attr")
    attributes = (operator.attrgetter(name)(node.graph.owning_module) for name in names)
    return [attribute for attribute in attributes if isinstance(attribute, GraphModule)]


class Aliases:
    """A graph's nodes in order, with blocks inlined, and the memory that they share."""

    def __init__(self, graph: torch.fx.Graph) -> None:
        # Nodes that are only another name for something else.
        self._same_as: dict[Node, Any] = {}
        self.nodes = list(self._inline(graph))
        # For each of a node's results, its root if it is a view.
        self._roots: dict[Node, list[Node | None]] = {}
        # The roots from which each view is taken.
        self.sources: dict[Node, list[Node]] = {}
        self.written: set[Node] = set()
        for node in self.nodes:
            self._record(node)

    def resolve(self, argument: Any) -> Any:
        return self._same_as.get(argument, argument) if isinstance(argument, Node) else argument

    def root(self, node: Node) -> Node:
        node = self.resolve(node)
        return self.sources.get(node, [node])[0]

    def needs_functionalizing(self) -> bool:
        """Whether the graph does something that only torch's own, slower, rewriting can follow."""
        return any(self._is_beyond_us(node) for node in self.nodes if node.op == "call_function")

    def _is_beyond_us(self, node: Node) -> bool:
        target = aten_op(node.target)
        if not isinstance(target, torch._ops.OpOverload):
            if getattr(target, "__name__", None) in ("wrap_with_autocast", "_add_batch_dim"):
                return True
            return any(Aliases(body.graph).needs_functionalizing() for body in _bodies(node))
        if flag := _HIDDEN_WRITERS.get(target._schema.name):
            arguments = named_arguments(node)
            return bool(arguments[flag]) and arguments["running_mean"] is not None
        if not is_in_place(node):
            return bool(_written_arguments(target))
        # A program that was saved and loaded has forgotten which examples shared memory.
        written = node.args[0]
        storage = _storage(node.meta.get("val"))
        return not isinstance(written, Node) or storage != _storage(written.meta.get("val"))

    def _inline(self, graph: torch.fx.Graph) -> Iterator[Node]:
        self._same_as.update(dict.fromkeys(unread_block_lists(graph)))
        for node in graph.nodes:
            if node in self._same_as or node.op == "output":
                continue
            if wrapped := _wrapped_graph(node):
                body, operands = wrapped
                inputs = body.graph.find_nodes(op="placeholder")
                self._same_as.update(zip(inputs, map(self.resolve, operands), strict=True))
                yield from self._inline(body.graph)
                results = body.graph.output_node().args[0]
                for user in node.users:
                    self._same_as[user] = self.resolve(results[user.args[1]])
                continue
            yield node
            if is_in_place(node) or _is_idle_dropout(node):
                self._same_as[node] = self.resolve(node.args[0])

    def _record(self, node: Node) -> None:
        if _is_idle_dropout(node):
            return
        if is_in_place(node):
            if isinstance(node.args[0], Node):
                self.written.add(self.root(node.args[0]))
            return
        if node.op == "call_function" and _may_give_views(aten_op(node.target)):
            self._roots[node] = self._find_roots(node)
            if roots := [root for root in self._roots[node] if root is not None]:
                self.sources[node] = roots

    def _find_roots(self, node: Node) -> list[Node | None]:
        """Only operands count, since separate inputs may have had examples in one storage."""
        if node.target is operator.getitem:
            roots = self._roots.get(self.resolve(node.args[0]), [])
            return [root for position, root in enumerate(roots) if position == node.args[1]]
        example = node.meta.get("val")
        if not isinstance(example, list | tuple):
            return [self._root_among(node.all_input_nodes, example)]
        first = node.args[0] if node.args else None
        if isinstance(first, list | tuple) and len(first) == len(example):
            # Such as `broadcast_tensors`, which gives a view of each operand.
            return [self._root_among([x], view) for x, view in zip(first, example, strict=True)]
        return [self._root_among(node.all_input_nodes, view) for view in example]

    def _root_among(self, operands: list[Any], example: Any) -> Node | None:
        if (storage := _storage(example)) is not None:
            for operand in operands:
                names = [
                    name for name in (operand, self.resolve(operand)) if isinstance(name, Node)
                ]
                if storage in (_storage(name.meta.get("val")) for name in names):
                    return self.root(operand)
        return None


def sealed(value: Value) -> Value:
    """The same value, but views of it are not merged with the views that made it."""
    return dataclasses.replace(value, op="sealed") if value.op in ("reshape", "permute") else value


def write_through(root: Value, view: Value, new: Value) -> Value:
    """The value of `root` once `view`, which was taken from it, holds `new`."""
    while view.id != root.id:
        source, attributes = view.inputs[0], view.attributes
        match view.op:
            case "reshape":
                new = new.reshape(source.shape)
            case "permute":
                new = new.unpermute(attributes["axes"])
            case "bitcast":
                new = new.then("bitcast", dtype=source.dtype)
            case "conj" | "negate":
                new = new.apply(view.op)
            case "real":
                new = new.apply("complex", source.apply("imag"))
            case "imag":
                new = source.apply("real").apply("complex", new)
            case "as_pairs":
                new = from_pairs(new)
            case "from_pairs":
                new = as_pairs(new)
            case "slice":
                where = (attributes[name] for name in ("axis", "start", "step"))
                new = write_slice(source, new, *where)
            case "strided":
                positions = source.builder.iota(source.count).then("strided", **attributes)
                new = write_strided(source, new, positions)
            case _:
                raise Unsupported(f"it writes through a view ({view.op}) that cannot be undone")
        view = source
    return new
