"""Quantized weights in the one form that a program stores: see Dequantize in src/ir/ops.h."""

import weakref
import zlib
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from envoi._lowering.dtypes import HALF_TYPES
from envoi._lowering.value import Builder, Value
from envoi._lowering.weights import bytes_of, derived_weight

FLOAT_TYPES = (torch.float32, *HALF_TYPES)

# The core stores the same memory once, so equal contents get the same memory.
_CONTENTS: weakref.WeakValueDictionary[Any, npt.NDArray[np.uint8]] = weakref.WeakValueDictionary()


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """From a uint8 for each code."""
    return codes if bits == 8 else codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def narrowed(scales: torch.Tensor) -> torch.Tensor:
    """In a half type, if one holds them exactly."""
    for dtype in HALF_TYPES:
        if torch.equal(scales.to(dtype).to(scales.dtype), scales):
            return scales.to(dtype)
    return scales


def _shared_constant(builder: Builder, tensor: torch.Tensor, source: torch.Tensor) -> Value:
    """A tied weight is packed once for each use, and must still be stored once."""
    data = bytes_of(tensor)
    known = _CONTENTS.setdefault((data.size, zlib.crc32(data.data)), data)
    if known is not data and np.array_equal(known, data):
        data = known
    return builder.emit("constant", weight=derived_weight(source, tensor, data))


def quantized_operands(
    builder: Builder, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor
) -> tuple[list[Value], int] | None:
    """The constants and the bit width for integer `codes` [N, K] and `scales` and `zeros` [N, G].

    None if the codes and zeros do not fit in a byte.
    """
    if not torch.equal(zeros, zeros.long().to(zeros.dtype)):
        return None
    low = min(int(codes.min()), int(zeros.min()))
    high = max(int(codes.max()), int(zeros.max()))
    for bits in (4, 8) if codes.shape[-1] % 2 == 0 else (8,):
        middle = 2 ** (bits - 1)
        offset = middle if -middle <= low and high < middle else 0
        if low + offset >= 0 and high + offset < 2 * middle:
            parts = [pack(codes.to(torch.uint8) + offset, bits), narrowed(scales)]
            if (zeros.long() + offset != middle).any():
                parts.append((zeros.long() + offset).to(torch.uint8))
            return [_shared_constant(builder, part, codes) for part in parts], bits
    return None
