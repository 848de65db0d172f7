"""The devices, and what the inspection API says of them."""

from __future__ import annotations

import functools
import os
from typing import Any

from envoi import _core
from envoi._libraries import gpu_index, prepare_device
from envoi._model import devices as device_names
from envoi.array_api import _dtypes
from envoi.array_api._dtypes import DType

MAX_DIMENSIONS = 32


class Device:
    """Where an array lives and is computed. It equals its name, such as "cpu" or "cuda:1"."""

    __slots__ = ("_default_float", "_engine", "_gpu", "_lacking", "name")

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self.name = engine.name
        self._gpu = gpu_index(self.name)
        # No GPU that MLX runs on has float64.
        self._lacking = (_dtypes.float64, _dtypes.complex128) if self.name == "mlx" else ()
        self._default_float = _dtypes.float32 if self._lacking else _dtypes.float64

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, str) and other == self.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return repr(self.name)

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return find_device, (self.name,)

    def _require(self, dtype: object) -> DType:
        checked = _dtypes.checked(dtype)
        if checked in self._lacking:
            raise _core.UnsupportedError(f"the {self.name} device has no {checked.name}")
        return checked

    def _narrowed(self, dtype: DType) -> DType:
        """The dtype that Python numbers of this width get here."""
        narrower = {_dtypes.float64: _dtypes.float32, _dtypes.complex128: _dtypes.complex64}
        return narrower[dtype] if dtype in self._lacking else dtype


DeviceLike = Device | str | None


@functools.cache
def device_of(engine: _core.Engine) -> Device:
    return Device(engine)


@functools.cache
def _named(name: str, _meaning_of_auto: str | None) -> Device:
    prepare_device(name)
    return device_of(_core.Engine.of(name))


def find_device(device: DeviceLike, default: Device | None = None) -> Device:
    if isinstance(device, Device):
        return device
    if device is None and default is not None:
        return default
    if device is not None and not isinstance(device, str):
        raise ValueError(f"expected a device or its name, such as 'cpu', got {device!r}")
    return _named(device or "auto", os.environ.get("ENVOI_DEVICE"))


class Info:
    """What this namespace can do on this machine."""

    def capabilities(self) -> dict[str, bool | int]:
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": MAX_DIMENSIONS,
        }

    def default_device(self) -> Device:
        """ENVOI_DEVICE if that is set, else the first of `devices()`."""
        return find_device(None)

    def devices(self) -> tuple[Device, ...]:
        return tuple(find_device(name) for name in device_names())

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, DType]:
        real = find_device(device)._default_float
        return {
            "real floating": real,
            "complex floating": _dtypes.complex_of(real),
            "integral": _dtypes.int64,
            "indexing": _dtypes.int64,
        }

    def dtypes(
        self, *, device: DeviceLike = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """The standard's dtypes that the device has. It has float16 and bfloat16 as well."""
        left_out = (*find_device(device)._lacking, _dtypes.float16, _dtypes.bfloat16)
        return {
            dtype.name: dtype
            for dtype in _dtypes.ALL
            if dtype not in left_out and (kind is None or _dtypes.isdtype(dtype, kind))
        }


def __array_namespace_info__() -> Info:
    """The inspection API."""
    return Info()
