"""Arithmetic, comparisons, activations and type promotion."""

import torch
import torch.nn.functional as F

from support.table import INF, NAN, Case, booleans, floats, integers, specials, table_test

HALF, BFLOAT = torch.float16, torch.bfloat16


def calling(*names):
    return lambda *operands: [getattr(torch, name)(*operands) for name in names]


def pairs(values):
    return values[:, None], values[None, :]


UNARY = calling(
    *("abs", "neg", "sign", "reciprocal", "sqrt", "rsqrt", "exp", "expm1", "exp2", "erf"),
    *("log", "log1p", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan", "sigmoid"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "floor", "ceil", "round", "trunc"),
    *("isnan", "isinf", "isfinite", "signbit", "square", "logical_not", "nan_to_num"),
)
COMPARISONS = calling("eq", "ne", "lt", "le", "gt", "ge")
LOGIC = calling("logical_and", "logical_or", "logical_xor")
BITS = calling("bitwise_and", "bitwise_or", "bitwise_xor")


def divisions(x, y):
    rounded = [torch.div(x, y, rounding_mode=mode) for mode in (None, "floor", "trunc")]
    return [*rounded, x // y, x % y, torch.fmod(x, y)]


def activations(x):
    plain = (F.relu, F.silu, F.gelu, F.hardsigmoid, F.hardswish, F.mish, F.logsigmoid, F.selu)
    return [
        *(function(x) for function in plain),
        F.gelu(x, approximate="tanh"),
        F.leaky_relu(x, 0.2),
        F.elu(x, 0.7),
        F.softplus(x, 2, 3),
        F.threshold(x, 0.3, -4),
        F.glu(x),
    ]


test_elementwise = table_test(
    Case("unary", UNARY, torch.cat([specials(), floats(30)])),
    Case("unary_of_integers", UNARY, integers(20, low=-4, high=5, dtype=torch.int32)),
    Case("round_decimals", lambda x: [x.round(decimals=d) for d in (2, -1)], floats(9) * 40),
    Case("alpha", lambda x, y: [x.add(y, alpha=3), x.sub(y, alpha=0.5), 2 - x], *pairs(floats(5))),
    Case("bool_arithmetic", calling("add", "mul", "maximum", "minimum"), *pairs(booleans(6))),
    Case("float_division", divisions, *pairs(specials())),
    Case("integer_division", divisions, *pairs(torch.tensor([-9, -4, -1, 1, 3, 8]))),
    Case("division_by_a_number", lambda x: divisions(x, -3), integers(12, dtype=torch.int16)),
    Case("extremes", calling("maximum", "minimum", "fmax", "fmin"), *pairs(specials())),
    Case("two_floats", calling("atan2", "copysign", "hypot", "pow"), *pairs(specials()[1:])),
    Case("powers", lambda x: [x**n for n in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)], specials()),
    Case("integer_powers", lambda x: [x**3, x**5, 2**x, x**x, x**0.5], torch.arange(9)),
    Case("compare_floats", COMPARISONS, *pairs(specials())),
    Case("compare_bools", COMPARISONS, *pairs(booleans(5))),
    Case("compare_with_a_float", lambda x: COMPARISONS(x, 2.5), torch.arange(6)),
    Case("logic", LOGIC, specials()[:, None], integers(4, low=-1, high=2)),
    Case("bits", BITS, integers(7, dtype=torch.int8), integers(3, 1, dtype=torch.int32)),
    Case("shifts", lambda x, n: [x << n, x >> n, x << 2], integers(4, 1), torch.tensor([0, 5, 64])),
    Case(
        "where", lambda c, x: [x.where(c, 2), torch.where(c, 1.5, 0)], booleans(3, 1), integers(4)
    ),
    Case("masked_fill", lambda x, mask: x.masked_fill(mask, -INF), floats(3, 4), booleans(4)),
    Case("triangles", lambda x: [x.tril(), x.triu(1), x.tril(-2)], floats(2, 4, 5)),
    Case("clamp", lambda x: [x.clamp(-1, 2), x.clamp(min=0), x.clamp(3, 1)], specials()),
    Case("clamp_promotes", lambda x, low: [x.clamp(-0.5, 4), x.clamp(low)], integers(5), floats(5)),
    Case("clamp_to_nan", lambda x: x.clamp(max=NAN), floats(3), since="2.14"),
    Case("fused_forms", calling("lerp", "addcmul", "addcdiv"), floats(5), floats(5), floats(3, 5)),
    Case("activations", activations, floats(3, 10) * 3),
    Case("half_activations", activations, floats(3, 10, dtype=HALF) * 3),
    Case(
        "erfc_keeps_its_tail",
        lambda x: x.erfc().log(),
        torch.tensor([-3, 0.5, 1, 2.1, 4, 8, INF, NAN]),
    ),
    Case("prelu", F.prelu, floats(2, 3, 4), floats(3)),
    Case("softmax", lambda x: [x.softmax(0), x.softmax(-1), x.log_softmax(1)], floats(3, 4, 5) * 9),
    Case("softmax_of_a_scalar", lambda x: [x.softmax(0), x.log_softmax(-1)], floats()),
    Case("softmax_widens", lambda x: x.softmax(1, torch.float32), floats(2, 9, dtype=HALF)),
    Case("vector_outranks_scalar", torch.add, integers(4, dtype=torch.int8), torch.tensor(300)),
    Case("float_scalar_outranks", torch.mul, integers(4), torch.tensor(0.5, dtype=HALF)),
    Case("unsigned_with_signed", torch.sub, integers(4, dtype=torch.uint8), integers(4).char()),
    Case("two_half_types", torch.add, floats(4, dtype=HALF), floats(4, dtype=BFLOAT)),
    Case(
        "wide_scalar", lambda x: [x * 1e5, x / 1e-5], torch.tensor([1e-3], dtype=HALF), exact=True
    ),
    Case(
        "wide_integers", lambda x: [x + (2**60 + 1), x * 3], torch.tensor([2**53 + 1]), exact=True
    ),
    Case("casts", lambda x: [x.int(), x.bool(), x.half(), x.to(torch.uint8)], floats(9).abs() * 50),
    Case("bitcast", lambda x: x.view(torch.int32), floats(5)),
    Case("decomposed", calling("frac", "sinc", "logit", "deg2rad"), floats(6).sigmoid()),
    Case(
        "decomposed_dynamic", torch.logaddexp, floats(4), floats(4), also=[(floats(9), floats(9))]
    ),
)
