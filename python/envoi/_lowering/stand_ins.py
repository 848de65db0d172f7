"""Operators that take the place, during an export, of functions that torch cannot trace whole.

torch runs a recurrent layer step by step to learn its result's shape, which fixes the length.
torchvision's `batched_nms` branches on the number of boxes, and loops over the classes that occur.
`create_block_mask` would hold a dynamic length to its example's number of blocks.
"""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._library.fake_impl import FakeImplCtx
from torch._subclasses.fake_tensor import is_fake
from torch.nn.attention import flex_attention

from envoi._lowering.ops.recurrent import CELLS
from envoi._lowering.patching import replacing

_BOXES = "torchvision.ops.boxes"


def _recurrent(
    x: Tensor,
    hx: list[Tensor],
    params: list[Tensor],
    cell: str,
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    state = hx if cell == "lstm" else hx[0]
    settings = (has_biases, num_layers, 0.0, False, bidirectional, batch_first)
    return list(getattr(torch, cell)(x, state, params, *settings))


def _recurrent_shapes(x: Tensor, hx: list[Tensor], *settings: Any) -> list[Tensor]:
    *_, bidirectional, batch_first = settings
    steps, batch = (x.shape[1], x.shape[0]) if batch_first else x.shape[:2]
    output = x.new_empty(steps, batch, hx[0].shape[2] * (2 if bidirectional else 1))
    return [output.transpose(0, 1) if batch_first else output, *(x.new_empty(h.shape) for h in hx)]


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return sys.modules[_BOXES].batched_nms(boxes, scores, idxs, iou_threshold)


def _batched_nms_shape(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    if boxes.dim() != 2 or boxes.shape[1] != 4 or scores.dim() != 1 or idxs.dim() != 1:
        raise ValueError("batched_nms takes boxes [N, 4], scores [N] and idxs [N]")
    for other in (scores, idxs):
        torch._check(other.shape[0] == boxes.shape[0], lambda: "each box needs a score and a class")
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _block_list(like: Tensor) -> Tensor:
    """Only marks a list of blocks that was not computed."""
    return torch.zeros_like(like)


for _name, _real, _fake in (
    ("envoi::block_list", _block_list, _block_list),
    ("envoi::recurrent", _recurrent, _recurrent_shapes),
    ("envoi::batched_nms", _batched_nms, _batched_nms_shape),
):
    torch.library.custom_op(_name, _real, mutates_args=()).register_fake(_fake)


def _recurrent_stand_in(cell: str) -> Callable[..., Any]:
    def call(x: Tensor, hx: Any, params: Any, *settings: Any) -> Any:
        # A packed sequence has its batch sizes in the place of the state.
        is_packed = isinstance(hx, Tensor) and not hx.is_floating_point()
        if not is_packed and is_fake(x) and not torch.is_autocast_enabled(x.device.type):
            has_biases, num_layers, dropout, train, *layout = settings
            if not (train and dropout):
                state = [hx] if isinstance(hx, Tensor) else list(hx)
                layers = torch.ops.envoi.recurrent
                return tuple(layers(x, state, params, cell, has_biases, num_layers, *layout))
        return getattr(torch, cell)(x, hx, params, *settings)

    return call


def _batched_nms_stand_in(
    original: Callable[..., Any], boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float
) -> Any:
    function = torch.ops.envoi.batched_nms if is_fake(boxes) else original
    return function(boxes, scores, idxs, iou_threshold)


def _block_mask_stand_in(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(original).bind(*args, **kwargs)
    bound.apply_defaults()
    mask_mod, batch, heads, *lengths, device, block = list(bound.arguments.values())[:7]
    if not any(isinstance(size, torch.SymInt) for size in lengths):
        return original(*args, **kwargs)
    device = device or torch.accelerator.current_accelerator()
    leading = [1 if size is None else size for size in (batch, heads)]
    counts, indices = (
        torch.ops.envoi.block_list(torch.empty(*leading, *ones, dtype=torch.int32, device=device))
        for ones in ([1], [1, 1])
    )
    blocks = (block, block) if isinstance(block, int) else block
    return flex_attention.BlockMask(tuple(lengths), counts, indices, *[None] * 6, blocks, mask_mod)


def _relay(*args: Any, _stand_in: Callable[..., Any], **kwargs: Any) -> Any:
    return _stand_in(*args, **kwargs)


@contextlib.contextmanager
def _redirecting(function: Any, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Models import these functions by name, so it is the function itself that has to change."""
    saved = function.__code__, function.__defaults__, function.__kwdefaults__
    original = types.FunctionType(saved[0], function.__globals__, argdefs=saved[1])
    original.__kwdefaults__ = saved[2]
    function.__code__, function.__defaults__ = _relay.__code__, None
    function.__kwdefaults__ = {"_stand_in": functools.partial(stand_in, original)}
    try:
        yield
    finally:
        function.__code__, function.__defaults__, function.__kwdefaults__ = saved


@contextlib.contextmanager
def with_stand_ins() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for cell in CELLS:
            stack.enter_context(replacing(torch._VF, cell, _recurrent_stand_in(cell)))
        stack.enter_context(_redirecting(flex_attention.create_block_mask, _block_mask_stand_in))
        if boxes := sys.modules.get(_BOXES):
            stack.enter_context(_redirecting(boxes.batched_nms, _batched_nms_stand_in))
        # torchvision's nms asks for its result's size in the old way, which assumes 2 or more.
        stack.enter_context(
            replacing(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size)
        )
        yield
