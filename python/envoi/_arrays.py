"""Hands the arrays of torch, NumPy and other DLPack libraries to the core, without copying."""

import ctypes
import functools
import numbers
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from envoi import _core
from envoi._libraries import gpu_index

# Device types and the default stream, as DLPack numbers them.
_CPU = 1
_HOST_DEVICES = (_CPU, 3)
_CUDA_DEVICES = (2, 13)
_DEFAULT_STREAM = 1

_NUMPY_TYPES = (np.ndarray, np.generic)
#: What a library raises for an array that it cannot export.
_EXPORT_ERRORS = (BufferError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True, slots=True)
class Parameter:
    """One of a model's flat inputs."""

    name: str
    dtype: str
    written: bool

    def error(self, problem: str) -> _core.InputError:
        return _core.InputError(f"input '{self.name}' {problem}")


class Scalar(np.ndarray[Any, Any]):
    """A Python number as a 0-d array. It has no say in which library the results belong to."""


def run(model: _core.Model, parameters: Sequence[Parameter], inputs: Sequence[Any]) -> list[Any]:
    """Runs the model. The results belong to the library of the first CUDA input, else the first."""
    torch = sys.modules.get("torch")
    if torch is None:
        return _run_any(None, model, parameters, inputs)
    # Plain torch tensors get a path of their own, since a whole GPU model may take only 100 µs.
    capsules = []
    gpu = -1
    for value in inputs:
        if type(value) is not torch.Tensor or value.is_neg() or value.is_conj():
            return _run_any(torch, model, parameters, inputs)
        try:
            capsules.append(torch.to_dlpack(value))
        except _EXPORT_ERRORS:
            return _run_any(torch, model, parameters, inputs)
        if gpu < 0 and value.is_cuda:
            gpu = value.get_device()
    results = model.run_to_capsules(capsules, _current_stream(torch, gpu) if gpu >= 0 else 0)
    return list(map(torch.from_dlpack, results))


def _run_any(
    torch: Any, model: _core.Model, parameters: Sequence[Parameter], inputs: Sequence[Any]
) -> list[Any]:
    tensor_type = getattr(torch, "Tensor", ())
    views: list[Any] = []
    foreign = []
    leader = stream = None
    for position, value in enumerate(inputs):
        parameter = parameters[position]
        if isinstance(value, tensor_type):
            views.append(_from_torch(torch, value, parameter))
            if stream is None and value.is_cuda:
                leader, stream = value, _current_stream(torch, value.get_device())
        elif isinstance(value, _NUMPY_TYPES):
            views.append(_from_numpy(value, parameter))
        else:
            foreign.append(position)
            views.append(None)
        if leader is None and type(value) is not Scalar:
            leader = value

    # These wait until torch's stream is known, since each producer must order its work before it.
    must_wait = False
    for position in foreign:
        value = inputs[position]
        views[position], on_cuda = _from_dlpack(value, parameters[position], stream)
        must_wait |= on_cuda
        if on_cuda and stream is None:
            leader, stream = value, 0

    if torch is not None and (leader is None or isinstance(leader, tensor_type)):
        results = [torch.from_dlpack(x) for x in model.run_to_capsules(views, stream or 0)]
        if must_wait:
            synchronize(model.device(), stream or 0)
        return results
    if leader is None or isinstance(leader, _NUMPY_TYPES):
        return model.run_to_numpy(views, 0)
    importer = _importer_of(leader)
    if importer is None and stream is None:
        return model.run_to_numpy(views, 0)
    results = model.run_to_dlpack(views, 0)
    if must_wait:
        synchronize(model.device(), 0)
    return results if importer is None else [importer(result) for result in results]


def prepare(model: _core.Model, parameters: Sequence[Parameter], inputs: Sequence[Any]) -> None:
    """Each input is an array, or the shape of a dense one."""
    torch = sys.modules.get("torch")
    views: list[Any] = []
    for value, parameter in zip(inputs, parameters, strict=True):
        if isinstance(value, tuple | list):
            if not all(
                isinstance(size, numbers.Integral) and 0 <= int(size) < 2**63 for size in value
            ):
                raise parameter.error(f"must be an array or a shape, but is {value!r}")
            views.append(tuple(map(int, value)))
        elif isinstance(value, getattr(torch, "Tensor", ())):
            views.append(_from_torch(torch, value, parameter))
        elif isinstance(value, _NUMPY_TYPES):
            views.append(_from_numpy(value, parameter))
        else:
            views.append(_from_dlpack(value, parameter, None)[0])
    model.prepare(views)


def recast(value: Any, old: str, new: str) -> Any:
    """Converts a torch tensor of one dtype. A graph takes and gives complex32 as complex64."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor) and value.dtype == getattr(torch, old):
        return value.to(getattr(torch, new))
    return value


def _current_stream(torch: Any, gpu: int) -> int:
    # torch.cuda.current_stream() takes microseconds; this is what torch's own compiler calls.
    stream: int = torch._C._cuda_getCurrentRawStream(gpu)
    return stream


def _from_torch(torch: Any, tensor: Any, parameter: Parameter) -> Any:
    # DLPack would drop a pending negation or conjugation.
    if tensor.is_neg() or tensor.is_conj():
        if parameter.written:
            raise parameter.error("is changed by the model, so it cannot be a lazy conjugate view")
        tensor = tensor.resolve_conj().resolve_neg()
    try:
        return torch.to_dlpack(tensor)
    except _EXPORT_ERRORS as error:
        reason = str(error).partition("\n")[0]
        raise parameter.error(f"must be a dense tensor on the CPU or CUDA: {reason}") from error


def _from_numpy(array: Any, parameter: Parameter) -> Any:
    if isinstance(array, np.generic):
        array = np.asarray(array)
    dtype, flags = array.dtype, array.flags
    is_bfloat16 = dtype.kind == "V" and dtype.name == "bfloat16"
    if dtype.kind not in "biufc" and not is_bfloat16:
        raise parameter.error(f"must be {parameter.dtype}, but is {dtype}")
    # DLPack counts strides in whole elements, which NumPy's fields and byte buffers need not be.
    whole_strides = flags.forc or all(stride % dtype.itemsize == 0 for stride in array.strides)
    usable = whole_strides and flags.aligned and dtype.isnative
    if parameter.written and not (usable and flags.writeable):
        raise parameter.error(
            "is changed by the model, so it must be writable, aligned and in native byte order"
        )
    if not usable:
        array = np.array(array, dtype.newbyteorder("="), order="C")
    return _core.view_as_bfloat16(array.view(np.uint16)) if is_bfloat16 else array


def _from_dlpack(array: Any, parameter: Parameter, stream: int | None) -> tuple[Any, bool]:
    """A capsule, and whether its memory is CUDA's."""
    if not (hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__")):
        raise parameter.error(
            f"must be a torch, NumPy or DLPack array of {parameter.dtype}, "
            f"but is of type {type(array).__name__}"
        )
    try:
        device_type = array.__dlpack_device__()[0]
        options: dict[str, Any] = {}
        if device_type in _CUDA_DEVICES:
            options = {"stream": stream or _DEFAULT_STREAM}
        elif device_type not in _HOST_DEVICES:
            options = {"dl_device": (_CPU, 0), "copy": False if parameter.written else None}
        try:
            capsule = array.__dlpack__(max_version=(1, 0), **options)
        except TypeError:
            capsule = array.__dlpack__(**options)
    except _EXPORT_ERRORS as error:
        raise parameter.error(f"could not be read through DLPack: {error}") from error
    return capsule, device_type in _CUDA_DEVICES


def _importer_of(array: Any) -> Callable[[Any], Any] | None:
    """The `from_dlpack` of an array's own library, if it has one."""
    if hasattr(array, "__array_namespace__"):
        library = array.__array_namespace__()
    else:
        library = sys.modules.get(type(array).__module__.partition(".")[0])
    return getattr(library, "from_dlpack", None)


@functools.cache
def _cuda_driver(gpu: int) -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    driver = ctypes.CDLL("libcuda.so.1")
    context = ctypes.c_void_p()
    _check(driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), gpu))
    return driver, context


def _check(status: int) -> None:
    if status != 0:
        raise _core.DeviceError(f"waiting for the GPU failed with CUDA error {status}")


def synchronize(device: str, stream: int) -> None:
    """A library that does not share our stream may reuse an input or read a result at once."""
    driver, context = _cuda_driver(gpu_index(device) or 0)
    _check(driver.cuCtxPushCurrent_v2(context))
    status = driver.cuStreamSynchronize(ctypes.c_void_p(stream))
    driver.cuCtxPopCurrent_v2(None)
    _check(status)
