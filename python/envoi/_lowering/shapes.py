"""Arithmetic on sizes and shapes, which may be known only at run time."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from envoi._core import Size, maximum, minimum

Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def product(sizes: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for size in sizes:
        result = result * size
    return result


def ceil_divide(size: Dim, divisor: Dim) -> Dim:
    return (size + divisor - 1) // divisor


def clamp(size: Dim, low: Dim, high: Dim) -> Dim:
    return minimum(maximum(size, low), high)


def from_end(position: Dim, length: Dim) -> Dim:
    """Counts a negative position from the end, as Python does."""
    is_negative = clamp(-position, 0, 1)
    return position + is_negative * length


def axis_of(dim: int, rank: int) -> int:
    """PyTorch lets a 0-d tensor have the axes 0 and -1."""
    return dim % max(rank, 1)


def axes_of(dims: int | Sequence[int] | None, rank: int) -> list[int]:
    """The ascending axes of a reduction, where naming none means all."""
    if isinstance(dims, int):
        dims = [dims]
    if not dims or rank == 0:
        return list(range(rank))
    return sorted({dim % rank for dim in dims})


def inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def replaced(shape: Sequence[Dim], axis: int, *sizes: Dim) -> Shape:
    """`shape` with any number of sizes in the place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def row_major_strides(shape: Sequence[Dim]) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    rank = max(len(shape) for shape in shapes)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1 or (isinstance(size, int) and size != 1):
                result[axis] = size
    return tuple(result)


def per_axis(values: int | Sequence[int], count: int) -> list[int]:
    """Spells out an argument such as a stride, where one number may stand for every axis."""
    if isinstance(values, int):
        return [values] * count
    return list(values) * count if len(values) == 1 else list(values)
