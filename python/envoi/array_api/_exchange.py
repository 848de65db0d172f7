"""Arrays to and from Python objects, NumPy, DLPack, text and pickles."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from envoi import _core
from envoi._arrays import synchronize
from envoi.array_api import _copying, _dtypes
from envoi.array_api._array import Array
from envoi.array_api._devices import Device, DeviceLike, find_device
from envoi.array_api._dtypes import DType
from envoi.array_api._traced import Traced, current_trace, eagerly, emit

# As DLPack numbers them.
_HOST, _CUDA_TYPE = (1, 0), 2
_HOST_TYPES, _CUDA_TYPES = (1, 3), (2, 13)
_DEFAULT_STREAM, _NO_STREAM = 1, -1


def dlpack_device(device: Device) -> tuple[int, int]:
    return _HOST if device._gpu is None else (_CUDA_TYPE, device._gpu)


def asarray(
    obj: Any,
    /,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    copy: bool | None = None,
) -> Array:
    """An array of Python numbers, nested sequences of them, a buffer, or any library's array.

    It shares the memory of an array or buffer where it can, unless `copy` is true. With
    `copy=False` it raises ValueError where it cannot.
    """
    if isinstance(obj, Array):
        return _adapt(obj, dtype, find_device(device, obj.device), copy)
    if hasattr(obj, "__dlpack__") and not isinstance(obj, np.ndarray):
        shared = _import_dlpack(obj, copy)
        default = _home_of(obj) if shared.device._gpu is None else shared.device
        return _adapt(shared, dtype, find_device(device, default), copy, is_foreign=True)

    if isinstance(obj, list | tuple) and (first := _first_array(obj)) is not None:
        target = find_device(device, first.device)
        if current_trace.get() is not None and copy is not False:
            return _stack_traced([asarray(item, dtype=dtype, device=target) for item in obj])
        obj = _without_arrays(obj)
    else:
        target = find_device(device)
    if isinstance(obj, list | tuple | range | _dtypes.Scalar | np.generic):
        if copy is False:
            raise ValueError("asarray must copy Python numbers and sequences, but copy is False")
        values = _parse(obj, dtype, target)
        dtype = dtype or target._narrowed(_dtypes.named(values.dtype.name))
        return _in_trace(_adapt(from_numpy(values), dtype, target, None, is_foreign=True))
    values = np.asarray(memoryview(obj) if isinstance(obj, bytes) else obj)
    return _adapt(from_numpy(values, copy), dtype, target, copy, is_foreign=True)


def from_dlpack(x: Any, /, *, device: DeviceLike = None, copy: bool | None = None) -> Array:
    """An array of the memory of any DLPack array, without a copy where it can be shared."""
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack needs a __dlpack__ method, which {type(x)} lacks")
    if device is None and not isinstance(x, Array) and x.__dlpack_device__()[0] in _HOST_TYPES:
        device = _home_of(x) or "cpu"
    try:
        return asarray(x, device=device, copy=copy)
    except _CopyNeeded as error:
        raise BufferError(str(error)) from None
    except _core.UnsupportedError as error:
        raise _UnsupportedTransfer(str(error)) from None


class _UnsupportedTransfer(_core.UnsupportedError, BufferError):
    """The standard asks from_dlpack for a BufferError."""


class _CopyNeeded(ValueError):
    pass


def _home_of(foreign: object) -> Device | None:
    return find_device("mlx") if type(foreign).__module__.startswith("mlx.") else None


def _in_trace(array: Array) -> Array:
    """Inside envoi.jit a new array is traced, so that the function may go on to change it."""
    trace = current_trace.get()
    return array if trace is None or trace.device is not array.device else trace.lift(array)


def _adapt(
    x: Array, dtype: DType | None, target: Device, copy: bool | None, is_foreign: bool = False
) -> Array:
    dtype = target._require(dtype or x.dtype)
    if is_foreign and target == "mlx" and x.device == "cpu" and x.dtype not in target._lacking:
        # Both devices compute on host memory.
        x = _core.adopt(x._to_dlpack(), target._engine)
    if not copy and dtype is x.dtype and target is x.device:
        return x
    if copy is False:
        raise _CopyNeeded(
            f"{x.dtype.name} on {x.device} cannot become {dtype.name} on {target} without a copy"
        )
    return _copying.astype(x, dtype, device=target)


def _first_array(sequence: Any) -> Array | None:
    kinds = set(map(type, sequence))
    if Array in kinds or Traced in kinds:
        return next(item for item in sequence if isinstance(item, Array))
    if list not in kinds and tuple not in kinds:
        return None
    nested = (_first_array(item) for item in sequence if isinstance(item, list | tuple))
    return next((array for array in nested if array is not None), None)


def _without_arrays(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_without_arrays(each) for each in item]
    return to_host(item) if isinstance(item, Array) else item


def _stack_traced(items: list[Array]) -> Array:
    dtype = _dtypes.result_type(*items)
    rows = [_copying.converted(item, dtype)._reshape((1, *item.shape)) for item in items]
    return emit("concat", *rows, axis=0)


def _parse(obj: Any, dtype: DType | None, device: Device) -> npt.NDArray[Any]:
    wanted = None if dtype is None else _dtypes.to_numpy(device._require(dtype))
    with np.errstate(over="ignore"):
        values = np.array(obj, dtype=wanted)
    if values.dtype.kind == "O" and all(isinstance(item, int) for item in values.flat):
        raise OverflowError("a Python integer does not fit in 64 bits")
    return values


def from_numpy(values: npt.NDArray[Any], copy: bool | None = None) -> Array:
    """The values on the cpu device, in the same memory if DLPack can describe it."""
    dtype = _dtypes.named(values.dtype.name)
    whole_strides = all(stride % values.itemsize == 0 for stride in values.strides)
    if not (whole_strides and values.flags.aligned and values.dtype.isnative):
        if copy is False:
            raise _CopyNeeded("the array is misaligned or byte-swapped, and cannot be shared")
        values = np.array(values, values.dtype.newbyteorder("="), order="C")
    shared = _core.view_as_bfloat16(values.view(np.uint16)) if dtype is _dtypes.bfloat16 else values
    return _core.adopt(shared, find_device("cpu")._engine)


def _import_dlpack(foreign: Any, copy: bool | None) -> Array:
    if getattr(foreign, "requires_grad", False):
        foreign = foreign.detach()
    # DLPack would drop a negation or conjugation that torch has put off.
    if hasattr(foreign, "resolve_conj") and (foreign.is_conj() or foreign.is_neg()):
        if copy is False:
            raise _CopyNeeded("a lazily conjugated or negated tensor cannot be shared")
        foreign = foreign.resolve_conj().resolve_neg()
    device_type, index = foreign.__dlpack_device__()
    options: dict[str, Any] = {}
    if device_type in _CUDA_TYPES:
        options = {"stream": _DEFAULT_STREAM}
    elif device_type not in _HOST_TYPES:
        options = {"dl_device": _HOST, "copy": copy}
    try:
        capsule = foreign.__dlpack__(max_version=(1, 0), **options)
    except TypeError:
        capsule = foreign.__dlpack__(**options)
    return _core.adopt(
        capsule, find_device(f"cuda:{index}" if device_type in _CUDA_TYPES else "cpu")._engine
    )


def to_dlpack(
    x: Array,
    stream: Any,
    max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    here = dlpack_device(x.device)
    wanted = here if dl_device is None else (int(dl_device[0]), dl_device[1])
    if wanted not in (here, _HOST) or (wanted != here and copy is False):
        raise BufferError(f"an array on {x.device} cannot be shared as DLPack device {wanted}")
    if wanted == _HOST and stream is not None:
        raise ValueError("host memory has no stream")
    # PyTorch cannot take negative strides, and only versioned capsules can say "read-only".
    is_awkward = min(x._strides, default=0) < 0 or (max_version is None and not x._is_writable)
    is_copy = wanted != here or copy or (copy is None and is_awkward)
    if is_copy:
        x = _copying.copy(x) if wanted == here else _copying.astype(x, x.dtype, device="cpu")
    if wanted != _HOST and stream not in (None, _DEFAULT_STREAM, _NO_STREAM):
        synchronize(x.device.name, 0)
    capsule = x._to_dlpack().__dlpack__(max_version=max_version)
    if is_copy:
        _core.mark_as_copy(capsule)
    return capsule


def to_host(x: Array) -> npt.NDArray[Any]:
    """The values, perhaps in the same memory. bfloat16 comes as float32."""
    if isinstance(x, Traced):
        x._needs_values()
    with eagerly():
        if x.dtype is _dtypes.bfloat16:
            x = _copying.copy(x, _dtypes.float32)
        if x.device._gpu is not None:
            x = _copying.astype(x, x.dtype, device="cpu")
    return x._to_numpy()


def to_numpy(x: Array, dtype: Any, copy: bool | None) -> npt.NDArray[Any]:
    is_copied = x.device._gpu is not None or x.dtype is _dtypes.bfloat16
    if is_copied and copy is False:
        raise ValueError(f"{x.dtype.name} on {x.device} cannot become a NumPy array without a copy")
    return np.asarray(to_host(x), dtype=dtype, copy=None if is_copied else copy)


def to_text(x: Array, with_type: bool) -> str:
    if not with_type:
        return str(to_host(x))
    values = np.array2string(to_host(x), separator=", ", prefix="Array(")
    is_abridged = x.size > np.get_printoptions()["threshold"] or (x.size == 0 and x.ndim > 1)
    shape = f", shape={x.shape}" if is_abridged else ""
    return f"Array({values}{shape}, dtype={x.dtype.name}, device={x.device!r})"


def to_pickle(x: Array) -> tuple[Any, ...]:
    return _from_pickle, (to_host(x), x.dtype, x.device)


def _from_pickle(values: npt.NDArray[Any], dtype: DType, device: Device) -> Array:
    return asarray(values, dtype=dtype, device=device, copy=True)
