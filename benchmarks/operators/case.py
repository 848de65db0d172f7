"""One operator with its operands, which are described here and made when they are needed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

#: Makes a tensor for a case that runs in the given float dtype.
Maker = Callable[[torch.dtype], torch.Tensor]


def normal(*shape: int) -> Maker:
    return lambda dtype: torch.randn(shape).to(dtype)


def uniform(*shape: int, low: float = 0.1, high: float = 0.9) -> Maker:
    return lambda dtype: (torch.rand(shape) * (high - low) + low).to(dtype)


def complexes(*shape: int) -> Maker:
    return lambda _: torch.randn(shape, dtype=torch.complex64)


def indices(limit: int, *shape: int) -> Maker:
    return lambda _: torch.randint(limit, shape)


def distinct(limit: int, count: int) -> Maker:
    return lambda _: torch.randperm(limit)[:count]


def mask(*shape: int, share: float = 0.5) -> Maker:
    return lambda _: torch.rand(shape) < share


def derived(maker: Maker, change: Callable[[torch.Tensor], torch.Tensor]) -> Maker:
    return lambda dtype: change(maker(dtype)).contiguous()


def layer(kind: type[torch.nn.Module], *arguments: Any, **keywords: Any) -> Callable[[], Any]:
    """A module, whose weights are constants of the exported program."""
    return lambda: kind(*arguments, **keywords)


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.function(*inputs)


@dataclass
class Case:
    build: Callable[[], Callable[..., Any]]
    makers: tuple[Maker, ...]
    #: The values are random, or ties may be broken in another way, so only the types are compared.
    is_open: bool = False
    #: The axes of the first input that are exported as dynamic.
    dynamic_axes: tuple[int, ...] = field(default=())

    def make(self, dtype: torch.dtype) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
        """The same module and inputs in every process."""
        torch.manual_seed(0)
        module = _Function(self.build()).eval().requires_grad_(False).to(dtype)
        return module, tuple(maker(dtype) for maker in self.makers)

    def dynamic_shapes(self) -> Any:
        if not self.dynamic_axes:
            return None
        first = dict.fromkeys(self.dynamic_axes, torch.export.Dim.AUTO)
        return ((first, *[None] * (len(self.makers) - 1)),)


def call(function: Callable[..., Any], *makers: Maker, **options: Any) -> Case:
    return Case(lambda: function, makers, **options)


def module(build: Callable[[], Any], *makers: Maker, **options: Any) -> Case:
    return Case(build, makers, **options)
