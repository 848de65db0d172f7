"""Which handler lowers which operator, and how it gets its arguments."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import torch

from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Builder, Value

# An operator's `dtype` argument. `Site.dtype` has the same with the default worked out.
DType: TypeAlias = torch.dtype | None
Handler = Callable[..., Any]
HandlerT = TypeVar("HandlerT", bound=Handler)

HANDLERS: dict[str, Handler] = {}
# On their way through ExecuTorch, some of aten's operators have copies in this namespace.
RENAMED_ATEN = "envoi_aten"

# A number, such as an offset in memory, that has no meaning here. Export asserts things about
# them, and those assertions are dropped; any other use is unsupported.
UNKNOWN = object()

# Values have no device and no layout, and nothing computes gradients.
_WITHOUT_EFFECT = frozenset(
    [
        "device",
        "dim_order",
        "layout",
        "memory_format",
        "non_blocking",
        "pin_memory",
        "requires_grad",
    ]
)


class Scope(Protocol):
    """What the few handlers that need more than their arguments may ask of the interpreter."""

    def memory_of(self, node: torch.fx.Node) -> tuple[Value, Any]:
        """The elements of a tensor's storage, in order, and the tensor's offset in them."""

    def lower_subgraph(
        self, module: torch.fx.GraphModule, builder: Builder, operands: Sequence[Any]
    ) -> list[Any]:
        """The results of a branch or a loop's body, added to `builder`."""


@dataclass(slots=True)
class Site:
    """The node that a handler is lowering."""

    builder: Builder
    node: torch.fx.Node
    scope: Scope

    @property
    def dtype(self) -> torch.dtype:
        """That of the first result. Whatever a handler returns is cast to the result's dtype."""
        example = self.node.meta["val"]
        return (example[0] if isinstance(example, list | tuple) else example).dtype

    def needs(self, position: int) -> bool:
        """Whether one of several results is used. A handler may give None for the others."""
        return any(
            user.target is not operator.getitem or (user.args[1] == position and user.users)
            for user in self.node.users
        )


def lowers(*names: str) -> Callable[[HandlerT], HandlerT]:
    """Registers a handler for "roll" (every overload), "max.dim" or "prims::iota".

    It gets a Site, the operator's first argument, and the others by their names in the schema.
    It also serves the in-place form, and the `_copy` form of a view.
    """

    def register(handler: HandlerT) -> HandlerT:
        for name in names:
            if name in HANDLERS:
                raise ValueError(f"{name} already has a handler")
            HANDLERS[name] = handler
        return handler

    return register


def aten_op(target: Any) -> Any:
    """The torch operator behind one of ExecuTorch's edge operators; any other target as it is."""
    if isinstance(target, torch._ops.OpOverload) or not hasattr(target, "_schema"):
        return target
    return target._op


def functional_name(name: str) -> str:
    """ "add" for "add_", and "__and__" for "__iand__"."""
    if name.endswith("__"):
        return name.replace("__i", "__", 1)
    return name.removesuffix("_")


@functools.cache
def find_handler(target: Any) -> Handler | None:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return HANDLERS.get(f"higher_order::{target.name()}")
    if not isinstance(target, torch._ops.OpOverload):
        return HANDLERS.get(f"python::{getattr(target, '__name__', target)}")
    name = target._schema.name.removeprefix("aten::").removeprefix(f"{RENAMED_ATEN}::")
    names = [name, functional_name(name)]
    if torch.Tag.view_copy in target.tags:
        names.append(name.removesuffix("_copy"))
    for candidate in names:
        for key in (f"{candidate}.{target._overloadname}", candidate):
            if key in HANDLERS:
                return HANDLERS[key]
    return None


@dataclass(frozen=True, slots=True)
class Argument:
    name: str
    # The handler's name for it, if the handler takes it.
    parameter: str | None
    default: Any
    is_size: bool


@functools.cache
def _arguments(op: torch._ops.OpOverload, handler: Handler) -> list[Argument]:
    parameters = list(inspect.signature(handler).parameters)[1:]
    arguments = []
    for position, argument in enumerate(op._schema.arguments):
        name = argument.name
        # A name that is a Python keyword takes an underscore.
        parameter = next((own for own in (name, f"{name}_") if own in parameters), None)
        if position == 0 and parameter is None:
            parameter = parameters[0]
        is_size = "int" in str(argument.real_type).lower()
        arguments.append(Argument(name, parameter, argument.default_value, is_size))
    return arguments


def named_arguments(node: torch.fx.Node) -> dict[str, Any]:
    """The arguments that a call of an operator spells out, by their names in the schema."""
    names = (argument.name for argument in node.target._schema.arguments)
    return dict(zip(names, node.args, strict=False), **node.kwargs)


def bind(
    op: torch._ops.OpOverload,
    handler: Handler,
    given: Mapping[str, Any],
    convert: Callable[[Any, bool], Any],
) -> dict[str, Any]:
    """The handler's keywords. `convert` gets each argument, and whether it holds sizes."""
    keywords = {}
    for argument in _arguments(op, handler):
        value = given.get(argument.name, argument.default)
        if argument.parameter is not None:
            keywords[argument.parameter] = convert(value, argument.is_size)
        elif value != argument.default and argument.name not in _WITHOUT_EFFECT:
            raise Unsupported(f"the argument {argument.name}={value} is not supported")
    return keywords
