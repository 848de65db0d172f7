"""The array object."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from envoi import _core
from envoi.array_api import _dtypes
from envoi.array_api._axes import Shape, replaced
from envoi.array_api._devices import Device, DeviceLike, device_of

_VERSIONS = (None, "2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
READ_ONLY = "the array is read-only: it is broadcast, or shares read-only memory"


class OperandError(TypeError):
    """An operand that is neither one of our arrays nor a Python number."""


class Implementation:
    """What the methods call. Those functions need `Array`, so `_binding` fills this in later."""

    namespace: ModuleType
    get_item: Callable[[Array, Any], Array]
    set_item: Callable[[Array, Any, Any], None]
    copy: Callable[[Array], Array]
    write: Callable[[Array, Array], None]
    write_at: Callable[[Array, Sequence[Array], Array], None]
    to_numpy: Callable[[Array, Any, bool | None], Any]
    to_dlpack: Callable[..., Any]
    dlpack_device: Callable[[Device], tuple[int, int]]
    to_text: Callable[..., str]
    to_pickle: Callable[[Array], tuple[Any, ...]]


implementation = Implementation()
#: The public functions, by name.
functions: dict[str, Callable[..., Array]] = {}


def _operator(name: str, reflected: bool = False) -> Callable[[Array, Any], Array]:
    def forward(self: Array, other: Any, /) -> Any:
        try:
            return functions[name](self, other)
        except OperandError:
            return NotImplemented

    def backward(self: Array, other: Any, /) -> Any:
        try:
            return functions[name](other, self)
        except OperandError:
            return NotImplemented

    return backward if reflected else forward


def _in_place(name: str) -> Callable[[Array, Any], Array]:
    def method(self: Array, other: Any, /) -> Array:
        result = functions[name](self, other)
        if result.shape != self.shape:
            raise ValueError(
                f"{name} in place would change the shape {self.shape} to {result.shape}"
            )
        self[...] = result
        return self

    return method


def _operators(name: str) -> tuple[Callable[[Array, Any], Array], ...]:
    return _operator(name), _operator(name, reflected=True), _in_place(name)


class Array(_core.Array):
    """An n-dimensional array on one device. `asarray` and the other creation functions make one.

    Indexing by ints and slices, transposing and, where strides allow, reshaping give views.
    """

    __slots__ = ()
    __module__ = "envoi.array_api"
    # NumPy then leaves `numpy.float64(2) * array` to our operators.
    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    def __init__(self) -> None:
        raise TypeError("arrays are made by asarray, zeros and the other creation functions")

    @property
    def device(self) -> Device:
        """Where the array lives and is computed."""
        return device_of(self._engine)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def T(self) -> Array:
        """The transpose of a matrix."""
        if self.ndim != 2:
            raise ValueError(f"T needs 2 dimensions, not {self.ndim}; use mT or permute_dims")
        return self._permute((1, 0))

    @property
    def mT(self) -> Array:
        """The array with its last two axes swapped."""
        return functions["matrix_transpose"](self)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in _VERSIONS:
            raise ValueError(f"version {api_version!r} of the standard is not supported")
        return implementation.namespace

    def to_device(self, device: DeviceLike, /, *, stream: int | Any | None = None) -> Array:
        """This array if it is on `device` already, else a copy there."""
        if stream is not None:
            raise ValueError("to_device takes no stream: CUDA work goes on the default stream")
        return functions["asarray"](self, device=device)

    def _index(self, key: Any) -> Array:
        """The base class's `__getitem__` takes ints and slices itself, and leaves the rest here."""
        return implementation.get_item(self, key)

    def __setitem__(self, key: Any, value: Any, /) -> None:
        implementation.set_item(self, key, value)

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("a 0-d array has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[row] for row in range(len(self)))

    def __bool__(self, /) -> bool:
        if self.size != 1:
            raise ValueError(f"an array of the shape {self.shape} is not true or false; use any")
        return bool(self._item())

    def __int__(self, /) -> int:
        return int(self._number("int"))

    def __float__(self, /) -> float:
        return float(self._number("float"))

    def __complex__(self, /) -> complex:
        return complex(self._number("complex"))

    def __index__(self, /) -> int:
        _dtypes.require_kind("an index", self.dtype, _dtypes.INTEGRAL)
        return int(self._number("index"))

    def _number(self, target: str) -> Any:
        if self.ndim != 0:
            raise TypeError(f"only a 0-d array converts to {target}, not one of shape {self.shape}")
        return self._item()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return implementation.to_numpy(self, dtype, copy)

    def __dlpack__(
        self,
        /,
        *,
        stream: int | Any | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return implementation.to_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self, /) -> tuple[int, int]:
        return implementation.dlpack_device(self.device)

    def __repr__(self) -> str:
        return implementation.to_text(self, with_type=True)

    def __str__(self) -> str:
        return implementation.to_text(self, with_type=False)

    def __format__(self, specification: str) -> str:
        return format(self._number("a number"), specification) if specification else str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return implementation.to_pickle(self)

    def __abs__(self, /) -> Array:
        return functions["abs"](self)

    def __neg__(self, /) -> Array:
        return functions["negative"](self)

    def __pos__(self, /) -> Array:
        return functions["positive"](self)

    def __invert__(self, /) -> Array:
        return functions["bitwise_invert"](self)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]

    # The views and writes that all else is built on. Their arguments are valid. A traced array has
    # its own.

    def _permute(self, axes: Sequence[int]) -> Array:
        shape, strides = self.shape, self._strides
        return self._view([shape[axis] for axis in axes], [strides[axis] for axis in axes], 0)

    def _slice(self, axis: int, start: int, length: int, step: int = 1) -> Array:
        strides = self._strides
        stepped = replaced(strides, axis, strides[axis] * step if length > 1 else 1)
        return self._view(replaced(self.shape, axis, length), stepped, start * strides[axis])

    def _broadcast(self, shape: Shape) -> Array:
        kept = [
            0 if n == 1 else stride for n, stride in zip(self.shape, self._strides, strict=True)
        ]
        return self._view(shape, [0] * (len(shape) - len(kept)) + kept, 0)

    def _reshaped_view(self, shape: Shape) -> Array | None:
        strides = () if self._is_dense else reshaped_strides(self.shape, self._strides, shape)
        return None if strides is None else self._view(shape, strides, 0)

    def _reshape(self, shape: Shape) -> Array:
        view = self._reshaped_view(shape)
        return self._dense()._view(shape, (), 0) if view is None else view

    def _dense(self) -> Array:
        return self if self._is_dense else implementation.copy(self)

    def _write(self, values: Array) -> None:
        """`values` has this array's shape and dtype."""
        implementation.write(self, values)

    def _write_at(self, indices: Sequence[Array], values: Array) -> None:
        """Sets the slices that the int64 indices, one for each leading axis, select."""
        implementation.write_at(self, indices, values)


def reshaped_strides(shape: Shape, strides: Shape, target: Shape) -> list[int] | None:
    """The strides that give the same elements the shape `target`, if any do."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size != 1:
            runs.append((size, stride))
    result = []
    left = stride = 1
    for size in reversed(target):
        if left == 1 and size != 1:
            left, stride = runs.pop()
        if left % size != 0:
            return None
        result.append(stride)
        left, stride = left // size, stride * size
    return result[::-1]


def require_array(function: str, value: object) -> Array:
    if not isinstance(value, Array):
        raise OperandError(
            f"{function} takes arrays of envoi.array_api, not {type(value).__name__}; use asarray"
        )
    return value


Operand = Array | bool | int | float | complex

_core.register_array_types(Array, _dtypes.ALL)
