"""Holds a function from `envoi.register_decomposition` to the operator that it stands for."""

import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from envoi._lowering.frames import models_frames, spell
from envoi._lowering.unsupported import Unsupported


def with_defaults(op: torch._ops.OpOverload, function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph leaves out the arguments that have their defaults, which the function may lack."""

    def call(*args: Any, **kwargs: Any) -> Any:
        positional = list(args)
        for argument in op._schema.arguments[len(args) :]:
            value = kwargs.pop(argument.name, argument.default_value)
            if argument.kwarg_only:
                kwargs[argument.name] = value
            else:
                positional.append(value)
        return function(*positional, **kwargs)

    return call


def describe_failure(error: Exception) -> str:
    reason = str(error).strip().partition("\n")[0]
    frames = models_frames(traceback.extract_tb(error.__traceback__))
    place = "".join(f"\n    at {spell(frame)}" for frame in frames[-1:])
    return f"its registered decomposition cannot be traced: {type(error).__name__}: {reason}{place}"


def require_same_results(given: Any, declared: Any) -> None:
    """`declared` is what the operator's fake kernel gave, by which the model was traced."""
    given, declared = pytree.tree_leaves(given), pytree.tree_leaves(declared)
    if len(given) != len(declared):
        raise Unsupported(
            f"its registered decomposition gives {len(given)} result{'s' * (len(given) != 1)}, "
            f"but the operator gives {len(declared)}"
        )
    for position, (ours, theirs) in enumerate(zip(given, declared, strict=True)):
        if not _may_be_same(ours, theirs):
            which = f" as result {position}" if len(given) > 1 else ""
            raise Unsupported(
                f"its registered decomposition gives {_describe(ours)}{which}, "
                f"but the operator gives {_describe(theirs)}"
            )


def _example_shape(tensor: torch.Tensor) -> list[int | None]:
    """None for a size that depends on data."""
    hints = (size if isinstance(size, int) else size.node.hint for size in tensor.shape)
    return [None if hint is None else int(hint) for hint in hints]


def _may_be_same(ours: Any, theirs: Any) -> bool:
    if not (isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor)):
        return isinstance(ours, torch.Tensor) == isinstance(theirs, torch.Tensor)
    if (ours.dtype, ours.dim()) != (theirs.dtype, theirs.dim()):
        return False
    pairs = zip(_example_shape(ours), _example_shape(theirs), strict=True)
    return all(None in pair or pair[0] == pair[1] for pair in pairs)


def _describe(result: Any) -> str:
    if not isinstance(result, torch.Tensor):
        return f"a Python {type(result).__name__}"
    sizes = ", ".join("?" if size is None else str(size) for size in _example_shape(result))
    return f"{result.dtype}[{sizes}]"
