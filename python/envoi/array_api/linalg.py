"""The standard's linear algebra extension.

Eigenvalues, singular values, QR, what is built on them, and complex determinants run in LAPACK on
the host. The rest is the device's.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from envoi._core import InputError
from envoi.array_api import _copying, _dtypes, _elimination, _statistics
from envoi.array_api._array import Array, require_array
from envoi.array_api._axes import Axes, axes_of, broadcast_shapes
from envoi.array_api._creation import arange, eye
from envoi.array_api._dtypes import DType
from envoi.array_api._elementwise import conj, exp, isfinite, log, sign, sqrt, where
from envoi.array_api._fusing import common_device
from envoi.array_api._host import floating_type, result_like, values_of
from envoi.array_api._manipulation import matrix_transpose, moveaxis, squeeze, stack
from envoi.array_api._products import matmul, tensordot, vecdot, vectors_last

__all__ = [
    "LinAlgError",
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

LinAlgError = np.linalg.LinAlgError


class _Eigen(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class _QR(NamedTuple):
    Q: Array
    R: Array


class _LogDeterminant(NamedTuple):
    sign: Array
    logabsdet: Array


class _SVD(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def _squares(function: str, x: Array) -> Array:
    """In the dtype in which they are eliminated."""
    dtype = _dtypes.wide(floating_type(function, x))
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise LinAlgError(f"{function} needs square matrices, not the shape {x.shape}")
    return _copying.converted(x, dtype)


def _in_dtype_of(x: Array, result: Array) -> Array:
    return _copying.converted(result, floating_type("linalg", x))


@contextlib.contextmanager
def _raising_linalg_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if str(error) not in (_elimination.SINGULAR, _elimination.NOT_POSITIVE_DEFINITE):
            raise
        raise LinAlgError(str(error)) from None


def cholesky(x: Array, /, *, upper: bool = False) -> Array:
    """The triangular factor of each positive-definite matrix."""
    matrices = _squares("cholesky", x)
    with _raising_linalg_errors():
        # The transpose of a Hermitian matrix has the conjugate factor.
        factor = _elimination.cholesky(matrices.mT if upper else matrices)
    return _in_dtype_of(x, factor.mT if upper else factor)


def _sign_and_logarithm(pivots: Array) -> tuple[Array, Array]:
    return _statistics.prod(sign(pivots), axis=-1), _statistics.sum(log(abs(pivots)), axis=-1)


def det(x: Array, /) -> Array:
    """The determinant of each matrix."""
    matrices = _squares("det", x)
    if x.dtype._kind in _dtypes.COMPLEX:
        with np.errstate(all="ignore"):
            return result_like(x, np.linalg.det(values_of("det", x)))
    pivots = _elimination.pivots(matrices)
    product = _statistics.prod(pivots, axis=-1)
    signs, logarithms = _sign_and_logarithm(pivots)
    # The product is the more exact, unless it overflows or underflows on the way.
    agrees = abs(log(abs(product)) - logarithms) < 1e-3
    return _in_dtype_of(x, where(agrees, product, signs * exp(logarithms)))


def slogdet(x: Array, /) -> _LogDeterminant:
    """The sign of each determinant, and the logarithm of its absolute value."""
    matrices = _squares("slogdet", x)
    if x.dtype._kind in _dtypes.COMPLEX:
        parts = np.linalg.slogdet(values_of("slogdet", x))
        return _LogDeterminant(*(result_like(x, part) for part in parts))
    signs, logarithms = _sign_and_logarithm(_elimination.pivots(matrices))
    return _LogDeterminant(_in_dtype_of(x, signs), _in_dtype_of(x, logarithms))


def eig(x: Array, /) -> _Eigen:
    """The eigenvalues and eigenvectors of each matrix, as complex numbers."""
    parts = np.linalg.eig(values_of("eig", x))
    return _Eigen(*(result_like(x, part, force_complex=True) for part in parts))


def eigvals(x: Array, /) -> Array:
    """The eigenvalues of each matrix, as complex numbers."""
    return result_like(x, np.linalg.eigvals(values_of("eigvals", x)), force_complex=True)


def eigh(x: Array, /) -> _Eigen:
    """The ascending eigenvalues and the eigenvectors of each Hermitian matrix."""
    return _Eigen(*(result_like(x, part) for part in np.linalg.eigh(values_of("eigh", x))))


def eigvalsh(x: Array, /) -> Array:
    """The ascending eigenvalues of each Hermitian matrix."""
    return result_like(x, np.linalg.eigvalsh(values_of("eigvalsh", x)))


def inv(x: Array, /) -> Array:
    """The inverse of each matrix."""
    matrices = _squares("inv", x)
    return _in_dtype_of(x, solve(matrices, eye(x.shape[-1], dtype=matrices.dtype, device=x.device)))


def qr(x: Array, /, *, mode: Literal["reduced", "complete"] = "reduced") -> _QR:
    """Each matrix as the product of an orthonormal and an upper-triangular one."""
    if mode not in ("reduced", "complete"):
        raise ValueError(f"mode must be 'reduced' or 'complete', not {mode!r}")
    return _QR(*(result_like(x, part) for part in np.linalg.qr(values_of("qr", x), mode)))


def solve(x1: Array, x2: Array, /) -> Array:
    """The X for which x1 @ X is x2."""
    common_device("solve", [require_array("solve", x1), require_array("solve", x2)])
    promoted = _copying.converted(x1, _dtypes.result_type(x1, x2))
    matrices = _squares("solve", promoted)
    right = _copying.converted(x2[:, None] if x2.ndim == 1 else x2, matrices.dtype)
    if right.ndim < 2 or right.shape[-2] != matrices.shape[-1]:
        raise ValueError(f"solve: the shapes {x1.shape} and {x2.shape} do not fit")
    batch = broadcast_shapes(matrices.shape[:-2], right.shape[:-2])
    with _raising_linalg_errors():
        solution = _elimination.solve(
            *(x._broadcast(batch + x.shape[-2:]) for x in (matrices, right))
        )
    return _in_dtype_of(promoted, solution[..., 0] if x2.ndim == 1 else solution)


def svd(x: Array, /, *, full_matrices: bool = True) -> _SVD:
    """The singular value decomposition of each matrix."""
    parts = np.linalg.svd(values_of("svd", x), full_matrices=full_matrices)
    return _SVD(*(result_like(x, part) for part in parts))


def svdvals(x: Array, /) -> Array:
    """The singular values of each matrix, in descending order."""
    return result_like(x, np.linalg.svdvals(values_of("svdvals", x)))


def _significant(x: Array, singular: Array, rtol: float | Array | None) -> Array:
    if rtol is None:
        rtol = max(x.shape[-2:]) * _dtypes.finfo(singular).eps
    return singular > singular[..., :1] * (rtol[..., None] if isinstance(rtol, Array) else rtol)


def matrix_rank(x: Array, /, *, rtol: float | Array | None = None) -> Array:
    """How many singular values of each matrix are above `rtol` times the largest."""
    return _statistics.count_nonzero(_significant(x, svdvals(x), rtol), axis=-1)


def pinv(x: Array, /, *, rtol: float | Array | None = None) -> Array:
    """The pseudo-inverse of each matrix, from the singular values that `matrix_rank` counts."""
    left, singular, right = svd(x, full_matrices=False)
    inverse = where(_significant(x, singular, rtol), 1 / singular, 0)
    return (conj(right).mT * inverse[..., None, :]) @ conj(left).mT


def _require_matrices(function: str, x: Array) -> None:
    if require_array(function, x).ndim < 2:
        raise ValueError(f"{function} needs 2 or more dimensions, not {x.ndim}")


def matrix_power(x: Array, n: int, /) -> Array:
    """Each square matrix multiplied by itself n times, or its inverse -n times."""
    _require_matrices("matrix_power", x)
    if x.shape[-1] != x.shape[-2]:
        raise LinAlgError(f"matrix_power needs square matrices, not the shape {x.shape}")
    if operator.index(n) < 0:
        return matrix_power(inv(x), -n)
    if n < 2:
        base = x if n else eye(x.shape[-1], dtype=x.dtype, device=x.device)._broadcast(x.shape)
        return _copying.copy(base)
    half = matrix_power(x, n // 2)
    return half @ half @ x if n % 2 else half @ half


def cross(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    """The cross product of vectors of 3 elements along an axis."""
    left, right = vectors_last("cross", x1, x2, axis)
    if left.shape[-1] != 3:
        raise ValueError(f"cross needs vectors of 3 elements, not {left.shape[-1]}")
    pairs = ((1, 2), (2, 0), (0, 1))
    parts = [left[..., i] * right[..., j] - left[..., j] * right[..., i] for i, j in pairs]
    return moveaxis(stack(parts, axis=-1), -1, axis)


def outer(x1: Array, x2: Array, /) -> Array:
    """The matrix of the products of two vectors' elements."""
    if require_array("outer", x1).ndim != 1 or require_array("outer", x2).ndim != 1:
        raise ValueError(f"outer needs two vectors, not the shapes {x1.shape} and {x2.shape}")
    return x1[:, None] * x2


def diagonal(x: Array, /, *, offset: int = 0) -> Array:
    """A copy of each matrix's diagonal, `offset` above the main one."""
    _require_matrices("diagonal", x)
    corner = x[..., max(-offset, 0) :, max(offset, 0) :]
    positions = arange(min(corner.shape[-2:]), device=x.device)
    return corner[..., positions, positions]


def trace(x: Array, /, *, offset: int = 0, dtype: DType | None = None) -> Array:
    """The sum of each `diagonal`."""
    return _statistics.sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def vector_norm(
    x: Array, /, *, axis: Axes = None, keepdims: bool = False, ord: int | float = 2
) -> Array:
    """The p-norm over some axes, or all. It does not overflow or underflow on the way."""
    dtype = floating_type("vector_norm", x)
    axes = axes_of(axis, x.ndim)
    norm = _norm(abs(_copying.converted(x, _dtypes.wide(dtype))), axes, ord)
    norm = _copying.converted(norm, _dtypes.real_of(dtype))
    return norm if keepdims else squeeze(norm, axes)


def _norm(sizes: Array, axes: tuple[int, ...], ord: float) -> Array:
    def total(terms: Array) -> Array:
        return _statistics.sum(terms, axis=axes, dtype=sizes.dtype, keepdims=True)

    if ord in (0, 1) or (sizes.size == 0 and ord > 0):
        return total(sizes != 0 if ord == 0 else sizes)
    if sizes.size == 0:
        return 1 / total(sizes)
    extreme = (_statistics.max if ord > 0 else _statistics.min)(sizes, axis=axes, keepdims=True)
    if math.isinf(ord):
        return extreme
    scale = where(isfinite(extreme) & (extreme > 0), extreme, 1)
    powers = total((sizes / scale) ** ord)
    return scale * (sqrt(powers) if ord == 2 else powers ** (1 / ord))


def matrix_norm(
    x: Array, /, *, keepdims: bool = False, ord: int | float | Literal["fro", "nuc"] | None = "fro"
) -> Array:
    """A norm of each matrix: "fro", "nuc", or the operator norms 1, 2, inf and their negatives."""
    _require_matrices("matrix_norm", x)
    if ord in ("fro", None):
        norm = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        norm = vector_norm(svdvals(x), axis=-1, ord=1)
    elif isinstance(ord, int | float) and abs(ord) in (1, 2, math.inf):
        lines = -2 if abs(ord) == 1 else -1
        lengths = svdvals(x) if abs(ord) == 2 else vector_norm(x, axis=lines, ord=1)
        norm = vector_norm(lengths, axis=-1, ord=math.copysign(math.inf, ord))
    else:
        raise ValueError(f"matrix_norm has no order {ord!r}")
    return norm[..., None, None] if keepdims else norm
