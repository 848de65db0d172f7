"""flex_attention, against its eager implementation."""

import pytest
import torch
from torch.export import Dim
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    and_masks,
    create_block_mask,
    flex_attention,
)

import envoi
from support.running import Function, assert_matches, load
from support.table import INF, NAN, Case, floats, table_test

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def qkv(queries=5, keys=7, batch=2, groups=4, dtype=torch.float32):
    shapes = [(batch, 4, queries, 8), (batch, groups, keys, 8), (batch, groups, keys, 3)]
    return tuple(floats(*shape, dtype=dtype) for shape in shapes)


def masked(mask_mod, queries=5, keys=7):
    return create_block_mask(mask_mod, 2, 4, queries, keys, device="cpu")


def causal(b, h, i, j):
    return i >= j


def distance(score, b, h, i, j):
    return score - 0.1 * (i - j).abs()


def capped(score, b, h, i, j):
    return 2 * (score / 2).tanh() + h


CAUSAL = masked(causal)
# No query sees the last key, and the first sees none at all.
STRICT = masked(lambda b, h, i, j: j < i)
NO_BLOCKS = BlockMask.from_kv_blocks(
    torch.zeros(1, 1, 1, dtype=torch.int32),
    torch.zeros(1, 1, 1, 1, dtype=torch.int32),
    mask_mod=causal,
    seq_lengths=(5, 7),
)


def with_hidden_outliers():
    q, k, v = qkv()
    q[:, :, 0], k[0, :, 6], k[1, :, 6], k[1, :, 3] = NAN, NAN, INF, NAN
    return q, k, v


def with_tables(q, k, v, table, lengths):
    def bias(score, b, h, i, j):
        return torch.where(j < lengths[b], score + table[h, i - j] + table[0][j], -INF)

    return flex_attention(q, k, v, bias, scale=0.7, enable_gqa=True)


def with_statistics(q, k, v):
    request = AuxRequest(lse=True)
    result, aux = flex_attention(q, k, v, capped, STRICT, enable_gqa=True, return_aux=request)
    return result, aux.lse


test_flex_attention = table_test(
    Case(
        "distance",
        lambda *x: flex_attention(*x, distance),
        *qkv(),
        also=[qkv(1, 1, 1), qkv(9, 2, 3)],
    ),
    Case("tables", with_tables, *qkv(groups=2), floats(4, 7), torch.tensor([3, 0])),
    Case("statistics", with_statistics, *qkv(groups=2)),
    Case("block_lists_are_not_read", lambda *x: flex_attention(*x, block_mask=NO_BLOCKS), *qkv()),
    Case(
        "hidden_outliers",
        lambda *x: flex_attention(*x, distance, STRICT),
        *with_hidden_outliers(),
        also=[qkv()],
    ),
)


def documents(q, k, v, owners):
    length = q.shape[2]
    mask_mod = and_masks(
        causal, lambda b, h, i, j: (owners[i] == owners[j]) & (i - j < 0.5 * length)
    )
    mask = create_block_mask(mask_mod, None, None, length, length, device="cpu")
    return flex_attention(q, k, v, lambda s, b, h, i, j: s + j / length, mask)


def documents_of(length):
    return (*qkv(length, length), torch.arange(length) // 3)


@pytest.fixture(scope="module")
def document_attention():
    shapes = (*[{2: Dim.DYNAMIC}] * 3, {0: Dim.DYNAMIC})
    return envoi.export(Function(documents), documents_of(8), dynamic_shapes=(shapes,))


@pytest.mark.parametrize("length", [1, 5, 130])
def test_a_mask_made_in_forward_for_any_length(document_attention, length, device):
    inputs = documents_of(length)
    assert_matches(load(document_attention, device)(*inputs), documents(*inputs))


def test_a_bias_keeps_attention_fused(document_attention):
    model = load(document_attention, "cpu")
    model(*documents_of(8))
    kernels = model._core.describe_last_run()
    assert "attention" in kernels
    assert "softmax" not in kernels


@pytest.mark.parametrize("score_mod", [distance, capped])
def test_a_half_type_keeps_its_scores_in_float32(score_mod, device):
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda s, *at: score_mod(s, *at) + 1000.0, CAUSAL)

    inputs = qkv(dtype=torch.bfloat16)
    actual = load(envoi.export(Function(attend), inputs), device)(*inputs)
    torch.testing.assert_close(actual, attend(*inputs), rtol=0.02, atol=0.02)
