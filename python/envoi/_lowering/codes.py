"""Quantizing and dequantizing, written in the primitives and in the forms that kernels know."""

import torch

from envoi._lowering.value import Operand, Value
from envoi._lowering.weights import stored_tensor

#: What flipping the top bit adds to an int8.
_SIGN_OFFSET = 128


def _plus(number: Operand, offset: int) -> Operand:
    return number + offset if offset else number


def quantize(
    x: Value, inverse: Operand, zero: Operand, low: Operand, high: Operand, dtype: torch.dtype
) -> Value:
    """clamp(round(x * inverse) + zero, low, high).

    Dot product instructions take unsigned activations. So signed codes are made as unsigned ones,
    which `steps` reads directly, and their top bit is flipped for any other reader.
    """
    offset = _SIGN_OFFSET if dtype == torch.int8 and x.dtype == torch.float32 else 0
    lifted = [y.to(x.dtype) if isinstance(y, Value) else y for y in (zero, low, high)]
    zero, low, high = (_plus(number, offset) for number in lifted)
    codes = ((x * inverse).apply("rint") + zero).apply("clip", low, high)
    if not offset:
        return codes.to(dtype)
    return (codes.to(torch.uint8) ^ _SIGN_OFFSET).then("bitcast", dtype=dtype)


def steps(codes: Value, zero: Operand | None, dtype: torch.dtype = torch.float32) -> Value:
    """codes - zero, as floats."""
    zero = 0 if zero is None else simplest(zero)
    if dtype == torch.float32 and (unsigned := _unflipped(codes)) is not None:
        codes = unsigned
        zero = _plus(zero.to(dtype) if isinstance(zero, Value) else zero, _SIGN_OFFSET)
    return codes.to(dtype) if isinstance(zero, int) and zero == 0 else codes.to(dtype) - zero


def _unflipped(codes: Value) -> Value | None:
    if codes.op != "bitcast" or codes.dtype != torch.int8 or codes.inputs[0].op != "bit_xor":
        return None
    unsigned, mask = codes.inputs[0].inputs
    number = mask.beneath("broadcast", "reshape").attributes.get("number")
    return unsigned if number == _SIGN_OFFSET else None


def simplest(zero: Operand) -> Operand:
    """Stored zero points that are all one integer, as that number."""
    tensor = stored_tensor(zero) if isinstance(zero, Value) else None
    if tensor is None or tensor.numel() == 0 or tensor.is_floating_point():
        return zero
    first = int(tensor.flatten()[0])
    return first if bool((tensor == first).all()) else zero


def narrowest(scale: Value) -> Value:
    """PT2E passes scales in float64. One that float32 holds is taken in that, as GPUs want."""
    if scale.dtype != torch.float64:
        return scale
    source = scale.beneath("reshape")
    if source.op == "cast" and source.inputs[0].dtype == torch.float32:
        return source.inputs[0].reshape(scale.shape)
    tensor = stored_tensor(scale)
    is_exact = tensor is not None and torch.equal(tensor.float().double(), tensor)
    return scale.to(torch.float32) if is_exact else scale
