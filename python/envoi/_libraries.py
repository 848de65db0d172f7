"""Finds the native libraries that other Python packages install, wherever on `sys.path` they are.

If one is missing so is its device, whose error gives the reason.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import re
import sys
import warnings
from pathlib import Path

from envoi import _core

FOLDER = Path(_core.__file__).parent
SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"

_CUDA_DEVICE = FOLDER / "libenvoi_cuda.so"


def gpu_index(name: str) -> int | None:
    """0 for "cuda" and 1 for "cuda:1". None for any other device, or a name that is none."""
    found = re.fullmatch(r"cuda(?::([0-9]+))?", name)
    return None if found is None else int(found[1] or 0)


def prepare_device(name: str) -> None:
    """Lets the device of that name, or those that "auto" may choose, find their libraries."""
    if name in ("auto", "mlx"):
        _preload_mlx()
    if name == "auto" or gpu_index(name) is not None:
        _offer_nvidia_packages()
    if name == "auto" and os.environ.get("ENVOI_DEVICE", "") in ("", "auto"):
        _warn_of_unusable_gpu()


def _folders_of(package: str) -> list[str]:
    """Does not import it."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return []
    return list((spec and spec.submodule_search_locations) or ())


@functools.cache
def _preload_mlx() -> None:
    for folder in _folders_of("mlx"):
        library = Path(folder, "lib", "libmlx" + SUFFIX)
        if library.exists():
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(library))
            return


@functools.cache
def _offer_nvidia_packages() -> None:
    """The libraries are large and few models need them all, so the device loads them itself."""
    with contextlib.suppress(OSError):
        for folder in _folders_of("nvidia"):
            ctypes.CDLL(str(_CUDA_DEVICE)).envoi_cuda_search_packages(os.fsencode(folder))


@functools.cache
def _warn_of_unusable_gpu() -> None:
    """Takes the warning that the core would print on stderr, and points it at the user's line."""
    if (message := _core.take_unused_gpu_warning()) is None:
        return
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("envoi."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)
