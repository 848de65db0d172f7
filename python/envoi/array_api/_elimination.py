"""Linear systems, determinants and Cholesky factors, by Gaussian elimination on the device.

The arrays are stacks of matrices in float32 or float64, or in their complex types.
"""

from __future__ import annotations

from envoi.array_api import _dtypes
from envoi.array_api._array import Array
from envoi.array_api._elementwise import conj, imag, real, sqrt, where
from envoi.array_api._fusing import fused
from envoi.array_api._traced import apply, cast, coordinates, emit

SINGULAR = "Singular matrix"
NOT_POSITIVE_DEFINITE = "Matrix is not positive definite"


def _is_complex(x: Array) -> bool:
    return x.dtype._kind in _dtypes.COMPLEX


def _interleaved(first: Array, second: Array, axis: int) -> Array:
    before, size, after = first.shape[:axis], first.shape[axis], first.shape[axis + 1 :]
    parts = (x._reshape((*before, size, 1, *after)) for x in (first, second))
    return emit("concat", *parts, axis=axis + 1)._reshape((*before, 2 * size, *after))


def _as_real(x: Array) -> Array:
    """Each entry a + bi as the rows a and b. That is how the matrix of `_as_real_map` takes it."""
    return _interleaved(real(x), imag(x), x.ndim - 2)


def _as_real_map(x: Array) -> Array:
    """Each entry a + bi as the block [[a, -b], [b, a]], which multiplies as it does."""
    return _as_real(_interleaved(x, apply("complex", -imag(x), real(x)), x.ndim - 1))


def _as_complex(x: Array) -> Array:
    """Undoes `_as_real`."""
    return apply("complex", *(x._slice(x.ndim - 2, i, x.shape[-2] // 2, 2) for i in (0, 1)))


def _diagonal(x: Array) -> Array:
    """[..., N, 1] of [..., N, M]."""
    shape = (*x.shape[:-1], 1)
    places = [coordinates(shape, axis) for axis in range(x.ndim - 1)]
    return emit("gather", x, *places, places[-1])


def _flipped(x: Array, axis: int) -> Array:
    return x._slice(axis, x.shape[axis] - 1, x.shape[axis], -1)


def _eliminate(kind: str, a: Array, b: Array) -> tuple[Array, Array]:
    last, size = a.ndim - 1, a.shape[-2]
    both = emit("eliminate", emit("concat", a, b, axis=last), kind=kind)
    return both._slice(last, 0, size), both._slice(last, size, b.shape[-1])


def _solve(a: Array, b: Array) -> Array:
    if _is_complex(a):
        return _as_complex(_solve(_as_real_map(a), _as_real(b)))
    upper, right = _eliminate("pivoted", a, b)
    diagonal = _diagonal(upper)
    diagonal = emit("check", diagonal, diagonal != 0, message=SINGULAR)
    # In the opposite order of rows and columns, an upper triangle is a lower one.
    rows = a.ndim - 2
    lower = _flipped(_flipped(upper, rows), rows + 1)
    scaled = _flipped(_eliminate("triangular", lower, _flipped(right, rows))[1], rows)
    return scaled / diagonal._broadcast(scaled.shape)


def _cholesky(a: Array) -> Array:
    row, column = (coordinates(a.shape, a.ndim + axis) for axis in (-2, -1))
    transposed = [*range(a.ndim - 2), a.ndim - 1, a.ndim - 2]
    whole = where(column <= row, a, conj(a._permute(transposed)))
    if _is_complex(a):
        whole = where(column == row, cast(real(whole), a.dtype), whole)
        return _as_complex(_cholesky(_as_real_map(whole))._slice(a.ndim - 1, 0, a.shape[-1], 2))
    # Without pivoting, the result is the transposed factor with each row scaled by its diagonal.
    upper = emit("eliminate", whole, kind="unpivoted")
    pivots = _diagonal(upper)
    pivots = emit("check", pivots, ~(pivots <= 0), message=NOT_POSITIVE_DEFINITE)
    return (upper / sqrt(pivots)._broadcast(a.shape))._permute(transposed)


@fused
def solve(a: Array, b: Array) -> Array:
    """Both have the same leading axes."""
    return _solve(a, b._reshape((*a.shape[:-1], b.shape[-1])))


@fused
def cholesky(a: Array) -> Array:
    """The lower factor of a matrix that is given by its lower triangle."""
    return _cholesky(a._reshape((*a.shape[:-1], a.shape[-2])))


@fused
def pivots(a: Array) -> Array:
    """Real numbers along a last axis, whose product is the determinant."""
    return _diagonal(emit("eliminate", a, kind="pivoted"))._reshape(a.shape[:-1])
