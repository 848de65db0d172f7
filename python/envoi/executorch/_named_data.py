"""Chooses the weights that ExecuTorch keeps for a delegate, in a .ptd or for several at once."""

import collections
import hashlib
from collections.abc import Iterator, Sequence, Set
from typing import Any

import numpy as np
import torch
from executorch.exir._serialize._named_data_store import NamedDataStore
from torch.export import ExportedProgram

from envoi._lowering.weights import Bytes, bytes_of

_PREFIX = "envoi:"
_ALIGNMENT = 64
_MARK = b"shared state"
#: A smaller weight takes little more room than an entry of its own would.
_LEAST_SHARED_BYTES = 1024


def _key_of(data: Bytes) -> str:
    """By its contents, so that equal weights are kept once, and no other .ptd can pass for ours."""
    return _PREFIX + hashlib.sha256(data.data).hexdigest()


def is_intact(key: str, data: bytes) -> bool:
    """Other backends' data has no checksum that we know."""
    return not key.startswith(_PREFIX) or key.startswith(_key_of(np.frombuffer(data, np.uint8)))


def _memory_of(tensor: torch.Tensor) -> int:
    """Views have the same."""
    return int(tensor.untyped_storage().data_ptr())


def _weights_of(program: ExportedProgram) -> Iterator[tuple[torch.Tensor, str | None]]:
    """Each with the name of the .ptd that it is tagged for."""
    tensors = {**program.state_dict, **program.constants}
    nodes = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        if isinstance(tensor := tensors.get(spec.target), torch.Tensor):
            yield tensor, node.meta.get("custom", {}).get("delegate_constant_tag")


def has_ptd(program: ExportedProgram) -> bool:
    return any(tag for _, tag in _weights_of(program))


def mark_sharing(store: NamedDataStore) -> None:
    """Delegates know their loaded program by its map of named data, so it must have one."""
    store.add_named_data(_key_of(np.frombuffer(_MARK, np.uint8)), _MARK, _ALIGNMENT)


def _keys_worth_sharing(program: ExportedProgram) -> dict[int, str]:
    return {
        _memory_of(tensor): _key_of(bytes_of(tensor))
        for tensor, _ in _weights_of(program)
        if tensor.nbytes >= _LEAST_SHARED_BYTES
    }


def shared_memories(programs: Sequence[ExportedProgram]) -> set[int]:
    """Of the weights that several programs have. ExecuTorch may have given each its own copy."""
    if len(programs) < 2:
        return set()
    keys = [_keys_worth_sharing(program) for program in programs]
    users = collections.Counter(key for own in keys for key in set(own.values()))
    return {memory for own in keys for memory, key in own.items() if users[key] > 1}


class NamedWeights:
    """Those of one delegate."""

    def __init__(self, program: ExportedProgram, shared: Set[int]) -> None:
        #: For each, its .ptd, or None for the .pte.
        self._files: dict[int, str | None] = dict.fromkeys(shared)
        self._files.update((_memory_of(x), tag) for x, tag in _weights_of(program) if tag)
        self._entries: dict[str, tuple[Bytes, str | None]] = {}

    def make_key(self, source: torch.Tensor, data: Bytes) -> str:
        if (memory := _memory_of(source)) not in self._files:
            return ""
        # A key is in one file only, so equal weights that go to two need two.
        file = self._files[memory]
        key = _key_of(data) + ("" if file is None else f" in {file}.ptd")
        self._entries[key] = (data, file)
        return key

    def stored(self, keys: Sequence[str], shares_state: bool) -> Any:
        """What a PreprocessResult takes for those that the lowered program still has."""
        store = NamedDataStore()
        for key in dict.fromkeys(keys):
            data, file = self._entries[key]
            store.add_named_data(key, data.tobytes(), _ALIGNMENT, file)
        if shares_state:
            mark_sharing(store)
        return store.get_named_data_store_output() if keys or shares_state else None
