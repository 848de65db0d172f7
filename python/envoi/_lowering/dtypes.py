"""How the graph names, holds and computes torch's dtypes."""

import torch

from envoi._lowering.unsupported import Unsupported

_DTYPE_NAMES = {
    getattr(torch, name): name
    for family in (
        ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        ("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    )
    for name in family
}
DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}

HALF_TYPES = (torch.float16, torch.bfloat16)


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


def held_type(dtype: torch.dtype) -> torch.dtype:
    """The graph has no complex32. It holds such values exactly, in complex64."""
    return torch.complex64 if dtype == torch.complex32 else dtype


def is_integral(dtype: torch.dtype) -> bool:
    """Integers and bool."""
    return not (dtype.is_floating_point or dtype.is_complex)


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _DTYPE_NAMES:
        raise Unsupported(f"Envoi has no dtype {dtype}")
    return _DTYPE_NAMES[dtype]
