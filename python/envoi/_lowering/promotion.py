"""PyTorch's rules for the dtype of a result."""

import torch

from envoi._lowering.dtypes import is_integral
from envoi._lowering.value import Builder, Operand, Value


def _category(dtype: torch.dtype) -> int:
    if dtype.is_complex:
        return 3
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _number_type(operand: Operand) -> torch.dtype:
    if isinstance(operand, Value):
        category = _category(operand.dtype)
    else:
        category = {bool: 0, float: 2, complex: 3}.get(type(operand), 1)
    default = torch.get_default_dtype()
    return (torch.bool, torch.int64, default, torch.promote_types(default, torch.cfloat))[category]


def result_type(*operands: Operand) -> torch.dtype:
    """Tensors outrank 0-d tensors, which outrank numbers, within a category such as the floats."""
    ranks: list[torch.dtype | None] = [None, None, None]
    for operand in operands:
        if isinstance(operand, Value) and not operand.is_number:
            rank, dtype = min(operand.rank, 1) + 1, operand.dtype
        else:
            rank, dtype = 0, _number_type(operand)
        ranks[rank] = torch.promote_types(ranks[rank] or dtype, dtype)
    result, *higher = (dtype for dtype in ranks if dtype is not None)
    for dtype in higher:
        if _category(dtype) >= _category(result):
            result = dtype
        elif result.is_complex and dtype.is_floating_point:
            result = dtype.to_complex()
    return result


def float_type(dtype: torch.dtype) -> torch.dtype:
    """The result of a function such as `sin`, which takes integers as floats."""
    return torch.get_default_dtype() if is_integral(dtype) else dtype


def promote(builder: Builder, *operands: Operand) -> list[Value]:
    dtype = result_type(*operands)
    return [builder.lift(operand, dtype) for operand in operands]
