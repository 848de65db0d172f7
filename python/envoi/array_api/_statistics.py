"""Reductions and scans."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from envoi.array_api import _dtypes
from envoi.array_api._array import Array, require_array
from envoi.array_api._axes import Axes, axes_of, axis_of, replaced
from envoi.array_api._dtypes import BOOL, COMPLEX, FLOATING, INTEGRAL, REAL, DType
from envoi.array_api._elementwise import imag, maximum, real, sqrt
from envoi.array_api._fusing import fused
from envoi.array_api._manipulation import concat, flatten, moveaxis
from envoi.array_api._traced import active_trace, apply, cast, emit, size_value

_ORDERED = BOOL | REAL


def _reduced(kind: str, x: Array, axes: tuple[int, ...]) -> Array:
    return emit("reduce", x, kind=kind, axes=sorted(axes))


def _count(x: Array, axes: tuple[int, ...]) -> Array:
    count = size_value(math.prod(x.shape[axis] for axis in axes))
    return cast(count, _dtypes.real_of(x.dtype))


def _averaged(x: Array, axes: tuple[int, ...]) -> Array:
    if x.dtype._kind in COMPLEX:
        return apply("complex", _averaged(real(x), axes), _averaged(imag(x), axes))
    return _reduced("sum", x, axes) / _count(x, axes)


def _reduction(
    formula: Callable[..., Array],
) -> Callable[..., Array]:
    """Adds `axis` and `keepdims` to a formula that keeps the axes that it reduces."""

    @fused
    def run(x: Array, *, axis: Axes, keepdims: bool, **fixed: object) -> Array:
        axes = axes_of(axis, x.ndim)
        result = formula(x, axes, **fixed)
        kept = tuple(size for each, size in enumerate(x.shape) if each not in axes)
        return result if keepdims else result._reshape(kept)

    return run


def _hashable(axis: Axes) -> Axes:
    if axis is None or type(axis) is int:
        return axis
    return (
        tuple(map(operator.index, axis)) if isinstance(axis, tuple | list) else operator.index(axis)
    )


def _accumulator(x: Array, dtype: DType | None) -> DType:
    if dtype is not None:
        return x.device._require(dtype)
    if x.dtype._kind in FLOATING:
        return x.dtype
    return _dtypes.uint64 if x.dtype._kind == "unsigned integer" else _dtypes.int64


def _floating(x: Array) -> DType:
    return x.device._default_float if x.dtype._kind in BOOL | INTEGRAL else x.dtype


@_reduction
def _total(x: Array, axes: tuple[int, ...], kind: str, dtype: DType | None) -> Array:
    return _reduced(kind, cast(x, _accumulator(x, dtype)), axes)


@_reduction
def _extreme(x: Array, axes: tuple[int, ...], kind: str, dtype: DType) -> Array:
    return _reduced(kind, cast(x, dtype), axes)


@_reduction
def _count_nonzero(x: Array, axes: tuple[int, ...]) -> Array:
    return _reduced("sum", cast(cast(x, _dtypes.bool_), _dtypes.int64), axes)


@_reduction
def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    return cast(_averaged(cast(x, _dtypes.wide(_floating(x))), axes), _floating(x))


@_reduction
def _spread(x: Array, axes: tuple[int, ...], correction: float, root: bool) -> Array:
    values = cast(x, _dtypes.wide(_floating(x)))
    deviation = values - _averaged(values, axes)
    squares = real(deviation) * real(deviation)
    if x.dtype._kind in COMPLEX:
        squares = squares + imag(deviation) * imag(deviation)
    freedom = _count(values, axes) - correction
    # With no degrees of freedom the standard asks for NaN, which 0 / 0 gives.
    variance = (
        _reduced("sum", squares, axes) * cast(freedom > 0, squares.dtype) / maximum(freedom, 0)
    )
    return cast(sqrt(variance) if root else variance, _dtypes.real_of(_floating(x)))


def sum(
    x: Array, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False
) -> Array:
    """The sum. Integers are summed in 64 bits unless `dtype` says otherwise."""
    x = require_array("sum", x)
    return _total(x, axis=_hashable(axis), keepdims=keepdims, kind="sum", dtype=dtype)


def prod(
    x: Array, /, *, axis: Axes = None, dtype: DType | None = None, keepdims: bool = False
) -> Array:
    """The product. Integers are multiplied in 64 bits unless `dtype` says otherwise."""
    x = require_array("prod", x)
    return _total(x, axis=_hashable(axis), keepdims=keepdims, kind="product", dtype=dtype)


def _find_extreme(function: str, kind: str, x: Array, axis: Axes, keepdims: bool) -> Array:
    _dtypes.require_kind(function, require_array(function, x).dtype, _ORDERED)
    shape = x.shape
    if 0 in shape and 0 in [shape[each] for each in axes_of(axis, x.ndim)]:
        raise ValueError(f"{function} of the shape {shape} has no elements to choose from")
    return _extreme(x, axis=_hashable(axis), keepdims=keepdims, kind=kind, dtype=x.dtype)


def max(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The largest value, or NaN if there is one."""
    return _find_extreme("max", "maximum", x, axis, keepdims)


def min(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The smallest value, or NaN if there is one."""
    return _find_extreme("min", "minimum", x, axis, keepdims)


def _find_position(function: str, kind: str, x: Array, axis: int | None, keepdims: bool) -> Array:
    if axis is not None:
        return _find_extreme(function, kind, x, operator.index(axis), keepdims)
    position = _find_extreme(function, kind, flatten(require_array(function, x)), 0, False)
    return position._reshape((1,) * x.ndim) if keepdims else position


def argmax(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first largest value, or of the first NaN."""
    return _find_position("argmax", "arg_maximum", x, axis, keepdims)


def argmin(x: Array, /, *, axis: int | None = None, keepdims: bool = False) -> Array:
    """The position of the first smallest value, or of the first NaN."""
    return _find_position("argmin", "arg_minimum", x, axis, keepdims)


def all(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether every value is other than 0."""
    x = require_array("all", x)
    return _extreme(x, axis=_hashable(axis), keepdims=keepdims, kind="minimum", dtype=_dtypes.bool_)


def any(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """Whether some value is other than 0."""
    x = require_array("any", x)
    return _extreme(x, axis=_hashable(axis), keepdims=keepdims, kind="maximum", dtype=_dtypes.bool_)


def count_nonzero(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """How many values are other than 0."""
    return _count_nonzero(
        require_array("count_nonzero", x), axis=_hashable(axis), keepdims=keepdims
    )


def mean(x: Array, /, *, axis: Axes = None, keepdims: bool = False) -> Array:
    """The arithmetic mean, which is NaN for no values."""
    return _mean(require_array("mean", x), axis=_hashable(axis), keepdims=keepdims)


def var(
    x: Array, /, *, axis: Axes = None, correction: int | float = 0.0, keepdims: bool = False
) -> Array:
    """The sum of squared deviations from the mean, over the count less `correction`."""
    x = require_array("var", x)
    return _spread(
        x, axis=_hashable(axis), keepdims=keepdims, correction=float(correction), root=False
    )


def std(
    x: Array, /, *, axis: Axes = None, correction: int | float = 0.0, keepdims: bool = False
) -> Array:
    """The square root of `var`."""
    x = require_array("std", x)
    return _spread(
        x, axis=_hashable(axis), keepdims=keepdims, correction=float(correction), root=True
    )


@fused
def _scan(x: Array, *, kind: str, axis: int, dtype: DType, include_initial: bool) -> Array:
    running: Array = emit("scan", moveaxis(cast(x, dtype), axis, -1), kind=kind)
    if include_initial:
        initial = active_trace().number(0 if kind == "sum" else 1, dtype)
        none = [0] * x.ndim
        running = emit("pad", running, initial, before=replaced(none, x.ndim - 1, 1), after=none)
    return moveaxis(running, -1, axis)


def _accumulate(
    function: str, kind: str, x: Array, axis: int | None, dtype: DType | None, include_initial: bool
) -> Array:
    if require_array(function, x).ndim > 1 and axis is None:
        raise ValueError(f"{function} needs an axis for an array of {x.ndim} dimensions")
    along = axis_of(axis or 0, x.ndim)
    total = _accumulator(x, dtype)
    return _scan(x, kind=kind, axis=along, dtype=total, include_initial=bool(include_initial))


def cumulative_sum(
    x: Array,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Array:
    """The running sum, after a 0 with `include_initial`."""
    return _accumulate("cumulative_sum", "sum", x, axis, dtype, include_initial)


def cumulative_prod(
    x: Array,
    /,
    *,
    axis: int | None = None,
    dtype: DType | None = None,
    include_initial: bool = False,
) -> Array:
    """The running product, after a 1 with `include_initial`."""
    return _accumulate("cumulative_prod", "product", x, axis, dtype, include_initial)


def diff(
    x: Array,
    /,
    *,
    axis: int = -1,
    n: int = 1,
    prepend: Array | None = None,
    append: Array | None = None,
) -> Array:
    """The n-th forward difference of `x`, between `prepend` and `append`."""
    along = axis_of(axis, require_array("diff", x).ndim)
    if n < 0:
        raise ValueError(f"diff: n is {n}, which is negative")
    if prepend is not None or append is not None or n == 0:
        x = concat([part for part in (prepend, x, append) if part is not None], axis=along)
    for _ in range(n):
        length = x.shape[along] - 1 if x.shape[along] else 0
        later, earlier = x._slice(along, 1, length), x._slice(along, 0, length)
        x = later != earlier if x.dtype is _dtypes.bool_ else later - earlier
    return x
