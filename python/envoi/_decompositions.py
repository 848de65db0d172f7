"""A user's definitions of operators, written in PyTorch's own."""

from collections.abc import Callable
from typing import Any

from envoi._core import InputError, UnsupportedError
from envoi._extras import require

#: The function that was registered last for each overload.
REGISTERED: dict[Any, Callable[..., Any]] = {}


def register_decomposition(op: Any, function: Callable[..., Any]) -> None:
    """From now on, Envoi lowers `op` by tracing `function`, which takes the same arguments.

    `op` is an overload such as `torch.ops.mine.op.default`, an operator with only one overload, or
    what `torch.library.custom_op` returns. It must return its results and leave its arguments
    unchanged. This holds for `envoi.export`, `EnvoiPartitioner` and `torch.compile`, and changes
    nothing in PyTorch itself.
    """
    overload = _overload_of(op)
    if not callable(function):
        raise InputError(
            f"the decomposition of {overload} must be a function, not {type(function).__name__}"
        )
    arguments = overload._schema.arguments
    if changed := [a.name for a in arguments if a.alias_info and a.alias_info.is_write]:
        raise UnsupportedError(
            f"{overload} changes its argument '{changed[0]}' in place, which a decomposition "
            "cannot do; let the operator return the new value, and `copy_` that in the model"
        )
    REGISTERED[overload] = function


def _overload_of(op: Any) -> Any:
    require("export")
    # Importing envoi must not import torch.
    import torch

    if isinstance(op, torch.library.CustomOpDef):
        return op._opoverload
    if isinstance(op, torch._ops.OpOverload):
        return op
    if not isinstance(op, torch._ops.OpOverloadPacket):
        raise InputError(
            "register_decomposition takes an operator, such as torch.ops.mine.op.default or the "
            f"result of torch.library.custom_op, but got {type(op).__name__}"
        )
    names = op.overloads()
    if len(names) != 1:
        raise InputError(f"{op} has the overloads {', '.join(names)}; give one of them")
    return getattr(op, names[0])
