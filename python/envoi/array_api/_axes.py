"""Checks the axes and shapes that callers give."""

import operator
from collections.abc import Sequence
from typing import SupportsIndex

Axes = int | tuple[int, ...] | None
Shape = tuple[int, ...]


class AxisError(ValueError, IndexError):
    """The standard asks for an IndexError, and NumPy's users expect a ValueError."""


def axis_of(axis: SupportsIndex, ndim: int) -> int:
    number = operator.index(axis)
    if not -ndim <= number < ndim:
        raise AxisError(f"axis {number} is out of range for an array of {ndim} dimensions")
    return number % ndim


def as_tuple(numbers: SupportsIndex | Sequence[SupportsIndex]) -> tuple[int, ...]:
    if isinstance(numbers, tuple | list):
        return tuple(map(operator.index, numbers))
    return (operator.index(numbers),)  # type: ignore[arg-type]


def axes_of(axis: Axes | Sequence[int], ndim: int) -> tuple[int, ...]:
    """In the order given. None means every axis."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple(axis_of(each, ndim) for each in as_tuple(axis))
    if len(set(axes)) != len(axes):
        raise ValueError(f"the axes {axis} name one axis twice")
    return axes


def shape_of(shape: int | Sequence[int]) -> Shape:
    sizes = as_tuple(shape)
    if any(size < 0 for size in sizes):
        raise ValueError(f"the shape {sizes} has a negative size")
    return sizes


def replaced(sizes: Sequence[int], axis: int, *replacement: int) -> Shape:
    return (*sizes[:axis], *replacement, *sizes[axis + 1 :])


def broadcast_shapes(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that arrays of these shapes broadcast to."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            # Symbolic sizes, which only our own formulas see, are equal when they meet here.
            elif size not in (1, result[axis]) and isinstance(size, int):
                listed = " and ".join(map(str, shapes))
                raise ValueError(f"the shapes {listed} cannot be broadcast together")
    return tuple(result)
