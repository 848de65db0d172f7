"""Arrays that record what is done to them as a graph."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from envoi import _core
from envoi.array_api import _dtypes
from envoi.array_api._array import READ_ONLY, Array, reshaped_strides
from envoi.array_api._axes import Shape, replaced
from envoi.array_api._devices import Device
from envoi.array_api._dtypes import DType, Scalar

current_trace: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


class Trace:
    """A graph that is being built for one device."""

    def __init__(self, device: Device, has_fixed_sizes: bool = False) -> None:
        self.device = device
        self.has_fixed_sizes = has_fixed_sizes
        self.graph = _core.Graph()
        self._is_open = True

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        token = current_trace.set(self)
        try:
            yield
        finally:
            current_trace.reset(token)
            self._is_open = False

    def emit(self, name: str, *inputs: Array, **attributes: Any) -> Traced:
        """Adds an operator of the IR."""
        values = [self.lift(array)._value for array in inputs]
        return Traced(self, self.graph.add(name, values, **attributes))

    def input(self, dtype: DType, shape: Sequence[Any], strides: Shape | None = None) -> Traced:
        array = self.emit("input", dtype=dtype.name, shape=shape)
        array._layout = strides
        return array

    def number(self, number: Scalar, dtype: DType) -> Traced:
        if dtype._kind in _dtypes.COMPLEX:
            parts = (
                self.number(part, _dtypes.real_of(dtype)) for part in (number.real, number.imag)
            )
            return self.emit("elementwise", *parts, op="complex")
        assert not isinstance(number, complex)
        if dtype._kind in _dtypes.INTEGRAL:
            limits = _dtypes.iinfo(dtype)
            if not limits.min <= number <= limits.max:
                raise OverflowError(f"the Python integer {number} is out of range for {dtype.name}")
        return Traced(self, self.graph.add_literal(dtype.name, number))

    def lift(self, array: Array) -> Traced:
        """The array in this graph. One that holds values becomes a constant."""
        if isinstance(array, Traced):
            if array._trace is not self or not self._is_open:
                raise _core.UnsupportedError(
                    "an array from inside envoi.jit is used outside the call that made it"
                )
            return array
        if array.device is not self.device:
            raise ValueError(f"an array on {array.device} meets one on {self.device}")
        with eagerly():
            return self.emit("constant", weight=array._dense()._to_weight())


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    token = current_trace.set(None)
    try:
        yield
    finally:
        current_trace.reset(token)


class Traced(Array):
    """An array whose values are not known yet.

    A view keeps its base and how it was made, so that a write through either shows in both. It
    also has the strides that it would have eagerly, since they decide what is a view.
    """

    __slots__ = (
        "_base",
        "_base_value",
        "_is_reshape",
        "_known_value",
        "_layout",
        "_make_view",
        "_trace",
    )

    def __init__(self, trace: Trace, value: int) -> None:
        self._trace = trace
        self._known_value = value
        self._base: Traced | None = None
        self._base_value = value
        self._is_reshape = False
        self._layout: Sequence[int] | None = None
        self._make_view: Callable[[Traced], Traced] = lambda base: base

    @property
    def _value(self) -> int:
        if self._base is not None and self._base._value != self._base_value:
            self._base_value = self._base._value
            self._known_value = self._make_view(self._base)._value
        return self._known_value

    @property
    def shape(self) -> Any:
        return self._trace.graph.shape(self._known_value)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return _dtypes.named(self._trace.graph.dtype(self._known_value))

    @property
    def device(self) -> Device:
        return self._trace.device

    @property
    def _is_dense(self) -> bool:
        return self._layout is None

    @property
    def _strides(self) -> Shape:
        shape = self.shape
        return tuple(self._layout or (math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def __repr__(self) -> str:
        return f"Array(<traced>, shape={self.shape}, dtype={self.dtype.name})"

    __str__ = __repr__

    def _needs_values(self, *_: Any, **__: Any) -> NoReturn:
        raise _core.UnsupportedError(
            "envoi.jit cannot see an array's values, and the function needs them here: to branch, "
            "to make a Python number, for a shape that depends on them, or for another library. "
            "Choose between values with `where`, or move this step out of the function."
        )

    _item = _dense = __array__ = __dlpack__ = __reduce__ = _needs_values

    def _derive(self, name: str, layout: Sequence[int] | None, **attributes: Any) -> Traced:
        def make_view(base: Traced) -> Traced:
            return self._trace.emit(name, base, **attributes)

        view = make_view(self)
        view._base, view._base_value, view._make_view = self, self._value, make_view
        view._is_reshape = name == "reshape"
        view._layout = layout if self._trace.has_fixed_sizes and view.size > 1 else None
        return view

    def _permute(self, axes: Sequence[int]) -> Traced:
        strides = self._strides
        return self._derive("permute", [strides[axis] for axis in axes], axes=list(axes))

    def _slice(self, axis: int, start: int, length: int, step: int = 1) -> Traced:
        step = 1 if length in (0, 1) else step
        strides = replaced(self._strides, axis, self._strides[axis] * step)
        return self._derive("slice", strides, axis=axis, start=start, length=length, step=step)

    def _reshaped_view(self, shape: Shape) -> Traced | None:
        if self._is_dense:
            return self._derive("reshape", None, shape=shape)
        strides = reshaped_strides(self.shape, self._strides, shape)
        return None if strides is None else self._derive("reshape", strides, shape=shape)

    def _reshape(self, shape: Shape) -> Traced:
        view = self._reshaped_view(shape)
        return self._trace.emit("reshape", self, shape=shape) if view is None else view

    def _broadcast(self, shape: Shape) -> Traced:
        aligned = self._reshape((1,) * (len(shape) - self.ndim) + self.shape)
        if aligned.shape == shape:
            return aligned
        axes = zip(aligned.shape, aligned._strides, strict=True)
        return aligned._derive("broadcast", [0 if n == 1 else by for n, by in axes], shape=shape)

    def _write(self, values: Array) -> None:
        if any(n > 1 and by == 0 for n, by in zip(self.shape, self._layout or (), strict=False)):
            raise ValueError(READ_ONLY)
        base = self._base
        if base is None:
            self._known_value = self._trace.lift(values)._value
        elif self._is_reshape:
            base._write(values._reshape(base.shape))
        else:
            every = self._trace.emit("iota", length=base.size)._reshape(base.shape)
            flat = base._reshape((base.size,))
            flat = self._trace.emit(
                "scatter", flat, values, self._make_view(every), combine="replace"
            )
            base._write(flat._reshape(base.shape))

    def _write_at(self, indices: Sequence[Array], values: Array) -> None:
        self._write(self._trace.emit("scatter", self, values, *indices, combine="replace"))


def emit(name: str, *inputs: Array, **attributes: Any) -> Traced:
    """Adds an operator of the IR to the graph that is being recorded."""
    return active_trace().emit(name, *inputs, **attributes)


def active_trace() -> Trace:
    trace = current_trace.get()
    if trace is None:
        raise _core.UnsupportedError("an array from inside envoi.jit is used after the call")
    return trace


def apply(op: str, *operands: Array) -> Traced:
    return emit("elementwise", *operands, op=op)


def cast(x: Array, dtype: DType) -> Array:
    return x if x.dtype is dtype else emit("cast", x, dtype=dtype.name)


def constant_like(x: Array, number: Scalar) -> Array:
    return active_trace().number(number, x.dtype)._broadcast(x.shape)


def size_value(size: Any, shape: Shape = ()) -> Array:
    """A size, which may be symbolic, in every element of an int64 array."""
    return emit("size_value", size=size)._broadcast(shape)


def coordinates(shape: Shape, axis: int) -> Array:
    line = tuple(size if each == axis else 1 for each, size in enumerate(shape))
    return emit("iota", length=shape[axis])._reshape(line)._broadcast(shape)
