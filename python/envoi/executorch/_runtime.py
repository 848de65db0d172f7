"""Registers the C++ backend with ExecuTorch's stock runtime."""

import ctypes
import functools
import importlib.metadata
import json
from pathlib import Path

from envoi._core import DeviceError
from envoi._libraries import SUFFIX, preload_mlx

#: ExecuTorch has no stable C++ ABI, so only the version that the backend links will do.
VERSION = "1.5.1"


def register() -> None:
    """Makes EnvoiBackend available to every .pte that this process loads. Raises DeviceError."""
    _backend()


def take_delegate_calls() -> dict[str, int]:
    """How many delegate calls each device has finished on this thread since this was last asked."""
    calls: dict[str, int] = json.loads(_backend().envoi_take_calls())
    return calls


def _installed_version() -> str | None:
    try:
        return importlib.metadata.version("executorch").partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def _backend() -> ctypes.CDLL:
    if (found := _installed_version()) != VERSION:
        raise DeviceError(
            f"Envoi's backend needs executorch {VERSION}, but found {found or 'none'}; "
            "install it with: pip install 'envoi[executorch]'"
        )
    path = Path(__file__).parent.parent / f"libenvoi_executorch{SUFFIX}"
    if not path.exists():
        raise DeviceError(f"Envoi was built without executorch {VERSION} installed; build it again")

    # This loads the stock runtime, whose registry the backend joins as it is loaded.
    from envoi.executorch import _checked

    preload_mlx()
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
