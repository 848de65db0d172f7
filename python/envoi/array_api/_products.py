"""Matrix, tensor and vector products."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from envoi.array_api import _dtypes
from envoi.array_api._array import Array, require_array
from envoi.array_api._axes import axes_of, axis_of, broadcast_shapes
from envoi.array_api._dtypes import NUMERIC, DType
from envoi.array_api._elementwise import conj
from envoi.array_api._fusing import fused
from envoi.array_api._manipulation import broadcast_arrays, moveaxis
from envoi.array_api._traced import cast, emit


@fused
def _matmul(x1: Array, x2: Array, *, dtype: DType) -> Array:
    return emit("matmul", cast(x1, dtype), cast(x2, dtype))


def _product_type(function: str, x1: Array, x2: Array) -> DType:
    dtype = _dtypes.result_type(require_array(function, x1), require_array(function, x2))
    _dtypes.require_kind(function, dtype, NUMERIC)
    return dtype


def matmul(x1: Array, x2: Array, /) -> Array:
    """The matrix product of the last two axes. A vector is a row in x1, a column in x2."""
    dtype = _product_type("matmul", x1, x2)
    left = x1._reshape((1, *x1.shape)) if x1.ndim == 1 else x1
    right = x2._reshape((*x2.shape, 1)) if x2.ndim == 1 else x2
    if x1.ndim == 0 or x2.ndim == 0 or left.shape[-1] != right.shape[-2]:
        raise ValueError(f"matmul: the shapes {x1.shape} and {x2.shape} do not fit")
    batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
    if right.ndim > 2:
        left, right = (x._broadcast(batch + x.shape[-2:]) for x in (left, right))
    rows = x1.shape[-2:-1] if x1.ndim > 1 else ()
    columns = x2.shape[-1:] if x2.ndim > 1 else ()
    return _matmul(left, right, dtype=dtype)._reshape(batch + rows + columns)


def tensordot(
    x1: Array, x2: Array, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2
) -> Array:
    """Sums products over pairs of axes: those listed, or the last of x1 and the first of x2."""
    _product_type("tensordot", x1, x2)
    if not isinstance(axes, tuple | list):
        count = operator.index(axes)
        if count < 0:
            raise ValueError(f"tensordot cannot sum over {count} axes")
        axes = (list(range(-count, 0)), list(range(count)))
    first, second = axes_of(axes[0], x1.ndim), axes_of(axes[1], x2.ndim)
    summed = [x1.shape[axis] for axis in first]
    if summed != [x2.shape[axis] for axis in second]:
        raise ValueError(f"tensordot: the axes {axes} of {x1.shape} and {x2.shape} differ in size")
    left = moveaxis(x1, first, tuple(range(-len(first), 0)))
    right = moveaxis(x2, second, tuple(range(len(second))))
    rows, columns = left.shape[: left.ndim - len(first)], right.shape[len(second) :]
    product = matmul(
        left._reshape((math.prod(rows), math.prod(summed))),
        right._reshape((math.prod(summed), math.prod(columns))),
    )
    return product._reshape(rows + columns)


@fused
def _dot(x1: Array, x2: Array, *, dtype: DType) -> Array:
    terms = conj(cast(x1, _dtypes.wide(dtype))) * cast(x2, _dtypes.wide(dtype))
    total = emit("reduce", terms, kind="sum", axes=[x1.ndim - 1])
    return cast(total, dtype)._reshape(x1.shape[:-1])


def vectors_last(function: str, x1: Array, x2: Array, axis: int) -> tuple[Array, ...]:
    """Both arrays in their common shape, with `axis`, which is not broadcast, moved to the end."""
    ndim = max(require_array(function, x1).ndim, require_array(function, x2).ndim)
    from_end = axis_of(axis, ndim) - ndim
    left, right = moveaxis(x1, from_end, -1), moveaxis(x2, from_end, -1)
    if left.shape[-1] != right.shape[-1]:
        raise ValueError(f"{function}: {x1.shape} and {x2.shape} differ along axis {axis}")
    return broadcast_arrays(left, right)


def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """The sum of conj(x1) * x2 along an axis."""
    dtype = _product_type("vecdot", x1, x2)
    return _dot(*vectors_last("vecdot", x1, x2, axis), dtype=dtype)
