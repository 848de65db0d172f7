"""Registers the C++ backend with ExecuTorch's stock runtime."""

import ctypes
import functools
import json

from envoi._core import DeviceError
from envoi._libraries import FOLDER, SUFFIX, prepare_device


def register() -> None:
    """Makes EnvoiBackend available to every .pte that this process loads. Raises DeviceError."""
    _backend()


def take_delegate_calls() -> dict[str, int]:
    """How many delegate calls each device has finished on this thread since this was last asked."""
    calls: dict[str, int] = json.loads(_backend().envoi_take_calls())
    return calls


@functools.cache
def _backend() -> ctypes.CDLL:
    path = FOLDER / f"libenvoi_executorch{SUFFIX}"
    if not path.exists():
        raise DeviceError("Envoi was built without its delegate; build it with ENVOI_EXECUTORCH=ON")

    # This loads the stock runtime, whose registry the backend joins as it is loaded.
    from envoi.executorch import _checked

    # Not "auto", which would start the GPU's driver before any program asks for a device.
    prepare_device("cuda")
    prepare_device("mlx")
    try:
        backend = ctypes.CDLL(str(path))
    except OSError as error:
        raise DeviceError(f"Envoi's ExecuTorch backend did not load: {error}") from error
    backend.envoi_input_dim_orders.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)
    for report in (
        backend.envoi_input_dim_orders,
        backend.envoi_take_calls,
        backend.envoi_take_error,
    ):
        report.restype = ctypes.c_char_p
    _checked.install(backend)
    return backend
