"""Checks around `executorch.runtime`, for the programs that use Envoi. Others run untouched.

The stock runtime copies an input's bytes without looking at their order, so a channels-last tensor
is scrambled before any delegate sees it. It also refuses other strides, and raises only a code.
"""

import ctypes
import functools
import json
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from executorch import runtime

from envoi import _core

#: For each input of a method, its axes from outermost to innermost; None unless it is a tensor.
DimOrders = list[list[int] | None]

#: Each is also the RuntimeError that the stock runtime would have raised.
_ERRORS: dict[str, type[Exception]] = {
    base.__name__: type(base.__name__, (base, RuntimeError), {"__module__": "envoi"})
    for base in (
        _core.Error,
        _core.DeviceError,
        _core.FormatError,
        _core.InputError,
        _core.UnsupportedError,
    )
}
_InputError = _ERRORS["InputError"]

#: By the numbers of ExecuTorch's ScalarType.
_DTYPES = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    9: torch.complex64,
    10: torch.complex128,
    11: torch.bool,
    15: torch.bfloat16,
    27: torch.uint16,
    28: torch.uint32,
    29: torch.uint64,
}

_CHANNELS_LAST = [0, 2, 3, 1]

#: A .pte's identifier, header identifier, program size, and the offset and size of its segments.
_PTE_HEADER = struct.Struct("<4x2s2x4s4xQQQ")


def _raise_reported(backend: ctypes.CDLL, cause: RuntimeError) -> None:
    kind, _, message = backend.envoi_take_error().decode(errors="replace").partition("\n")
    _core.raise_interruption()
    if kind:
        raise _ERRORS[kind](message) from cause


class _Input:
    """One tensor input of a method."""

    def __init__(self, position: int, info: Any, dim_order: list[int]) -> None:
        self._name = f"input {position}"
        self._dtype = _DTYPES.get(info.dtype())
        self._shape = list(info.sizes())
        self._dim_order = dim_order

    def conform(self, tensor: Any) -> Any:
        """The same values, laid out as the method was exported."""
        if not isinstance(tensor, torch.Tensor):
            raise _InputError(f"{self._name} must be a tensor, but is {type(tensor).__name__}")
        if not tensor.is_cpu or tensor.layout != torch.strided:
            raise _InputError(f"{self._name} must be a dense tensor on the CPU")
        if self._dtype not in (None, tensor.dtype):
            raise _InputError(f"{self._name} must be {self._dtype}, but is {tensor.dtype}")
        if tensor.dim() != len(self._shape):
            raise _InputError(self.describe_shape(tensor))
        if type(tensor) is not torch.Tensor:
            tensor = tensor.as_subclass(torch.Tensor)
        if (
            tensor.is_neg()
            or tensor.is_conj()
            or not tensor.permute(self._dim_order).is_contiguous()
        ):
            laid_out = torch.empty_permuted(tensor.shape, self._dim_order, dtype=tensor.dtype)
            tensor = laid_out.copy_(tensor.detach())
        if tensor.is_contiguous() or self._dim_order == _CHANNELS_LAST:
            return tensor
        # The stock runtime refuses these strides but copies only bytes, so it is shown others.
        return tensor.permute(self._dim_order).view(tensor.shape)

    def describe_shape(self, tensor: Any) -> str:
        return (
            f"{self._name} must have shape {self._shape}, or less along a dynamic axis, "
            f"but has shape {list(tensor.shape)}"
        )

    def has_exported_shape(self, tensor: Any) -> bool:
        return list(tensor.shape) == self._shape


class _Method(runtime.Method):  # type: ignore[misc]
    def __init__(
        self, method: Any, data: bytes | None, dim_orders: DimOrders, backend: ctypes.CDLL
    ) -> None:
        super().__init__(method)
        # The stock method goes on reading its program's bytes after the program has freed them.
        self._data = data
        self._backend = backend
        self._input_count = len(dim_orders)
        self._tensors = {
            position: _Input(position, self.metadata.input_tensor_meta(position), order)
            for position, order in enumerate(dim_orders)
            if order is not None
        }

    def execute(self, inputs: Any) -> Sequence[Any]:
        inputs = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
        if len(inputs) != self._input_count:
            plural = "s" * (self._input_count != 1)
            raise _InputError(
                f"the method takes {self._input_count} input{plural}, but got {len(inputs)}"
            )
        for position, expected in self._tensors.items():
            inputs[position] = expected.conform(inputs[position])
        self._backend.envoi_take_error()
        try:
            outputs: Sequence[Any] = super().execute(inputs)
        except RuntimeError as error:
            _raise_reported(self._backend, error)
            if "set_inputs" in str(error):
                raise _InputError(self._describe_refusal(inputs)) from error
            raise
        return outputs

    def _describe_refusal(self, inputs: list[Any]) -> str:
        suspects = [
            expected.describe_shape(inputs[position])
            for position, expected in self._tensors.items()
            if not expected.has_exported_shape(inputs[position])
        ]
        if len(self._tensors) < self._input_count:
            suspects.append("an input that is not a tensor differs from its exported value")
        return "; or ".join(suspects) or "ExecuTorch refused the inputs; its log gives the reason"


class _Program(runtime.Program):  # type: ignore[misc]
    def __init__(self, stock: Any, dim_orders: dict[str, DimOrders], backend: ctypes.CDLL) -> None:
        super().__init__(stock._program, stock._data)
        self._dim_orders = dim_orders
        self._backend = backend

    def load_method(self, name: str) -> Any:
        if name in self._dim_orders and self._methods[name] is None:
            self._backend.envoi_take_error()
            try:
                method = self._program.load_method(name)
            except RuntimeError as error:
                _raise_reported(self._backend, error)
                raise
            self._methods[name] = _Method(method, self._data, self._dim_orders[name], self._backend)
        return super().load_method(name)


def _contents_of(data: Any) -> npt.NDArray[np.uint8]:
    """No bytes where there are none to read; the stock runtime reports that."""
    if isinstance(data, bytes):
        return np.frombuffer(data, np.uint8)
    try:
        return np.memmap(data, np.uint8, "r") if isinstance(data, Path | str) else _contents_of(b"")
    except (OSError, ValueError):
        return _contents_of(b"")


def require_whole(contents: npt.NDArray[np.uint8]) -> None:
    if contents.size < _PTE_HEADER.size:
        return
    file_id, header_id, program_size, offset, size = _PTE_HEADER.unpack_from(contents.data)
    whole = max(program_size, offset + size)
    if (file_id, header_id) == (b"ET", b"eh00") and contents.size < whole:
        raise _ERRORS["FormatError"](f"the .pte is truncated: {contents.size} of {whole} bytes")


def install(backend: ctypes.CDLL) -> None:
    """Wraps `Runtime.load_program`."""
    load_stock = runtime.Runtime.load_program

    @functools.wraps(load_stock)
    def load_program(self: Any, data: Any, **options: Any) -> Any:
        if hasattr(data, "read"):
            data = data.read()
        if isinstance(data, bytearray):
            data = bytes(data)
        contents = _contents_of(data)
        try:
            program = load_stock(self, data, **options)
        except RuntimeError:
            require_whole(contents)
            raise
        dim_orders = {}
        for name in program.method_names:
            text = backend.envoi_input_dim_orders(
                contents.ctypes.data, contents.size, name.encode()
            )
            if (orders := json.loads(text)) is not None:
                dim_orders[name] = orders
        if not dim_orders:
            return program
        require_whole(contents)
        return _Program(program, dim_orders, backend)

    runtime.Runtime.load_program = load_program
