"""Lookups, scatters and reductions of more rows than a tile or a task holds."""

import pytest
import torch
import torch.nn.functional as F

from support.running import assert_matches, export, load

ROWS, TABLE = 2347, 301


def expanded(positions, like):
    return positions[:, None].expand(like.shape)


def moved_rows(table, rows, positions):
    distinct = positions[:TABLE].argsort(stable=True)
    return [
        F.embedding(positions, table),
        table[:, ::2][positions] + 1,
        table.flip(1)[positions],
        table.index_copy(0, distinct, rows[:TABLE]),
        table.index_copy(0, distinct, table[positions[:TABLE]]),
        table.index_add(0, positions, rows),
        table.index_add(0, positions, table[positions.flip(0)]),
        table.scatter_add(0, expanded(positions, rows), rows),
        table.scatter_add(0, expanded(positions, rows[:, 1:]), rows),
        table.scatter_reduce(0, expanded(positions, rows), rows, "amax", include_self=False),
        table.scatter_reduce(0, expanded(positions, rows), rows, "mean"),
        F.embedding_bag(positions, table, torch.tensor([0, 0, 8, 72, 2219]), mode="mean")[:3],
        F.embedding_bag(positions, table, torch.arange(0, ROWS, 7), mode="sum"),
        torch.cat([rows, table]),
        torch.cat([rows, rows[:, 1:] * 2], 1),
        rows.float().sum(1),
        rows.argmax(1),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [3, 40, 1100])
def test_rows(width, dtype, device):
    """Small integers add up exactly in any order."""
    torch.manual_seed(0)
    table, rows = (torch.randint(-3, 4, (count, width)).to(dtype) for count in (TABLE, ROWS))
    inputs = (table, rows, torch.randint(TABLE, (ROWS,)))
    assert_matches(load(export(moved_rows, *inputs), device)(*inputs), moved_rows(*inputs))
