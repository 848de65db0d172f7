"""Measures the elementwise functions against higher precision. Run it to print the docs' table."""

import functools

import numpy as np

import envoi
import envoi.array_api as xp

ANALYTIC = (
    *("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "reciprocal", "square", "abs"),
    *(
        "sin",
        "cos",
        "tan",
        "sinh",
        "cosh",
        "tanh",
        "asin",
        "acos",
        "atan",
        "asinh",
        "acosh",
        "atanh",
    ),
)
REAL_BINARY = ("add", "subtract", "multiply", "divide", "pow", "atan2", "hypot", "logaddexp")
COMPLEX_BINARY = ("multiply", "divide", "pow")
REAL = ANALYTIC + REAL_BINARY
COMPLEX = (*ANALYTIC, "sign", *COMPLEX_BINARY)

# An odd length reaches both the vector body and its tail.
COUNT = 20_011


def dtypes_of(device, kind):
    narrow, wide = ("float32", "float64") if kind == "real" else ("complex64", "complex128")
    # Where long double is no wider than double, there is nothing to measure float64 against.
    has_oracle = np.finfo(np.longdouble).nmant > 52
    return [narrow, wide] if device != "mlx" and has_oracle else [narrow]


def reals(generator, dtype, count):
    """Values of every exponent, subnormals included, and many near the special points."""
    info = np.finfo(dtype)
    exponents = generator.uniform(np.log2(info.smallest_subnormal), info.maxexp - 1e-3, count)
    nudge = generator.choice([-1, 1], count) * 2.0 ** generator.uniform(-info.nmant - 1, 0, count)
    edges = [0, 1, 2, 0.5, info.max, info.smallest_normal, info.smallest_subnormal]
    kinds = [
        2.0**exponents,
        2.0 ** generator.uniform(-12, 12, count),
        generator.uniform(0, 2, count),
        generator.uniform(0, 1.05 * np.log(info.max), count),
        1 + nudge,
        generator.integers(1, 9, count) * np.pi / 2 + nudge / 8,
        generator.choice(edges, count),
    ]
    values = np.choose(generator.integers(0, len(kinds), count), kinds)
    return (values * generator.choice([-1, 1], count)).astype(dtype)


@functools.cache
def samples(dtype, seed, count):
    generator = np.random.default_rng(seed)
    if not dtype.startswith("complex"):
        return reals(generator, dtype, count)
    values = np.empty(count, dtype)
    values.real, values.imag = (reals(generator, values.real.dtype, count) for _ in range(2))
    circle = np.exp(2j * np.pi * generator.random(count // 8))
    values[: count // 8] = circle - generator.integers(0, 2, count // 8)
    return values


def _complex_log1p(z):
    near = np.log1p(z.real * (2 + z.real) + z.imag * z.imag) / 2
    shifted = z.copy()
    shifted.real += 1
    result = np.log(shifted)
    result.real = np.where(np.abs(z) < 0.5, near, result.real)
    return result


def exact(name, *operands):
    is_complex = operands[0].dtype.kind == "c"
    wide = [x.astype(np.clongdouble if is_complex else np.longdouble) for x in operands]
    if is_complex and name == "log1p":
        return _complex_log1p(*wide)
    if is_complex and name == "pow":
        return np.exp(wide[1] * np.log(wide[0]))
    return getattr(np, name)(*wide)


def ulp_of(size, info):
    return np.maximum(2 ** (np.floor(np.log2(size)) - info.nmant), info.smallest_subnormal)


def conditioning(name, operands, expected, device):
    """By how much the rounding of one step must grow, in the two functions where it has to."""
    if name == "pow" and operands[0].dtype.kind == "c":
        base, exponent = (x.astype(np.clongdouble) for x in operands)
        return np.maximum(1, np.abs(exponent * np.log(base)))
    if name == "logaddexp" and (device == "mlx" or operands[0].dtype == np.float64):
        # The result is the larger operand plus a logarithm. With no wider dtype to work in, the
        # logarithm's rounding remains where the two cancel.
        info = np.finfo(operands[0].dtype)
        logarithm = expected - np.maximum(*operands)
        return np.fmax(1, ulp_of(logarithm, info) / ulp_of(np.abs(expected), info))
    return 1


def worst_error(name, dtype, device, count=COUNT):
    """The largest error in ULP of the larger component, and the operands that gave it."""
    operands = [samples(dtype, seed, count) for seed in range(2 if name in REAL_BINARY else 1)]
    result = getattr(xp, name)(*(xp.asarray(x, device=device) for x in operands))
    assert result.device == device
    actual = np.asarray(result)
    info = np.finfo(actual.dtype)
    with np.errstate(all="ignore"):
        expected = exact(name, *operands)
        rounded = expected.astype(actual.dtype)
        size = np.maximum(np.abs(expected.real), np.abs(expected.imag))
        ulp = ulp_of(size, info)
        if name == "pow" and actual.dtype.kind == "c":
            # Its conditioning can carry a result that is all but the largest number over the edge.
            actual = np.nan_to_num(actual, nan=np.nan)
        miss = actual.astype(expected.dtype) - expected
        growth = conditioning(name, operands, expected, device)
        errors = np.maximum(np.abs(miss.real), np.abs(miss.imag)) / ulp / growth
        errors[np.isnan(errors)] = np.inf
        if operands[0].dtype.kind == "c":
            # Infinities have tests of their own, and a power may have no digit that is defined.
            errors[~np.isfinite(rounded) | (growth > 1e-3 / info.eps)] = 0
        errors[(actual == rounded) & ~np.isfinite(rounded)] = 0
        errors[np.isnan(actual) & np.isnan(rounded)] = 0
    worst = np.argmax(errors)
    return float(errors[worst]), (*(x[worst] for x in operands), actual[worst], rounded[worst])


def print_table(devices, count):
    columns = [(d, t) for kind in ("real", "complex") for d in devices for t in dtypes_of(d, kind)]
    print("| Function | " + " | ".join(f"{device} {dtype}" for device, dtype in columns) + " |")
    print("|---" * (len(columns) + 1) + "|")
    for name in dict.fromkeys(REAL + COMPLEX):
        cells = [
            f"{worst_error(name, dtype, device, count)[0]:.1f}"
            if name in (COMPLEX if dtype.startswith("complex") else REAL)
            else ""
            for device, dtype in columns
        ]
        print(f"| `{name}` | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    print_table(envoi.devices(), 10 * COUNT)
