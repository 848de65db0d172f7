"""Hands a module's tensors to the core without copying them."""

import torch

from envoi._core import Weight
from envoi._lowering.dtypes import dtype_name, held_type
from envoi._lowering.value import Builder, Value


def weight_of(tensor: torch.Tensor) -> Weight:
    tensor = tensor.to(held_type(tensor.dtype))
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # An axis of size 1 may have any stride, which a view as bytes would refuse.
    flat = dense.as_strided([dense.numel()], [1])
    return Weight(dtype_name(tensor.dtype), list(tensor.shape), flat.view(torch.uint8).numpy())


def constant(builder: Builder, tensor: torch.Tensor) -> Value:
    if tensor.dim() == 0:
        return builder.literal(tensor.item(), tensor.dtype)
    if tensor.is_contiguous():
        return _stored(builder, tensor)
    # A channels-last or transposed weight is stored in the order that it has in memory.
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return _stored(builder, tensor.permute(order)).unpermute(order)


def _stored(builder: Builder, tensor: torch.Tensor) -> Value:
    value = builder.emit("constant", weight=weight_of(tensor))
    value.attributes["tensor"] = tensor
    return value


def stored_tensor(value: Value) -> torch.Tensor | None:
    """The elements of a constant, or of a plain view of one."""
    if value.op == "constant" and "tensor" in value.attributes:
        return value.attributes["tensor"].detach().cpu()
    if value.op == "literal":
        return torch.tensor(value.attributes["number"], dtype=value.dtype)
    if value.op not in ("permute", "reshape") or (source := stored_tensor(value.inputs[0])) is None:
        return None
    if value.op == "permute":
        return source.permute(value.attributes["axes"])
    return source.reshape(value.shape) if all(isinstance(n, int) for n in value.shape) else None
