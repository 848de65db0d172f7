"""Mends what the fake tensors of a trace would silently get wrong."""

import collections
import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils import _pytree as pytree

from envoi._core import UnsupportedError
from envoi._lowering.frames import current_frames, is_models, spell
from envoi._lowering.patching import intercepting, replacing

_MEMOS = ("item_memo", "nonzero_memo", "unique_memo", "unique_consecutive_memo")
_READS_DATA = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _dense_fakes(arguments: Any) -> list[tuple[int, FakeTensor]]:
    """Each with the identity of its memory."""
    fakes = (x for x in pytree.tree_leaves(arguments) if isinstance(x, FakeTensor))
    return [(x.untyped_storage()._cdata, x) for x in fakes if torch._C._has_storage(x)]


def forgetting_changed_values() -> contextlib.AbstractContextManager[None]:
    """A fake tensor remembers its `item()` and its count of nonzeros until its version changes.

    But a tensor from inference mode has no version, and a write through `.data` leaves it alone.
    """
    readers: dict[int, list[FakeTensor]] = collections.defaultdict(list)

    def dispatch(
        method: Callable[..., Any],
        mode: Any,
        op: Any,
        types: Any,
        args: Any = (),
        kwargs: Any = None,
    ) -> Any:
        if not _READS_DATA.isdisjoint(getattr(op, "tags", ())):
            for memory, tensor in _dense_fakes(args):
                readers[memory].append(tensor)
        if readers and isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable:
            for memory, _ in _dense_fakes(_written(op, args, kwargs or {})):
                for tensor in readers.pop(memory, ()):
                    for memo in _MEMOS:
                        setattr(tensor, memo, None)
        return method(mode, op, types, args, kwargs or {})

    return intercepting(FakeTensorMode, "dispatch", dispatch)


def _written(op: torch._ops.OpOverload, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    arguments = op._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False), **kwargs)
    return [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]


def place_of(tensor: torch.Tensor) -> Any:
    """Equal for two tensors if they are the same elements of the same memory."""
    if not torch._C._has_storage(tensor):
        return None
    layout = (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
    # Comparing symbolic sizes themselves would add guards.
    return tensor.untyped_storage()._cdata, str(layout)


@contextlib.contextmanager
def tracing_data() -> Iterator[None]:
    """torch traces neither `tensor.data` nor `tensor.data = new`. The first is a `detach`."""
    stock: Any = torch._C.TensorBase.data
    thread = threading.get_ident()

    def is_from_model() -> bool:
        return threading.get_ident() == thread and is_models(sys._getframe(2).f_code.co_filename)

    def read(tensor: torch.Tensor) -> Any:
        return tensor.detach() if is_from_model() else stock.__get__(tensor)

    def assign(tensor: torch.Tensor, new: Any) -> None:
        is_traced = isinstance(tensor, FakeTensor) or is_from_model()
        if not (is_traced and isinstance(new, torch.Tensor)):
            stock.__set__(tensor, new)
            return
        if place_of(tensor) == place_of(new):
            return
        place = "".join(f"\n    at {spell(frame)}" for frame in current_frames()[-1:])
        raise UnsupportedError(
            "the model changes the memory or the shape of a tensor by assigning to its `.data`, "
            f"which torch does not trace; use the new tensor itself, or `copy_` it{place}"
        )

    with replacing(torch.Tensor, "data", property(read, assign)):
        yield
