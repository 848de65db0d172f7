"""Inputs on which other runtimes have given wrong values."""

import torch
import torch.nn.functional as F

from support.running import assert_matches, export, load
from support.table import NAN, Case, floats, ramp, table_test

attend = F.scaled_dot_product_attention


def average_pools(x):
    """Padding may count towards the divisor. What ceil_mode adds beyond it never does."""
    options = [(0, True), (1, True), (1, False)]
    return [F.avg_pool2d(x, 3, 2, padding, True, counts) for padding, counts in options]


def copies_of_blocks(x):
    return [torch.cat([x, -x], 1), F.pad(x, (1, 0, 0, 2)), F.pixel_unshuffle(x, 2), x.topk(2, 1)[0]]


def rounding_errors(x):
    """All zeros, if fusion drops the casts."""
    return [(x.to(narrow).float() - x) * 1024 for narrow in (torch.float16, torch.bfloat16)]


def ties_in_different_lanes():
    x = torch.zeros(2, 70)
    x[0, [13, 32, 69]] = x[1, [7, 8, 64]] = 5
    return x


VISIBLE_KEYS = torch.arange(5) < torch.tensor([2, 5, 0])[:, None]

test_pitfalls = table_test(
    Case(
        "roll_negative_shift_dynamic",
        lambda x: [x.roll(n, 1) for n in (-3, -16)],
        ramp(2, 7),
        also=[(ramp(2, 12),), (ramp(2, 3),)],
    ),
    Case("roll_empty_axis", lambda x: [x.roll(2, 0), x.roll(5)], ramp(0, 4)),
    Case("flip_rank_zero", lambda x: x.flip(0) + 1, floats()),
    Case("flip_feeding_fused_arithmetic", lambda x: x.flip(0) * 3 - 1, ramp(9)),
    Case(
        "conv_transpose1d_padding",
        lambda *x: F.conv_transpose1d(*x, stride=2, padding=2),
        floats(1, 2, 6),
        floats(2, 3, 4),
        floats(3),
    ),
    Case("avg_pool_ceil_divisor", average_pools, ramp(1, 2, 6, 8)),
    Case(
        "sdpa_fully_masked_row",
        attend,
        floats(1, 2, 3, 8),
        floats(1, 2, 5, 8),
        floats(1, 2, 5, 8) + 4,
        VISIBLE_KEYS,
    ),
    Case(
        "sdpa_causal_unequal_lengths",
        lambda *x: attend(*x, is_causal=True),
        floats(1, 2, 3, 8),
        floats(1, 2, 7, 8),
        floats(1, 2, 7, 8),
    ),
    Case(
        "index_put_accumulates_duplicates",
        lambda x, i, values: x.index_put((i,), values, accumulate=True),
        torch.zeros(4),
        torch.tensor([1, 3, 1, -1, 1]),
        10 ** ramp(5),
        exact=True,
    ),
    Case(
        "norms_fp16_large_variance",
        lambda x: [F.layer_norm(x, (24,)), F.group_norm(x, 2)],
        (floats(2, 4, 24) * 900).half(),
    ),
    Case(
        "argmax_ties_take_first",
        lambda x: [x.argmax(1), (-x).argmin(1), x.argmax(0)],
        ties_in_different_lanes(),
    ),
    Case(
        "argmax_nan",
        lambda x: [x.argmax(1), x.argmin(1)],
        torch.tensor([[-2, 8, NAN, 9, NAN], [4, 0, 6, 1, NAN]]),
    ),
    Case("abs_wide_integers", torch.abs, torch.tensor([-(3**17), 3**25, -(3**39)]), exact=True),
    Case(
        "floor_divide_mixed_signs",
        lambda x, y: [x // y, x % y],
        torch.tensor([-11, 11, -11, -12, 127], dtype=torch.int8),
        torch.tensor([4, -4, -4, 4, -100], dtype=torch.int8),
    ),
    Case(
        "channels_last_block_copies",
        copies_of_blocks,
        ramp(1, 3, 2, 4).contiguous(memory_format=torch.channels_last),
    ),
    Case("fusion_keeps_narrowing_cast", rounding_errors, 1 + floats(19).sigmoid(), exact=True),
    Case("sign_of_nan", torch.sign, torch.tensor([NAN, -4, 0, 0.25])),
    through_pte=True,
)


def test_broadcast_past_int32(device):
    """The last row of the intermediate starts at element 2**31."""
    rows, columns = torch.arange(2**15 + 1) % 2 == 0, torch.arange(2**16) % 3 == 0
    exported = export(lambda x, y: (x[:, None] & y)[-1, -12:].clone(), rows, columns)
    assert_matches(load(exported, device)(rows, columns), rows[-1] & columns[-12:])
