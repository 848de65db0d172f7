"""Linear algebra. Inverses, systems, determinants and Cholesky go by Gaussian elimination."""

import torch

from envoi._lowering.registry import Site, lowers
from envoi._lowering.shapes import broadcast_shapes
from envoi._lowering.unsupported import Unsupported
from envoi._lowering.value import Value, concat, stack

Results = list[Value | None]


def _transposed(x: Value) -> Value:
    return x.move(-1, -2)


def _adjoint(x: Value) -> Value:
    return _transposed(x.apply("conj") if x.dtype.is_complex else x)


def _offsets(x: Value) -> Value:
    """How far to the right of the diagonal each entry is."""
    return x.builder.iota(x.shape[-1]) - x.builder.iota(x.shape[-2]).unsqueeze(1)


def _identity_like(x: Value) -> Value:
    return _offsets(x).equal(0).to(x.dtype).broadcast(x.shape)


def _diagonal(x: Value) -> Value:
    """[..., N] of [..., N, M]."""
    *batch, rows, columns = x.shape
    return x.reshape((*batch, rows * columns)).take(
        len(batch), x.builder.iota(rows) * (columns + 1)
    )


def _as_real(x: Value) -> Value:
    """Each entry a + bi as the rows a and b. That is how the matrix of `_as_real_map` takes it."""
    parts = stack([x.apply("real"), x.apply("imag")], x.rank - 1)
    return parts.reshape((*x.shape[:-2], 2 * x.shape[-2], x.shape[-1]))


def _as_real_map(x: Value) -> Value:
    """Each entry a + bi as the block [[a, -b], [b, a]], which multiplies as it does."""
    turned = (-x.apply("imag")).apply("complex", x.apply("real"))
    return _as_real(stack([x, turned], x.rank).reshape((*x.shape[:-1], 2 * x.shape[-1])))


def _as_complex(x: Value) -> Value:
    """Undoes `_as_real`."""
    axis, rows = x.rank - 2, x.shape[-2] // 2
    return x.slice(axis, 0, rows, 2).apply("complex", x.slice(axis, 1, rows, 2))


def _eliminate(kind: str, *parts: Value) -> Value:
    """Of the matrices side by side."""
    batch = broadcast_shapes(*(part.shape[:-2] for part in parts))
    whole = concat([part.broadcast((*batch, *part.shape[-2:])) for part in parts], len(batch) + 1)
    return whole.then("eliminate", kind=kind)


def _sides(x: Value) -> tuple[Value, Value]:
    """The square part of a system, and its right-hand sides."""
    last, (rows, columns) = x.rank - 1, x.shape[-2:]
    return x.slice(last, 0, rows), x.slice(last, rows, columns - rows)


def _first_failure(failed: Value) -> Value:
    """LAPACK's `info`: 0, or else the first true place along the last axis, counted from 1."""
    last = failed.rank - 1
    padded = failed.to(torch.uint8).pad([0] * last + [1], [0] * failed.rank)
    return padded.reduce("arg_maximum", [last]).squeeze(last)


def _solve_lower(a: Value, b: Value) -> Value:
    diagonal = _diagonal(a).unsqueeze(a.rank - 1)
    if a.dtype.is_complex:
        # With ones on its diagonal, the real form is triangular too.
        unit = _offsets(a).equal(0).select(1, a / diagonal)
        return _as_complex(_solve_lower(_as_real_map(unit), _as_real(b / diagonal)))
    return _sides(_eliminate("triangular", a, b))[1] / diagonal


def _solve_upper(a: Value, b: Value) -> Value:
    """In the opposite order of rows and columns, an upper triangle is a lower one."""
    x = _solve_lower(a.flip(a.rank - 2).flip(a.rank - 1), b.flip(b.rank - 2))
    return x.flip(x.rank - 2)


def _solve(a: Value, b: Value) -> tuple[Value, Value]:
    """X for which a X = b, and LAPACK's `info`."""
    if a.dtype.is_complex:
        x, info = _solve(_as_real_map(a), _as_real(b))
        return _as_complex(x), (info + 1) // 2
    upper, right = _sides(_eliminate("pivoted", a, b))
    return _solve_upper(upper, right), _first_failure(_diagonal(upper).equal(0))


def _cholesky(a: Value) -> tuple[Value, Value]:
    """The lower factor of a matrix that is given by its lower triangle, and LAPACK's `info`."""
    whole = (_offsets(a) <= 0).select(a, _adjoint(a))
    if a.dtype.is_complex:
        whole = _offsets(a).equal(0).select(whole.apply("real").to(a.dtype), whole)
        factor, info = _cholesky(_as_real_map(whole))
        return _as_complex(factor.slice(a.rank - 1, 0, a.shape[-1], 2)), (info + 1) // 2
    # Without pivoting, the result is the transposed factor with each row scaled by its diagonal.
    upper = _eliminate("unpivoted", whole)
    pivots = _diagonal(upper)
    lower = _transposed(upper) / pivots.apply("sqrt").unsqueeze(a.rank - 2)
    return lower, _first_failure(~(pivots > 0))


def _require_regular(info: Value, name: str) -> None:
    info.builder.require(info.equal(0), f"{name}: a matrix is singular")


def _without_factors(site: Site, *positions: int) -> None:
    if any(map(site.needs, positions)):
        raise Unsupported("the LU factors and their pivots are not supported")


@lowers("linalg_cross.default")
def cross(site: Site, x: Value, other: Value, dim: int) -> Value:
    axis = dim % x.rank
    a, b = ([side.widened().slice(axis, i, 1) for i in range(3)] for side in (x, other))
    return concat([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


@lowers("_linalg_check_errors")
def check_errors(site: Site, info: Value, api_name: str, is_matrix: bool) -> None:
    fault = "not positive-definite" if "cholesky" in api_name else "singular"
    site.builder.require(info.equal(0), f"{api_name}: a matrix is {fault}")


@lowers("linalg_inv_ex.default")
def inverse_and_info(site: Site, a: Value, check_errors: bool) -> list[Value]:
    inverse, info = _solve(a, _identity_like(a))
    if check_errors:
        _require_regular(info, "linalg.inv")
    return [inverse, info]


@lowers("inverse.default", "linalg_inv.default")
def inverse(site: Site, a: Value) -> Value:
    return inverse_and_info(site, a, True)[0]


@lowers("linalg_solve_ex.default")
def solution_and_info(
    site: Site, a: Value, B: Value, left: bool, check_errors: bool
) -> list[Value]:
    is_vector = B.rank == 1 or B.shape == a.shape[:-1]
    b = B.unsqueeze(B.rank) if is_vector else B
    x, info = _solve(a, b) if left else _solve(_transposed(a), _transposed(b))
    x = x if left else _transposed(x)
    if check_errors:
        _require_regular(info, "linalg.solve")
    # A matrix that was broadcast has one `info`.
    for axis, size in enumerate(a.with_rank(x.rank).shape[:-2]):
        info = info.reduce("maximum", [axis]) if size == 1 else info
    return [x.squeeze(x.rank - 1) if is_vector else x, info.reshape(a.shape[:-2])]


@lowers("_linalg_solve_ex.default")
def solution_and_factors(site: Site, a: Value, B: Value, left: bool, check_errors: bool) -> Results:
    _without_factors(site, 1, 2)
    x, info = solution_and_info(site, a, B, left, check_errors)
    return [x, None, None, info]


@lowers("linalg_solve.default")
def solve(site: Site, a: Value, B: Value, left: bool) -> Value:
    return solution_and_info(site, a, B, left, True)[0]


@lowers("linalg_solve_triangular.default")
def solve_triangular(
    site: Site, a: Value, B: Value, upper: bool, left: bool, unitriangular: bool
) -> Value:
    if not left:
        x = solve_triangular(site, _transposed(a), _transposed(B), not upper, True, unitriangular)
        return _transposed(x)
    if unitriangular:
        a = _offsets(a).equal(0).select(1, a)
    return _solve_upper(a, B) if upper else _solve_lower(a, B)


@lowers("triangular_solve.default")
def solution_and_triangle(
    site: Site, b: Value, A: Value, upper: bool, transpose: bool, unitriangular: bool
) -> list[Value]:
    a = _transposed(A) if transpose else A
    x = solve_triangular(site, a, b, upper != transpose, True, unitriangular)
    return [x, A.broadcast((*x.shape[:-2], *A.shape[-2:]))]


def _pivots(a: Value) -> Value:
    """Their product is the determinant."""
    if a.dtype.is_complex:
        raise Unsupported("the determinant of a complex matrix is not supported")
    return _diagonal(_eliminate("pivoted", a))


@lowers("det", "linalg_det.default")
def determinant(site: Site, a: Value) -> Value:
    last = a.rank - 2
    return _pivots(a).reduce("product", [last]).squeeze(last)


@lowers("slogdet.default", "linalg_slogdet.default")
def sign_and_log_determinant(site: Site, a: Value) -> list[Value]:
    pivots, last = _pivots(a), a.rank - 2
    signs = (pivots > 0).to(a.dtype) - (pivots < 0).to(a.dtype)
    parts = [signs.reduce("product", [last]), abs(pivots).apply("log").reduce("sum", [last])]
    return [part.squeeze(last) for part in parts]


@lowers("_linalg_det.default")
def determinant_and_factors(site: Site, a: Value) -> Results:
    _without_factors(site, 1, 2)
    return [determinant(site, a), None, None]


@lowers("_linalg_slogdet.default")
def log_determinant_and_factors(site: Site, a: Value) -> Results:
    _without_factors(site, 2, 3)
    return [*sign_and_log_determinant(site, a), None, None]


@lowers("linalg_cholesky_ex.default")
def cholesky_and_info(site: Site, a: Value, upper: bool, check_errors: bool) -> list[Value]:
    lower, info = _cholesky(_adjoint(a) if upper else a)
    if check_errors:
        site.builder.require(info.equal(0), "linalg.cholesky: a matrix is not positive-definite")
    return [_adjoint(lower) if upper else lower, info]


@lowers("cholesky.default", "linalg_cholesky.default")
def cholesky(site: Site, a: Value, upper: bool) -> Value:
    return cholesky_and_info(site, a, upper, True)[0]


@lowers("cholesky_solve.default")
def cholesky_solve(site: Site, b: Value, input2: Value, upper: bool) -> Value:
    lower = _adjoint(input2) if upper else input2
    return _solve_upper(_adjoint(lower), _solve_lower(lower, b))


@lowers("cholesky_inverse.default")
def cholesky_inverse(site: Site, factor: Value, upper: bool) -> Value:
    _require_regular(_first_failure(_diagonal(factor).equal(0)), "cholesky_inverse")
    return cholesky_solve(site, _identity_like(factor), factor, upper)
