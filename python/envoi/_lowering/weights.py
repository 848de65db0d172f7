"""Hands a module's tensors to the core without copying them."""

import torch

from envoi._core import Weight
from envoi._lowering.builder import Builder, dtype_name
from envoi._lowering.value import Value


def weight_of(tensor: torch.Tensor) -> Weight:
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # An axis of size 1 may have any stride, which a view as bytes would refuse.
    flat = dense.as_strided([dense.numel()], [1])
    return Weight(dtype_name(tensor.dtype), list(tensor.shape), flat.view(torch.uint8).numpy())


def constant(builder: Builder, tensor: torch.Tensor) -> Value:
    if tensor.dim() == 0:
        return builder.literal(tensor.item(), tensor.dtype)
    if tensor.is_contiguous():
        return builder.emit("constant", weight=weight_of(tensor))
    # A channels-last or transposed weight is stored in the order that it has in memory.
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return builder.emit("constant", weight=weight_of(tensor.permute(order))).unpermute(order)
