"""Checks that the buffers which are to be shared between methods can be."""

from collections.abc import Mapping, Sequence, Set

import torch
from torch.export import ExportedProgram

from envoi._core import InputError, UnsupportedError
from envoi.executorch._named_data import has_ptd
from envoi.executorch._state import TAG

#: A partition, with the names that its partitioner was given.
Partition = tuple[ExportedProgram, Set[str]]


def require_delegated(program: ExportedProgram, shared: Set[str]) -> None:
    """For a tagged method. ExecuTorch's own kernels would see a copy that is not shared."""
    signature = program.graph_signature
    written = set(signature.buffers_to_mutate.values())
    buffers = signature.inputs_to_buffers
    for node in program.graph.find_nodes(op="placeholder"):
        name = buffers.get(node.name)
        if name not in shared or not (node.users or name in written):
            continue
        tags = {member.meta.get(TAG) for member in (node, *node.users)}
        if len(tags) > 1 or None in tags:
            raise UnsupportedError(
                f"the buffer {name} can be shared only if one call of the delegate makes all of a "
                "method's uses of it; here it is returned as it is, or an operator that is left "
                "to ExecuTorch uses it or lies between its uses"
            )


def require_shareable(methods: Mapping[str, Sequence[Partition]]) -> None:
    partitions = [(method, *part) for method, parts in methods.items() for part in parts]
    names = sorted({name for _, _, shared in partitions for name in shared})
    if names and any(has_ptd(program) for _, program, _ in partitions):
        raise UnsupportedError("a .pte cannot both share buffers and keep weights in a .ptd")
    for name in names:
        values = {
            method: {**program.state_dict, **program.constants}[name]
            for method, program, shared in partitions
            if name in shared and name in program.graph_signature.buffers
        }
        if len(values) < 2:
            raise InputError(
                f"shared_buffers names {name!r}, but fewer than two methods use such a buffer"
            )
        (first, expected), *others = values.items()
        for method, value in others:
            if not _is_equal(value, expected):
                raise InputError(
                    f"the shared buffer {name} has another dtype, shape or first value in "
                    f"{method!r} than in {first!r}"
                )


def _is_equal(left: torch.Tensor, right: torch.Tensor) -> bool:
    is_alike = (left.dtype, left.shape) == (right.dtype, right.shape)
    return is_alike and torch.allclose(left, right, 0, 0, equal_nan=True)
