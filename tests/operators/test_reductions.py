"""Reductions, running reductions and sorting."""

import torch

from support.table import INF, NAN, Case, booleans, floats, integers, table_test

WITH_NAN = torch.tensor([[1.0, NAN, -2.0, NAN], [3.0, 3.0, -INF, 0.0]])


def over(*dims, names):
    return lambda x: [getattr(torch, name)(x, dim) for name in names.split() for dim in dims]


def whole(names):
    return lambda x: [getattr(torch, name)(x) for name in names.split()]


def norms(x):
    return [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3, INF, -INF, -1)]


test_reductions = table_test(
    Case(
        "whole", whole("sum prod mean max min argmax argmin any all var std median"), floats(3, 4)
    ),
    Case(
        "several_axes",
        over((0, 2), -1, names="sum mean amax amin var std logsumexp"),
        floats(2, 3, 4),
    ),
    Case(
        "keepdim", lambda x: [x.sum(1, True), x.argmax(keepdim=True), *x.min(0, True)], floats(3, 4)
    ),
    Case("rank_zero", over(0, names="sum prod max argmin cumsum sort any mean"), floats()),
    Case("empty", over(0, 1, names="sum prod mean any all cumsum"), floats(0, 3)),
    Case(
        "small_integers", over(1, names="sum prod cumsum any max"), integers(2, 9, dtype=torch.int8)
    ),
    Case("bool", over(0, names="sum any all amax cumsum max"), booleans(3, 5)),
    Case("half_mean", over(1, names="mean var"), floats(2, 4000, dtype=torch.float16) + 100),
    Case(
        "quantiles",
        lambda x, q: [
            x.quantile(q, 1),
            x.nanquantile(q, 1, interpolation="nearest"),
            x.quantile(0.3),
        ],
        floats(3, 9).index_fill(1, torch.tensor([2]), NAN).masked_fill(torch.eye(3, 9).bool(), 1),
        torch.tensor([0, 0.37, 1]),
        since="2.14",
    ),
    Case("nan", over(1, names="max min amax cummax cummin median"), WITH_NAN),
    Case(
        "correction", lambda x: [x.var(1, correction=2), *torch.var_mean(x, 0, False)], floats(3, 5)
    ),
    Case("norms", norms, floats(3, 5)),
    Case(
        "distances",
        lambda x, y: [torch.cdist(x, y), torch.cdist(x, y, 1), torch.pdist(y)],
        floats(2, 3, 4),
        floats(5, 4),
    ),
    Case("running", over(0, 1, names="cumsum cumprod"), floats(3, 70).tanh()),
    Case(
        "sort",
        lambda x: [x.sort(dim=1, stable=True, descending=d) for d in (False, True)],
        WITH_NAN,
    ),
    Case(
        "topk",
        lambda x: [x.topk(3), x.topk(1, 0), x.topk(2, largest=False), x.kthvalue(2)],
        floats(3, 9),
    ),
    Case(
        "search",
        lambda x, y: [torch.bucketize(y, x.sort()[0], right=r) for r in (False, True)],
        integers(9, high=-40),
        integers(3, 4, high=-38),
    ),
    Case(
        "dynamic",
        over(0, 1, names="mean var argmax cumsum sort"),
        floats(3, 4),
        also=[(floats(9, 2),)],
    ),
)
