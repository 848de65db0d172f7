"""Where a half type is rounded. Each case is built so that one rounding more or less shows."""

import functools

import pytest
import torch
import torch.nn.functional as F

import envoi
from support.running import assert_matches, export, load
from support.table import Case, floats, integers, table_test

BFLOAT = torch.bfloat16


def halves(*shape):
    return floats(*shape, dtype=BFLOAT) * 4


def near_sixteen(*shape):
    """Sums of their products are exact in float32, and need more digits than a half type has."""
    return integers(*shape, low=15, high=18)


def convolution(function=F.conv2d, **options):
    return functools.partial(function, **options)


def add_product(function, **options):
    return lambda left, right, addend: function(addend, left, right, **options)


# A function, the shapes of its factors and of its bias, and about how many terms a sum has.
BIASED_PRODUCTS = {
    "linear": (F.linear, (2, 5, 24), (9, 24), (9,), 24),
    "linear_of_one_row": (F.linear, (1, 64), (9, 64), (9,), 64),
    "first_columns": (lambda *given: F.linear(*given)[:, :4], (5, 24), (9, 24), (9,), 24),
    "addmm": (add_product(torch.addmm, alpha=3, beta=3), (5, 24), (24, 9), (9,), 24),
    "baddbmm": (add_product(torch.baddbmm), (2, 5, 24), (2, 24, 9), (5, 9), 24),
    "scaled_baddbmm": (add_product(torch.baddbmm, alpha=3, beta=3), (2, 5, 8), (2, 8, 9), (9,), 8),
    "outer_product": (add_product(torch.baddbmm), (2, 5, 1), (2, 1, 9), (9,), 1),
    "convolution": (F.conv2d, (2, 4, 6, 6), (8, 4, 3, 3), (8,), 36),
    "depthwise": (convolution(groups=4), (2, 4, 6, 6), (4, 1, 3, 3), (4,), 9),
    "narrow_groups": (convolution(groups=2), (2, 8, 6, 6), (6, 4, 3, 3), (6,), 36),
    "wide_groups": (convolution(groups=2), (2, 48, 4, 4), (32, 24, 1, 1), (32,), 24),
    "transposed": (convolution(F.conv_transpose2d, stride=2), (2, 4, 5, 5), (4, 6, 4, 4), (6,), 16),
    "cropped": (
        convolution(F.conv_transpose1d, stride=2, padding=5),
        (2, 8, 9),
        (8, 6, 4),
        (6,),
        16,
    ),
    "transposed_groups": (
        convolution(F.conv_transpose1d, stride=2, groups=2),
        *[(2, 8, 9), (8, 3, 4), (6,)],
        8,
    ),
}


@pytest.mark.parametrize("dtype", [BFLOAT, torch.float16], ids=str)
def test_a_product_and_its_bias_are_rounded_once(dtype, device):
    def forward(*groups):
        rows = zip(BIASED_PRODUCTS.values(), groups, strict=True)
        return {
            name: function(*group)
            for name, ((function, *_), group) in zip(BIASED_PRODUCTS, rows, strict=True)
        }

    inputs = [
        [
            near_sixteen(*left).to(dtype),
            near_sixteen(*right).to(dtype),
            torch.full(bias, -256 * terms).to(dtype),
        ]
        for _, left, right, bias, terms in BIASED_PRODUCTS.values()
    ]
    exact = forward(*([x.double() for x in group] for group in inputs))
    results = load(export(forward, *inputs), device)(*inputs)
    assert [name for name in exact if not torch.equal(results[name], exact[name].to(dtype))] == []


@pytest.mark.parametrize("dtype", [BFLOAT, torch.float16], ids=str)
def test_attention_keeps_its_weights_wide_where_eager_does(dtype, device):
    queries, keys = floats(1, 3, 20, 16, dtype=dtype), floats(1, 3, 70, 16, dtype=dtype)
    values = floats(1, 3, 70, 24, dtype=dtype)
    values[0, 0, 5, :2] = torch.tensor([torch.inf, -torch.inf])
    inputs = (queries, keys, values)
    model = load(export(F.scaled_dot_product_attention, *inputs), device)
    assert_matches(model(*inputs), F.scaled_dot_product_attention(*inputs))


@pytest.mark.parametrize("device", ["mlx", "cuda"])
def test_a_parallel_scatter_sums_in_float32(device):
    """The cpu device adds in eager's order, and rounds as it does."""
    inputs = (torch.zeros(3, 8, dtype=BFLOAT), integers(900, low=0, high=3), near_sixteen(900, 8))

    def scatter(x, rows, updates):
        return x.index_put([rows], updates.to(x.dtype), accumulate=True)

    exact = scatter(inputs[0].double(), *inputs[1:])
    assert_matches(load(export(scatter, *inputs), device)(*inputs), exact.to(BFLOAT), exact=True)


@pytest.mark.parametrize(("dtype", "largest"), [(torch.float32, 6), (torch.float64, 15)], ids=str)
def test_integer_powers_are_exact(dtype, largest, device):
    def power(bases, exponents):
        return (bases.to(dtype) ** exponents.to(dtype)).long()

    inputs = (torch.arange(-11, 12)[:, None], torch.arange(largest + 1))
    assert_matches(load(export(power, *inputs), device)(*inputs), torch.pow(*inputs))


def ranges(start, end):
    return [
        function(start, end, steps, dtype=dtype)
        for function in (torch.linspace, torch.logspace)
        for steps in (0, 1, 50)
        for dtype in (BFLOAT, torch.float32, torch.int64)
    ]


test_steps_are_rounded_as_in_eager = table_test(
    Case("vecdot", torch.linalg.vecdot, halves(40, 5), halves(40, 5), exact=True),
    Case("bilinear", F.bilinear, halves(9, 3), halves(9, 4), halves(5, 3, 4), halves(5)),
    Case("cosine_similarity", F.cosine_similarity, halves(40, 5), halves(40, 5)),
    Case("tanhshrink", F.tanhshrink, halves(40) / 16),
    Case("histc", lambda x: x.histc(50, -3, 9), halves(200), exact=True),
    Case(
        "narrow_integer_bounds",
        lambda: [
            torch.logspace(2, 0, 5, dtype=torch.uint8),
            torch.logspace(-100, 100, 5, 1.02, dtype=torch.int8),
        ],
    ),
    Case("ranges", lambda: ranges(-2.3, 4)),
    Case("ranges_between_tensors", ranges, torch.tensor(-2), torch.tensor(4.3)),
)


@pytest.mark.parametrize("gives_weights", [True, False])
def test_attention_is_fused_unless_its_weights_are_used(gives_weights, device):
    class Attend(torch.nn.MultiheadAttention):
        def forward(self, x, mask):
            return super().forward(x, x, x, attn_mask=mask)[: 1 + gives_weights]

    torch.manual_seed(0)
    module, inputs = Attend(16, 2).to(BFLOAT).eval(), (halves(6, 2, 16), halves(6, 6))
    model = load(envoi.export(module, inputs), device)
    results = model(*inputs)
    # cuda may run the recipe for so narrow a head.
    if device != "cuda":
        assert ("attention" in model._core.describe_last_run()) != gives_weights
    if gives_weights:
        with torch.no_grad():
            assert_matches(results, module(*inputs))


@pytest.mark.parametrize(
    "use",
    [
        lambda weights, v: weights @ v.type_as(weights),
        lambda weights, v: weights @ v + weights.new_ones(16),
        lambda weights, v: [weights @ v, weights @ -v],
    ],
    ids=["type_as", "new_ones", "two_products"],
)
def test_attention_is_fused_if_nothing_else_reads_its_weights(use):
    def attend(q, k, v):
        return use((q @ k.mT * 0.25).softmax(-1), v)

    inputs = [halves(2, 8, 16) for _ in "qkv"]
    model = load(export(attend, *inputs), "cpu")
    model(*inputs)
    assert "softmax" not in model._core.describe_last_run()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_an_outer_product_without_a_bias_fuses_into_a_sum(device):
    def outer_sum(columns, rows):
        return (columns @ rows).sum(0)

    inputs = near_sixteen(5, 9, 1).to(BFLOAT) - 14, near_sixteen(5, 1, 8).to(BFLOAT) - 14
    model = load(export(outer_sum, *inputs), device)
    assert_matches(model(*inputs), outer_sum(*inputs), exact=True)
    assert "matmul" not in model._core.describe_last_run()
