"""Runs an exported graph in PyTorch, with some of its operands and results replaced."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.export.graph_signature import ConstantArgument
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from envoi._core import InputError
from envoi._lowering.edits import Edits
from envoi._lowering.program import Method

Batch = dict[Node, Any]


def read_batch(method: Method, batch: Any, number: int) -> Batch:
    """The graph's inputs, from a tensor, a tuple of arguments, or a mapping from their names."""
    inputs = [
        node for node, kind in method.inputs.items() if not isinstance(kind, ConstantArgument)
    ]
    if isinstance(batch, Mapping) and all(node.name in batch for node in inputs):
        given = {node: batch[node.name] for node in inputs}
    else:
        leaves = [] if isinstance(batch, Mapping) else pytree.tree_leaves(batch)
        takers = method.inputs if len(leaves) == len(method.inputs) else inputs
        if len(leaves) != len(takers):
            names = ", ".join(node.name for node in inputs)
            has = f"has {sorted(batch)}" if isinstance(batch, Mapping) else f"has {len(leaves)}"
            raise InputError(f"calibration batch {number} {has}, but the model takes {names}")
        given = dict(zip(takers, leaves, strict=True))
    return {
        node: kind.value
        if isinstance(kind, ConstantArgument)
        else _like_example(node, given[node], number)
        for node, kind in method.inputs.items()
    }


def _like_example(node: Node, given: Any, number: int) -> Any:
    example = node.meta["val"]
    if not isinstance(example, torch.Tensor):
        return given
    place = f"input '{node.name}' of calibration batch {number}"
    if not hasattr(given, "__dlpack__"):
        raise InputError(f"{place} must be a tensor, not {type(given).__name__}")
    tensor = given.detach() if isinstance(given, torch.Tensor) else torch.tensor(given)
    fits = tensor.dim() == example.dim() and all(
        type(wanted) is not int or wanted == size
        for wanted, size in zip(example.shape, tensor.shape, strict=True)
    )
    if not fits or tensor.dtype != example.dtype:
        sizes = ", ".join(str(size) if type(size) is int else "any" for size in example.shape)
        raise InputError(
            f"{place} must be {example.dtype} [{sizes}], not {tensor.dtype} {list(tensor.shape)}"
        )
    # A loader may use its memory again for the next batch.
    return tensor.to(example.device, copy=True)


class Runner:
    """It changes neither the model's state nor a batch."""

    def __init__(self, method: Method) -> None:
        self._method = method
        self._resolve = method.aliases.resolve
        self._nodes = [n for n in method.aliases.nodes if n.op in ("call_function", "get_attr")]
        self._outputs = [output for output, _ in method.results]
        last_readers: dict[Node, Node | None] = {}
        for node in self._nodes:
            last_readers |= dict.fromkeys(self._sources([node.args, node.kwargs]), node)
        last_readers |= dict.fromkeys(self._sources(self._outputs))
        self._freed: dict[Node | None, list[Node]] = {}
        for source, reader in last_readers.items():
            self._freed.setdefault(reader, []).append(source)

    def _sources(self, arguments: Any) -> list[Node]:
        found: list[Node] = []
        map_arg(map_arg(arguments, self._resolve), found.append)
        return found

    def run(self, batch: Batch, edits: Edits[torch.Tensor]) -> list[torch.Tensor]:
        """The results that are tensors."""
        with torch.no_grad():
            return self._run(batch, edits)

    def _run(self, batch: Batch, edits: Edits[torch.Tensor]) -> list[torch.Tensor]:
        values = {node: tensor for node, (_, tensor) in self._method.stored.items()} | batch
        for node in self._method.updates:
            values[node] = values[node].clone()

        def read(operand: Node) -> Any:
            return map_arg(self._resolve(operand), values.__getitem__)

        for node in self._nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(node.graph.owning_module)
                continue
            args, kwargs = map_arg(
                (node.args, node.kwargs), lambda x, node=node: edits.operand(node, x, read(x))
            )
            values[node] = edits.result(node, node.target(*args, **kwargs))
            for source in self._freed.get(node, ()):
                del values[source]
        results = pytree.tree_leaves(map_arg(self._outputs, read))
        return [result for result in results if isinstance(result, torch.Tensor)]
