"""Finds the native libraries that other Python packages install."""

import contextlib
import ctypes
import functools
import importlib.util
import sys
from pathlib import Path

SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"


@functools.cache
def preload_mlx() -> None:
    """Loads libmlx from the mlx package, wherever on `sys.path` that is, without importing it.

    If that fails so does the mlx device, whose error gives the reason.
    """
    with contextlib.suppress(ImportError, OSError, ValueError):
        package = importlib.util.find_spec("mlx")
        for folder in (package and package.submodule_search_locations) or ():
            library = Path(folder, "lib", "libmlx" + SUFFIX)
            if library.exists():
                ctypes.CDLL(str(library))
                return
