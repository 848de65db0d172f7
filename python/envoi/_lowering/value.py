"""A node of the graph that is being built, with NumPy-style operators."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from envoi._core import Size
from envoi._lowering.shapes import Dim, Shape, broadcast_shapes, inverse, product, replaced

if TYPE_CHECKING:
    from envoi._lowering.builder import Builder

Number: TypeAlias = bool | int | float | complex

HALF_TYPES = (torch.float16, torch.bfloat16)


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


def held_type(dtype: torch.dtype) -> torch.dtype:
    """The graph has no complex32. It holds such values exactly, in complex64."""
    return torch.complex64 if dtype == torch.complex32 else dtype


def is_integral(dtype: torch.dtype) -> bool:
    """Integers and bool."""
    return not (dtype.is_floating_point or dtype.is_complex)


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """Operators broadcast but never promote: a number takes the dtype of the value beside it.

    A method adds no node where the result would equal the operand.
    """

    builder: Builder
    id: int
    dtype: torch.dtype
    shape: Shape
    # How the value was made, for patterns. An elementwise node goes by its own operator's name.
    op: str
    inputs: Sequence[Value]
    attributes: dict[str, Any]
    # Stands for a Python number, such as what `item()` gives, and promotes as one.
    is_number: bool = False

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Dim:
        return product(self.shape)

    def then(self, name: str, /, *others: Value, **attributes: Any) -> Value:
        """Adds an operator whose first operand is this value."""
        return self.builder.emit(name, self, *others, **attributes)

    def to(self, dtype: torch.dtype) -> Value:
        if dtype == torch.complex32:
            parts = (self.to(torch.complex64).apply(part) for part in ("real", "imag"))
            return elementwise("complex", *(part.to(torch.float16).widened() for part in parts))
        return self if dtype == self.dtype else self.then("cast", dtype=dtype)

    def widened(self) -> Value:
        return self.to(compute_type(self.dtype))

    def rounded(self) -> Value:
        """Keeps fusion from passing a half type on with more precision than it has."""
        source = self
        while source.op in ("broadcast", "permute", "reshape", "slice"):
            source = source.inputs[0]
        is_exact = source.op in ("cast", "constant", "input", "literal")
        return self if is_exact else self.widened().to(self.dtype)

    def checked(self, ok: Value, message: str) -> Value:
        return self.then("check", ok.broadcast(self.shape), message=message)

    def filled(self, number: Operand) -> Value:
        return self.builder.full(self.shape, number, self.dtype)

    # Views.

    def reshape(self, shape: Sequence[Dim]) -> Value:
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if self.op == "reshape":
            return self.inputs[0].reshape(shape)
        return self.then("reshape", shape=shape)

    def flatten(self) -> Value:
        return self.reshape([self.count])

    def unsqueeze(self, axis: int) -> Value:
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def squeeze(self, *axes: int) -> Value:
        return self.reshape([size for axis, size in enumerate(self.shape) if axis not in axes])

    def with_rank(self, rank: int) -> Value:
        """Adds leading axes until there are `rank`."""
        return self.reshape((1,) * (rank - self.rank) + self.shape)

    def placed(self, axis: int, rank: int) -> Value:
        """Adds axes on both sides, so that this value's first becomes `axis` of `rank`."""
        return self.reshape((1,) * axis + self.shape + (1,) * (rank - axis - self.rank))

    def permute(self, axes: Sequence[int]) -> Value:
        if list(axes) == list(range(self.rank)):
            return self
        if self.op == "permute":
            return self.inputs[0].permute([self.attributes["axes"][axis] for axis in axes])
        return self.then("permute", axes=list(axes))

    def unpermute(self, axes: Sequence[int]) -> Value:
        return self.permute(inverse(axes))

    def move(self, source: int, destination: int) -> Value:
        """Moves one axis. Either position may be negative."""
        axes = list(range(self.rank))
        axes.insert(destination % self.rank, axes.pop(source))
        return self.permute(axes)

    def broadcast(self, shape: Sequence[Dim]) -> Value:
        if self.shape == tuple(shape):
            return self
        x = self.with_rank(len(shape))
        target = tuple(new if old == 1 else old for old, new in zip(x.shape, shape, strict=True))
        return x if target == x.shape else x.then("broadcast", shape=target)

    def slice(self, axis: int, start: Dim, length: Dim, step: int = 1) -> Value:
        if step == 1 and start == 0 and length == self.shape[axis]:
            return self
        return self.then("slice", axis=axis, start=start, length=length, step=step)

    def pick(self, axis: int, position: Dim) -> Value:
        return self.slice(axis, position, 1).squeeze(axis)

    def flip(self, axis: int) -> Value:
        length = self.shape[axis]
        return self if length in (0, 1) else self.slice(axis, length - 1, length, -1)

    def pad(self, before: Sequence[Dim], after: Sequence[Dim], fill: Operand = 0) -> Value:
        if all(size == 0 for size in (*before, *after)):
            return self
        return self.then("pad", self.builder.lift(fill, self.dtype), before=before, after=after)

    def take(self, axis: int, indices: Value) -> Value:
        """Replaces `axis` by the axes of `indices`, which are clamped into range."""
        taken = self.move(axis, 0).then("gather", indices)
        new, old = range(indices.rank), range(indices.rank, taken.rank)
        return taken.permute([*old[:axis], *new, *old[axis:]])

    def split_axis(self, axis: int, *sizes: Dim) -> Value:
        return self.reshape(replaced(self.shape, axis, *sizes))

    def reduce(self, kind: str, axes: Sequence[int]) -> Value:
        """The axes stay, with size 1."""
        return self.then("reduce", kind=kind, axes=sorted(axes)) if axes else self

    # Elementwise.

    def apply(self, op: str, *others: Operand) -> Value:
        return elementwise(op, self, *(self.builder.lift(other, self.dtype) for other in others))

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        """At least one of the choices is a value."""
        dtype = next(arm.dtype for arm in (if_true, if_false) if isinstance(arm, Value))
        arms = (self.builder.lift(arm, dtype) for arm in (if_true, if_false))
        return elementwise("select", self, *arms)

    def scale_shift(self, scale: Operand, shift: Operand) -> Value:
        wide = compute_type(self.dtype)
        terms = (self.builder.lift(term, wide) for term in (scale, shift))
        return elementwise("scale_shift", self, *terms)

    def equal(self, other: Operand) -> Value:
        return self.apply("equal", other)

    def not_equal(self, other: Operand) -> Value:
        return self.apply("not_equal", other)

    def is_nan(self) -> Value:
        return self.not_equal(self)

    def minimum(self, other: Operand) -> Value:
        return self.apply("bit_and" if self.dtype == torch.bool else "minimum", other)

    def maximum(self, other: Operand) -> Value:
        return self.apply("bit_or" if self.dtype == torch.bool else "maximum", other)

    def _lift(self, other: Operand) -> Value:
        return self.builder.lift(other, self.dtype)

    def __neg__(self) -> Value:
        return self.apply("negate")

    def __abs__(self) -> Value:
        return self.apply("abs") if self.dtype.is_signed else self

    def __invert__(self) -> Value:
        return self.apply("invert")

    def __add__(self, other: Operand) -> Value:
        return self.apply("bit_or" if self.dtype == torch.bool else "add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.apply("subtract", other)

    def __rsub__(self, other: Operand) -> Value:
        return self._lift(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self.apply("bit_and" if self.dtype == torch.bool else "multiply", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.apply("divide", other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self._lift(other) / self

    def __floordiv__(self, other: Operand) -> Value:
        return self.apply("floor_divide", other)

    def __mod__(self, other: Operand) -> Value:
        return self.apply("remainder", other)

    def __and__(self, other: Operand) -> Value:
        return self.apply("bit_and", other)

    def __or__(self, other: Operand) -> Value:
        return self.apply("bit_or", other)

    def __xor__(self, other: Operand) -> Value:
        return self.apply("bit_xor", other)

    def __lt__(self, other: Operand) -> Value:
        if self.dtype == torch.bool:
            return ~self & other
        return self.apply("less", other)

    def __le__(self, other: Operand) -> Value:
        if self.dtype == torch.bool:
            return ~self | other
        return self.apply("less_equal", other)

    def __gt__(self, other: Operand) -> Value:
        return self._lift(other) < self

    def __ge__(self, other: Operand) -> Value:
        return self._lift(other) <= self

    def __bool__(self) -> bool:
        raise TypeError("a value is not known while the graph is built")


Operand: TypeAlias = Value | Size | Number


def broadcast_together(*values: Value) -> list[Value]:
    shape = broadcast_shapes(*(value.shape for value in values))
    return [value.broadcast(shape) for value in values]


def elementwise(op: str, *operands: Value) -> Value:
    result = operands[0].builder.emit("elementwise", *broadcast_together(*operands), op=op)
    result.op = op
    return result


def concat(parts: Sequence[Value], axis: int) -> Value:
    kept = [part for part in parts if part.shape[axis] != 0] or [parts[0]]
    return kept[0] if len(kept) == 1 else kept[0].then("concat", *kept[1:], axis=axis)


def stack(parts: Sequence[Value], axis: int) -> Value:
    return concat([part.unsqueeze(axis) for part in parts], axis)
