"""Refuses a change to one of a module's tensors that would show in another."""

from collections.abc import Iterable
from types import SimpleNamespace

import numpy as np
import torch

from envoi._core import UnsupportedError

NamedTensor = tuple[str, torch.Tensor]


def _addresses(tensor: torch.Tensor) -> SimpleNamespace:
    """To NumPy this is an array in the tensor's place, on whatever device. It is never read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return SimpleNamespace(__array_interface__=interface)


def _overlap(left: torch.Tensor, right: torch.Tensor) -> bool:
    if left.device != right.device or not left.layout == right.layout == torch.strided:
        return False
    if not (left.data_ptr() and right.data_ptr()):
        return False
    return bool(np.shares_memory(np.asarray(_addresses(left)), np.asarray(_addresses(right))))


def require_separate(written: NamedTensor, others: Iterable[NamedTensor]) -> None:
    """Each state has memory of its own once it is exported. Raises UnsupportedError."""
    name, tensor = written
    for other_name, other in others:
        if _overlap(tensor, other):
            raise UnsupportedError(
                f"the model changes {name}, which shares memory with {other_name}; "
                "keep one of them, and take the other from it in forward"
            )
