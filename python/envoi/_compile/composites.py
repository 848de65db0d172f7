"""Keeps AOTAutograd from taking apart the products that torch.export leaves whole.

The reshapes of a decomposed `linear` stop slices from moving past it, and decomposed attention
computes a half type in float32. With these whole, a compiled model gets an exported one's kernels.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch._export.utils import _special_op_to_preserve_cia
from torch.export.exported_program import _override_composite_implicit_decomp

_KEPT = (
    torch.ops.aten.linear.default,
    torch.ops.aten.matmul.default,
    torch.ops.aten.scaled_dot_product_attention.default,
)


def keeping_composites(inputs: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
    """For tracing a graph with these inputs. Whole operators have no gradients to trace."""
    tensors = (x for x in inputs if isinstance(x, torch.Tensor))
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return contextlib.nullcontext()
    kept: contextlib.AbstractContextManager[Any] = _override_composite_implicit_decomp(
        dict.fromkeys(_KEPT, _special_op_to_preserve_cia)
    )
    return kept
