"""Run a PyTorch model, exported once, on MLX, CUDA or the CPU."""

from typing import TYPE_CHECKING, Any

from envoi._core import DeviceError, Error, FormatError, InputError, UnsupportedError
from envoi._decompositions import register_decomposition
from envoi._model import Model, devices, load
from envoi._profile import Profile
from envoi._program import Program

if TYPE_CHECKING:
    from envoi._export import export
    from envoi.array_api._jit import jit

__all__ = [
    "DeviceError",
    "Error",
    "FormatError",
    "InputError",
    "Model",
    "Profile",
    "Program",
    "UnsupportedError",
    "devices",
    "export",
    "jit",
    "load",
    "register_decomposition",
]


def __getattr__(name: str) -> Any:
    # Exporting needs torch and running does not, so torch is imported only for the first export.
    if name == "export":
        from envoi._export import export

        return export
    if name == "jit":
        from envoi.array_api._jit import jit

        return jit
    raise AttributeError(f"module 'envoi' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
