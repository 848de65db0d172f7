"""Changes to a graph that are made while it is walked, so that the user's graph stays as it is."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from torch.fx import Node

T = TypeVar("T")


@dataclass
class Edits(Generic[T]):
    #: What a node reads in the place of one of its operands.
    operands: dict[tuple[Node, Node], Callable[[T], T]] = field(default_factory=dict)
    #: What becomes of a node's result.
    results: dict[Node, Callable[[T], T]] = field(default_factory=dict)

    def operand(self, node: Node, operand: Any, value: Any) -> Any:
        edit = self.operands.get((node, operand)) if isinstance(operand, Node) else None
        return value if edit is None else edit(value)

    def result(self, node: Node, value: Any) -> Any:
        return self.results[node](value) if node in self.results else value
