"""Adds nodes to one graph of a method."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from envoi import _core
from envoi._lowering.shapes import Dim
from envoi._lowering.value import Number, Operand, Value, elementwise, held_type, is_integral

_DTYPE_NAMES = {
    getattr(torch, name): name
    for family in (
        ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        ("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    )
    for name in family
}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


class Unsupported(Exception):
    """Why one node cannot be lowered."""


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _DTYPE_NAMES:
        raise Unsupported(f"Envoi has no dtype {dtype}")
    return _DTYPE_NAMES[dtype]


class Builder:
    def __init__(self, parent: Builder | None = None) -> None:
        """A branch or a loop's body has a parent, whose symbols it shares."""
        self.graph = _core.Graph()
        self.symbols: list[tuple[str, int | None, int | None]] = parent.symbols if parent else []
        self.is_nested = parent is not None
        # Values that are computed only for the checks that they hold.
        self.effects: list[Value] = []
        # The generator's counter, in a graph that draws random numbers.
        self.random_state: Value | None = None
        self._literals: dict[tuple[torch.dtype, str], Value] = {}
        self._sizes_read: dict[int, Dim] = {}

    def emit(self, name: str, /, *inputs: Value, **attributes: Any) -> Value:
        if "dtype" in attributes:
            attributes["dtype"] = dtype_name(attributes["dtype"])
        node = self.graph.add(name, [value.id for value in inputs], **attributes)
        dtype, shape = _DTYPES[self.graph.dtype(node)], self.graph.shape(node)
        return Value(self, node, dtype, shape, name, inputs, attributes)

    def input(self, dtype: torch.dtype, shape: Sequence[Dim]) -> Value:
        return self.emit("input", dtype=held_type(dtype), shape=shape)

    def literal(self, number: Number, dtype: torch.dtype) -> Value:
        if dtype.is_complex:
            parts = (self.literal(part, dtype.to_real()) for part in (number.real, number.imag))
            return elementwise("complex", *(part.widened() for part in parts))
        real: float = number.real
        if dtype == torch.bool:
            real = bool(number)
        elif is_integral(dtype):
            real = (int(real) + 2**63) % 2**64 - 2**63
        # The text tells 0.0 from -0.0, and makes NaN equal to itself.
        key = (dtype, repr(real))
        if key not in self._literals:
            node = self.graph.add_literal(dtype_name(dtype), real)
            self._literals[key] = Value(self, node, dtype, (), "literal", (), {"number": real})
        return self._literals[key]

    def lift(self, operand: Operand, dtype: torch.dtype) -> Value:
        """Any operand as a value of `dtype`."""
        if isinstance(operand, Value):
            return operand.to(dtype)
        if isinstance(operand, _core.Size):
            return self.emit("size_value", size=operand).to(dtype)
        return self.literal(operand, dtype)

    def full(self, shape: Sequence[Dim], fill: Operand, dtype: torch.dtype) -> Value:
        return self.lift(fill, dtype).broadcast(shape)

    def iota(self, length: Dim) -> Value:
        return self.emit("iota", length=length)

    def coordinates(self, shape: Sequence[Dim], axis: int) -> Value:
        """The position along `axis` of each element of `shape`."""
        return self.iota(shape[axis]).placed(axis, len(shape)).broadcast(shape)

    def new_symbol(self, name: str, low: int | None = None, high: int | None = None) -> _core.Size:
        self.symbols.append((name, low, high))
        return _core.symbol(len(self.symbols) - 1)

    def read_size(self, value: Value, low: int | None = None, high: int | None = None) -> Dim:
        """Makes a size of a 0-d integer. The device has to finish its work so far to tell it."""
        if value.id not in self._sizes_read:
            position = len(self.symbols)
            self._sizes_read[value.id] = self.new_symbol(f"u{position}", low, high)
            self.emit("read_size", value.to(torch.int64), symbol=position)
        return self._sizes_read[value.id]

    def require(self, ok: Value, message: str) -> None:
        """Makes the call fail unless every element of `ok` is true."""
        if ok.rank == 0 and self.effects and self.effects[-1].rank == 0:
            # A chain of checks needs only one output.
            self.effects[-1] = self.effects[-1].checked(ok, message)
        else:
            self.effects.append(ok.checked(ok, message))


def as_number(value: Value) -> Value:
    return dataclasses.replace(value, is_number=True)


def as_tensor(value: Value) -> Value:
    return dataclasses.replace(value, is_number=False) if value.is_number else value
