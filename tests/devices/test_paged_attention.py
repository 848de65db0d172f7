"""Attention on pages, against PyTorch on each sequence alone."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from support.products import one_operator

PAGE = 32
TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 1.5e-2}
#: Each span is its first position and its count.
DECODING = ((0, 1), (31, 1), (32, 1), (700, 1), (15, 1))
GUESSING = ((290, 5), (61, 1), (0, 3))
MIXED = ((40, 1), (0, 300), (333, 1), (77, 130), (256, 128), (30, 2), (0, 17))
#: Too few queries to fill a GPU, after many keys.
SHORT_TURNS = ((5000, 20), (40, 1), (900, 140), (10, 30))


@dataclass(frozen=True)
class Case:
    spans: tuple
    dtype: str = "bfloat16"
    heads: int = 8
    groups: int = 2
    size: int = 64
    value_size: int = 0
    window: int = 0
    soft_cap: float = 0.0
    stored: str = ""
    has_sinks: bool = False


CASES = {
    "decoding": Case(DECODING),
    "guessing": Case(GUESSING, size=128),
    "mixed": Case(MIXED),
    "mixed_128": Case(MIXED, "float16", size=128, heads=4),
    "mixed_256": Case(MIXED, size=256, heads=2, groups=1, window=100),
    "one_token": Case(((0, 1),), heads=1, groups=1),
    "long": Case(((9000, 1), (3, 1)), heads=3, groups=1),
    "long_128": Case(((4500, 1),), size=128, heads=2, groups=1),
    "short_turns": Case(SHORT_TURNS, heads=4),
    "short_turns_128": Case(SHORT_TURNS, size=128, heads=2, window=1100, soft_cap=5.0),
    "short_turns_256": Case(SHORT_TURNS, "float16", size=256, heads=2, groups=1),
    "many_heads": Case(GUESSING, heads=11, groups=1),
    "window": Case(MIXED, window=45),
    "window_of_one": Case(MIXED, size=128, heads=2, window=1),
    "capped": Case(MIXED, soft_cap=1.5, heads=4),
    "narrow": Case(MIXED, size=80, value_size=24, heads=2, window=70),
    "int8": Case(MIXED, heads=4, stored="int8"),
    "other_half": Case(MIXED, heads=2, stored="float16"),
    "float32": Case(MIXED, "float32", heads=6, groups=1, size=16, window=45, soft_cap=2.0),
    "float32_256": Case(MIXED, "float32", heads=2, groups=1, size=256),
    "float32_long": Case(((5000, 1),), "float32", heads=2),
    "float32_in_half": Case(MIXED, "float32", heads=2, stored="float16"),
    "float32_in_int8": Case(MIXED, "float32", heads=2, size=24, stored="int8"),
    "odd_size": Case(GUESSING, "float32", heads=2, size=5),
    "odd_size_sinks": Case(GUESSING, "float32", heads=2, size=5, has_sinks=True),
    "sinks": Case(MIXED, window=45, has_sinks=True),
    "short_turns_sinks": Case(SHORT_TURNS, heads=4, has_sinks=True),
    "int8_sinks": Case(MIXED, heads=4, stored="int8", has_sinks=True),
    "float32_sinks": Case(MIXED, "float32", heads=6, size=16, has_sinks=True),
}


def stored_form(rows, dtype):
    """The codes, their scales or None, and what they stand for."""
    if dtype != "int8":
        codes = rows.to(getattr(torch, dtype))
        return codes, None, codes.double()
    scales = rows.abs().amax(-1) / 127
    codes = (rows / scales[..., None]).round().to(torch.int8)
    return codes, scales, codes.double() * scales[..., None]


def sinks_of(case):
    """From one that weighs nothing to one that outweighs most keys."""
    return torch.linspace(-8, 8, case.heads).bfloat16().float()


def expected_of(case, queries, keys, values, first):
    scores = torch.einsum("qghd,kgd->ghqk", queries.unflatten(1, (case.groups, -1)), keys)
    scores = scores * case.size**-0.5
    if case.soft_cap:
        scores = case.soft_cap * (scores / case.soft_cap).tanh()
    distance = first + torch.arange(len(queries))[:, None] - torch.arange(len(keys))
    is_hidden = (distance < 0) | (distance >= (case.window or len(keys)))
    scores = scores.masked_fill(is_hidden, -torch.inf)
    if case.has_sinks:
        sinks = sinks_of(case).view(case.groups, -1, 1, 1).expand_as(scores[..., :1])
        scores = torch.cat([scores, sinks], -1)
    weights = scores.softmax(-1)[..., : len(keys)]
    return torch.einsum("ghqk,kge->qghe", weights, values).flatten(1, 2)


def operands_of(case):
    """Every row that no span sees holds NaN, and the pages are shuffled."""
    torch.manual_seed(0)
    width = max(-(-sum(span) // PAGE) for span in case.spans) + 1
    table = torch.randperm(width * len(case.spans)).view(-1, width)
    shape = (table.numel(), case.groups, PAGE)
    queries = 2 * torch.randn(sum(count for _, count in case.spans), case.heads, case.size)
    queries[::7] = 0
    queries = queries.to(getattr(torch, case.dtype))
    pools, scale_pools, wide = [], [], []
    for size in (case.size, case.value_size or case.size):
        rows = torch.randn(*shape, size) * (1 + 3 * (torch.rand(*shape, 1) < 0.01))
        codes, scales, exact = stored_form(rows, case.stored or case.dtype)
        is_seen = torch.zeros(table.numel(), PAGE, dtype=torch.bool)
        for pages, (first, count) in zip(table, case.spans, strict=True):
            seen = torch.arange(
                max(first - case.window + 1, 0) if case.window else 0, first + count
            )
            is_seen[pages[seen // PAGE], seen % PAGE] = True
        (codes if scales is None else scales).transpose(1, 2)[~is_seen] = torch.nan
        pools.append(codes)
        scale_pools += [] if scales is None else [scales]
        wide.append(exact.transpose(1, 2)[table].flatten(1, 2))

    spans, expected = [], []
    for number, (first, count) in enumerate(case.spans):
        spans.append([start := sum(map(len, expected)), count, first])
        keys, values = (rows[number, : first + count] for rows in wide)
        own = queries[start : start + count].double()
        expected.append(expected_of(case, own, keys, values, first))
    sinks = [sinks_of(case)] if case.has_sinks else []
    return [queries, *pools, torch.tensor(spans), table, *scale_pools, *sinks], torch.cat(expected)


@pytest.mark.parametrize("name", CASES)
def test_each_span_sees_only_its_own_keys(name, device):
    case = CASES[name]
    operands, expected = operands_of(case)
    settings = {"scale": case.size**-0.5, "window": case.window, "soft_cap": case.soft_cap}
    run = one_operator("paged_attention", operands, device, has_sinks=case.has_sinks, **settings)
    # A cache of another type may be rounded to that of the queries.
    rounds = 3 if case.stored else 1
    # A second call finds the counters as the first left them.
    for _ in range(2):
        actual = run()
        error = np.linalg.norm(actual - expected.numpy(), axis=-1) / expected.norm(dim=-1).numpy()
        assert error.max() < TOLERANCES[case.dtype] * rounds
    has_kernel = device != "cuda" or not name.startswith("odd_size")
    assert ("paged_attention" in run.kernels()) == has_kernel
    if name.startswith("short_turns") and "streamed" in run.kernels():
        assert "split keys" in run.kernels()
