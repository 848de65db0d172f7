"""Composites that a model writes out become one node, and near misses keep their meaning."""

import functools
import json
import math
import re

import pytest
import torch
import torch.nn.functional as F

import envoi
from support.running import assert_matches, export, load
from support.table import INF, NAN, Case, booleans, floats, table_test


def windowed_attention(q, k, v, bias, mask):
    scores = (q * 0.25) @ k.transpose(-2, -1) + bias
    scores = (scores.view(-1, 2, 3, 5, 5) + mask[None, :, None]).view(-1, 3, 5, 5)
    return torch.dropout(scores.softmax(-1), 0.1, False) @ v


def masked_attention(q, k, v, hidden):
    scores = (q @ k.mT / math.sqrt(8)).masked_fill(hidden, -INF)
    return scores.softmax(-1, torch.float32).to(q.dtype) @ v


def batched_attention(q, k, v, bias):
    scores = torch.bmm(q, k.mT)
    scores += bias
    return torch.bmm((scores * 0.5).softmax(-1), v)


def attention_with_repeated_heads(q, k, v):
    k, v = (x[:, :, None].expand(1, 2, 3, 5, 8).reshape(1, 6, 5, 8) for x in (k, v))
    return (q @ k.mT).softmax(-1) @ v


def attention_with_tiled_heads(q, k, v):
    k, v = (x.repeat(2, 1, 1, 1).view(1, 4, 3, 8) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v)


def attention_with_a_hidden_nan(q, k, v, bias):
    hidden = torch.arange(5) == 4
    k = k.masked_fill(hidden[:, None], NAN)
    return (q @ k.mT + bias).masked_fill(hidden, -INF).softmax(-1) @ v


def attention_with_a_rounded_scale(q, k, v):
    return (q @ k.mT * torch.full((), 0.3).bfloat16().float()).softmax(-1) @ v


def erf_gelu(x, scaled):
    return 0.5 * x * (1 + torch.erf(scaled))


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-3)).to(x.dtype)


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3))))


def attention_with_scaled_keys(q, k, v, bias):
    return (q @ (k.mT * 0.5) + bias).softmax(-1) @ v


def whole_attention(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def capped_attention(q, k, v):
    k, v = (x[:, :, None].expand(2, 2, 3, 5, 8).reshape(2, 6, 5, 8) for x in (k, v))
    return (torch.tanh(q @ k.mT * 0.5 / 3) * 3).softmax(-1) @ v


def attention_zeroed_by_other_scores(q, k, v, bias):
    weights = (q @ k.mT).softmax(-1)
    return torch.where((bias == -INF).all(-1, keepdim=True), 0, weights) @ v


def norm_of_columns(x):
    return x * (x.square().mean(-1) + 1e-3).rsqrt()


def with_outliers(x):
    """A row of zeros, and one with a large value."""
    x[..., 0, :], x[..., 1, 0] = 0, 1e4
    return x


def as_bias(hidden):
    return torch.zeros(hidden.shape).masked_fill(hidden, -INF)


def three(*shape):
    return [floats(*shape) for _ in range(3)]


def attention_inputs(batch, queries, keys):
    return floats(batch, 2, queries, 8), *three(batch, 2, keys, 8)[1:], floats(queries, keys)


#: It hides every key from the last query.
HIDDEN = torch.cat([booleans(4, 5), torch.ones(1, 5, dtype=torch.bool)])

MATCHES = [
    (
        "attention",
        Case("windows", windowed_attention, *three(4, 3, 5, 8), floats(3, 5, 5), floats(2, 5, 5)),
    ),
    ("attention", Case("batched", batched_attention, *three(3, 5, 8), floats(5, 5))),
    (
        "attention",
        Case(
            "repeated_heads",
            attention_with_repeated_heads,
            floats(1, 6, 4, 8),
            *three(1, 2, 5, 8)[1:],
        ),
    ),
    ("attention", Case("masked_row", attention_with_scaled_keys, *three(2, 5, 8), as_bias(HIDDEN))),
    (
        "attention",
        Case(
            "any_sizes",
            attention_with_scaled_keys,
            *attention_inputs(2, 3, 5),
            also=[attention_inputs(*sizes) for sizes in [(3, 1, 1), (1, 2, 0), (0, 4, 2)]],
        ),
    ),
    (
        "attention",
        Case("whole", whole_attention, floats(2, 4, 3, 8), *three(2, 2, 5, 8)[1:], ~HIDDEN[2:]),
    ),
    ("rms_norm", Case("rms_norm", rms_norm, with_outliers(floats(3, 8)), floats(8))),
    (
        "rms_norm",
        Case(
            "any_width",
            rms_norm,
            floats(3, 8),
            floats(8),
            also=[(floats(rows, width), floats(width)) for rows, width in [(1, 1), (0, 5), (2, 0)]],
        ),
    ),
    ("rms_norm", Case("half_rms_norm", rms_norm, floats(3, 8).bfloat16(), floats(8).bfloat16())),
    ("gelu_tanh", Case("tanh_gelu", tanh_gelu, floats(30) * 2)),
    ("gelu", Case("erf_gelu", lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))), floats(30))),
    ("silu", Case("silu", lambda x: x * x.sigmoid(), floats(30))),
]
NEAR_MISSES = [
    Case("masked", masked_attention, *three(2, 3, 5, 8), HIDDEN),
    Case("softmax_over_queries", lambda q, k, v: (q @ k.mT).softmax(-2) @ v, *three(2, 5, 8)),
    Case(
        "regrouped_rows",
        lambda q, k, v: (q @ k.mT).view(2, 2, 8).softmax(-1).view(2, 4, 4) @ v,
        *three(2, 4, 8),
    ),
    Case("norm_over_rows", lambda x: x * (x.square().mean(0, True) + 1e-3).rsqrt(), floats(4, 4)),
    Case("norm_of_columns", norm_of_columns, floats(4, 4)),
    Case("capped", capped_attention, floats(2, 6, 4, 8), *three(2, 2, 5, 8)[1:]),
    Case("zeroed_by_others", attention_zeroed_by_other_scores, *three(5, 8), as_bias(HIDDEN)),
    Case("weight_for_each_row", rms_norm, floats(4, 4), floats(4, 1)),
    Case("tiled_heads", attention_with_tiled_heads, floats(1, 4, 3, 8), *three(2, 1, 3, 8)[1:]),
    Case("hidden_nan", attention_with_a_hidden_nan, *three(2, 5, 8), floats(5, 5)),
    Case("rounded_scale", attention_with_a_rounded_scale, *three(2, 5, 8)),
    Case("rounded_gelu", lambda x: erf_gelu(x, x.bfloat16().float() * 0.5**0.5), floats(30)),
    Case("rounded_quotient", lambda x: erf_gelu(x, (x.half() / 2**0.5).float()), floats(30)),
    Case("another_cubic", lambda x: tanh_gelu(x, 0.045), floats(30) * 2),
]

CASES = [*(case for _, case in MATCHES), *NEAR_MISSES]

test_values = table_test(*CASES)


@functools.cache
def traced(case, is_decomposed):
    exported = export(case.function, *case.inputs(0), dynamic=tuple(case.dynamic_axes()))
    return envoi.export(exported.run_decompositions() if is_decomposed else exported)


@pytest.mark.parametrize("is_decomposed", [False, True], ids=["plain", "decomposed"])
@pytest.mark.parametrize(("node", "case"), MATCHES, ids=[case.name for _, case in MATCHES])
def test_becomes_one_node(node, case, is_decomposed, device):
    model = load(traced(case, is_decomposed), device)
    for turn in reversed(range(len(case.calls))):
        assert_matches(model(*case.inputs(turn)), case.function(*case.inputs(turn)))
    # cuda has no kernel for some of these sizes, and runs the recipe.
    if device != "cuda":
        kernels = model._core.describe_last_run()
        assert re.search(rf"\b{node}\b", kernels)
        assert not re.search(r"\b(softmax|rsqrt|tanh|erf|sigmoid)\b", kernels)


@pytest.mark.parametrize("is_decomposed", [False, True], ids=["plain", "decomposed"])
@pytest.mark.parametrize("name", ["repeated_heads", "whole", "capped"])
def test_grouped_keys_are_not_copied_for_each_head(name, is_decomposed):
    (case,) = (case for case in CASES if case.name == name)
    model = load(traced(case, is_decomposed), "cpu")
    assert_matches(model(*case.inputs(0)), case.function(*case.inputs(0)))
    batch, heads, _, width = case.inputs(0)[0].shape
    repeated_size = batch * heads * case.inputs(0)[1].shape[2] * width
    copies = re.findall(r"^map \w+(\[.*?\])", model._core.describe_last_run(), re.MULTILINE)
    assert repeated_size not in [math.prod(json.loads(shape)) for shape in copies]
