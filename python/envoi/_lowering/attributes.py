"""Finds the tensors that a module holds, also inside its lists, tuples and dicts."""

import collections
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))
_SEQUENCES = (list, tuple, collections.deque)


@dataclass(frozen=True)
class Slot:
    """A buffer or a plain attribute, or an item of one."""

    module: torch.nn.Module
    name: str
    keys: tuple[Any, ...]
    #: As the user would write it, after `self.`.
    path: str


def _attributes(module: torch.nn.Module) -> dict[str, Any]:
    plain = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
    return {**plain, **module._buffers}


def _walk(value: Any, keys: tuple[Any, ...], seen: set[int]) -> Iterator[tuple[Any, Any]]:
    """Each tensor and container, with the keys that lead to it. A container may hold itself."""
    if isinstance(value, torch.Tensor):
        yield keys, value
    elif isinstance(value, (*_SEQUENCES, dict)) and id(value) not in seen:
        yield keys, value
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, (*keys, key), seen | {id(value)})


def held_tensors(root: torch.nn.Module) -> dict[Slot, torch.Tensor]:
    found = {}
    for prefix, module in root.named_modules():
        for name, attribute in _attributes(module).items():
            for keys, value in _walk(attribute, (), set()):
                if isinstance(value, torch.Tensor):
                    path = f"{prefix}.{name}".lstrip(".") + "".join(f"[{key!r}]" for key in keys)
                    found[Slot(module, name, keys, path)] = value
    return found


class Snapshot:
    """What the attributes held at one time. A trace must leave no fake tensor in them."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._attributes = {module: _attributes(module) for module in root.modules()}
        self._contents = {
            (module, name): [
                (value, copy.copy(value))
                for _, value in _walk(attribute, (), set())
                if isinstance(value, list | dict | collections.deque)
            ]
            for module, attributes in self._attributes.items()
            for name, attribute in attributes.items()
        }

    def restore(self, slot: Slot) -> None:
        """All of the attribute that the slot is a part of."""
        before = self._attributes.get(slot.module, {})
        # `setattr` would run torch's hook for an assigned buffer.
        holder = slot.module._buffers if slot.name in slot.module._buffers else vars(slot.module)
        if slot.name in before:
            holder[slot.name] = before[slot.name]
        else:
            holder.pop(slot.name, None)
        for container, contents in self._contents.get((slot.module, slot.name), ()):
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)
