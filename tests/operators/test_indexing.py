"""Gathering, scattering, sizes that depend on data, and in-place operators."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

import envoi
from support.running import export, load
from support.table import Case, booleans, floats, integers, ramp, table_test

ROWS, COLUMNS = torch.tensor([[2], [-1], [0]]), torch.tensor([1, -4])
TARGETS = torch.tensor([[0, 2, 2], [1, 2, 0]])


def scatter_reductions(x, index, source):
    return [
        x.scatter_reduce(0, index, source, reduce, include_self=include)
        for reduce in ("sum", "prod", "mean", "amin", "amax")
        for include in (True, False)
    ]


def bags(weight, indices, offsets):
    return [
        *(F.embedding_bag(indices, weight, offsets, mode=mode) for mode in ("sum", "mean", "max")),
        F.embedding_bag(indices, weight, offsets, mode="mean", padding_idx=1),
        F.embedding_bag(indices, weight, offsets, mode="sum", per_sample_weights=indices / 2),
        F.embedding_bag(indices, weight, offsets, include_last_offset=True),
    ]


test_indexing = table_test(
    Case(
        "index",
        lambda x, i, j: [x[i], x[:, i, j], x[i, :, j], x[..., j]],
        ramp(4, 4, 5),
        ROWS,
        COLUMNS,
    ),
    Case(
        "index_select",
        lambda x, i: x.index_select(1, i),
        ramp(2, 4, 3),
        torch.tensor([3, 0, 3]).int(),
    ),
    Case("embedding", F.embedding, TARGETS, floats(3, 5)),
    Case(
        "gather", lambda x, i: [x.gather(0, i), x.gather(1, i), x.take(i - 1)], ramp(3, 4), TARGETS
    ),
    Case(
        "scatter",
        lambda x, i, y: [x.scatter(1, i, y), x.scatter(1, i, 9)],
        ramp(3, 4),
        TARGETS[1:],
        floats(2, 4),
    ),
    Case("scatter_add", lambda x, i, y: x.scatter_add(0, i, y), ramp(4, 3), TARGETS, floats(2, 3)),
    Case("scatter_reduce", scatter_reductions, floats(4, 3), TARGETS, floats(2, 3)),
    Case("scatter_reduce_integers", scatter_reductions, integers(4, 3), TARGETS, integers(2, 3)),
    Case(
        "index_put",
        lambda x, i, j, y: x.index_put((i, j), y),
        ramp(4, 4, 2),
        ROWS,
        COLUMNS,
        floats(2),
    ),
    Case(
        "index_put_around_a_slice",
        lambda x, i, y: torch.ops.aten.index_put(x, [None, i, None, i], y, True),
        *(ramp(2, 4, 3, 5), COLUMNS, floats(2, 2, 3)),
    ),
    Case(
        "index_rows",
        lambda x, i, y: [
            x.index_add(1, i, y, alpha=2),
            x.index_copy(1, i, y),
            x.index_fill(1, i, 5),
        ],
        *(ramp(2, 4), torch.tensor([3, 1]), floats(2, 2)),
    ),
    Case(
        "slice_scatter",
        lambda x, y: [x.slice_scatter(y, 1, 1, 3), x.slice_scatter(y, 1, 0, 4, 2)],
        ramp(2, 5),
        floats(2, 2),
    ),
    Case(
        "select_scatter",
        lambda x, y: [x.select_scatter(y, 0, -1), x.diagonal_scatter(y)],
        ramp(3, 3),
        floats(3),
    ),
    Case("masked_scatter", torch.masked_scatter, ramp(3, 4), booleans(4), floats(12)),
    Case(
        "embedding_bag",
        bags,
        floats(5, 3),
        torch.tensor([1, 4, 2, 1, 1, 0]),
        torch.tensor([0, 3, 3, 5, 6]),
    ),
)


def selections(x):
    picked = x[x > 0]
    return [x.nonzero(), picked, picked.sum(), x[x[:, 0] > 0], *torch.where(x < 0)]


def fill_selected(x, values):
    x = x.clone()
    mask = x > 0
    x[mask] = x[mask] * values
    return x


def head(x, count):
    length = count.item()
    torch._check(length >= 0)
    torch._check(length <= x.shape[0])
    return [x[:length].sum(0), x.new_ones(length), x * length, x[length - 1 :].sum()]


def python_floats(x):
    top = x.max().item()
    half = top / 2
    numbers = [top / 3 + 1, -top * top, abs(top) ** 0.5, top // 0.75, top % -2, 1 - top]
    return [x * number for number in numbers] + [x.bfloat16() + (top + 1), x[x > half] * (half + 1)]


test_sizes_from_data = table_test(
    Case("masks", selections, floats(3, 4), also=[(floats(3, 4),), (torch.zeros(3, 4),)]),
    Case(
        "write_under_a_mask", fill_selected, floats(3, 4), floats(), also=[(floats(3, 4), floats())]
    ),
    Case(
        "counting",
        lambda x: [
            x.bincount(),
            x.unique(return_inverse=True, return_counts=True),
            x.float().histc(4, 1, 7),
        ],
        integers(12, low=0, high=9),
        also=[(integers(12, low=0, high=3),)],
    ),
    Case("item", head, floats(5, 2), torch.tensor(2), also=[(floats(5, 2), torch.tensor(5))]),
    Case("float_arithmetic", python_floats, floats(4), also=[(floats(4),), (-ramp(4) - 0.5,)]),
    Case("float_item", lambda x: x * x.max().item(), floats(4), also=[(floats(4),)]),
    Case(
        "repeat_interleave",
        torch.repeat_interleave,
        ramp(3),
        torch.tensor([2, 0, 3]),
        also=[(ramp(3), torch.tensor([0, 1, 0]))],
    ),
)


def test_python_floats_have_double_precision(device):
    def residue(x):
        return x * ((x.max().item() + 1e-9) - x.max().item())

    torch.testing.assert_close(
        load(export(residue, ramp(4)), device)(ramp(4)), residue(ramp(4)), atol=0, rtol=1e-6
    )


def view_sees_a_later_write(x):
    x = x * 1
    row = x[0]
    x.add_(1)
    return row * 2


def write_through_views(x):
    x = x.clone()
    x.T[1:, ::2].mul_(3)
    x.view(-1)[0] = 100
    x.diagonal().neg_()
    x[2] += x[0]
    return x


def earlier_result_keeps_its_value(x):
    x = x + 1
    before, copied = x * 2, x.T.reshape(-1)
    x.relu_()
    return before, copied, x


def parts_share_memory(x):
    x = x.clone()
    left, right = x.chunk(2, 1)
    left.copy_(right * 2)
    F.dropout(x, 0.5, training=False).sub_(1)
    F.dropout(x, 0.5, training=False)[0].mul_(3)
    return left, x


def write_to_the_input(x, y):
    x[:, 1] = y
    return x.sum()


def inside_no_grad(x):
    x = x * 2
    with torch.no_grad():
        x[0].add_(x[1])
        y = x + 1
    return x, y


def mask_assignment(x):
    x = x.clone()
    x[x < 0] = 0.5
    return x


def fresh_constant(x):
    """Its example shares memory with the constant that it copies."""
    total = torch.tensor([1.0, 2.0])
    total[0] = x.sum()
    total += 1
    return total


def copy_that_is_traced_as_a_view(x):
    x = x[None] * 1
    F.channel_shuffle(x, 1).add_(1)
    return x


def write_through_complex_views(x):
    z, pairs = torch.complex(x, -x), x.view(-1, 2) * 1
    z.real.mul_(2)
    z.conj().imag[0].add_(1)
    torch.view_as_real(z)[1, :, 1] = 0
    torch.view_as_complex(pairs).mul_(2j)
    return z, pairs


test_in_place = table_test(
    *(
        Case(function.__name__, function, floats(3, 4))
        for function in (
            view_sees_a_later_write,
            write_through_views,
            earlier_result_keeps_its_value,
            parts_share_memory,
            inside_no_grad,
            mask_assignment,
            copy_that_is_traced_as_a_view,
            write_through_complex_views,
        )
    ),
    Case("fresh_constant", fresh_constant, floats(3), also=[(floats(3),)]),
    Case("fill_diagonal", lambda x: x.clone().fill_diagonal_(7), floats(5, 3)),
    Case("write_to_the_input", write_to_the_input, floats(3, 4), floats(3)),
    Case("keeps_its_dtype", lambda x, y: x.clone().mul_(y), floats(4).half(), floats(4) * 100),
    Case("changes_shape", lambda x: x.clone().unsqueeze_(0).transpose_(0, 2).add_(1), ramp(2, 3)),
    Case("without_a_handler", lambda x: x.clone().frac_(), floats(5) * 4),
)


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (lambda x, i: x[i], -5, "index: an index is out of range for an axis of size 4"),
        (lambda x, i: F.embedding(i, x), -1, "embedding: an index is out of range"),
        (lambda x, i: x.index_put((i,), x[0]), 4, "index_put: an index is out of range"),
        (lambda x, i: x.long() // i, 0, "integer division by zero"),
        (lambda x, i: i[i > 1].max(), 0, "an empty axis has no maximum"),
    ],
    ids=["index", "embedding", "index_put", "division", "maximum_of_nothing"],
)
def test_bad_data_is_an_error(function, bad, message, device):
    x, good = ramp(4, 2), torch.tensor([1, 3])
    model = load(export(function, x, good), device)
    with pytest.raises(envoi.InputError, match=message):
        model(x, torch.tensor([1, bad]))
    torch.testing.assert_close(model(x, good), function(x, good))


@pytest.mark.parametrize(
    "function",
    [lambda x, i: x.unique(return_inverse=True, return_counts=True), lambda x, i: i.bincount(x)],
    ids=["unique", "bincount"],
)
def test_counting_floats_is_right_unless_torch_mistraces_it(function, device):
    inputs = torch.tensor([0.5, 2.5, 0.5]), torch.tensor([1, 3, 1])
    exported, expected = export(function, *inputs), function(*inputs)
    traced = [node.meta["val"].dtype for node in exported.graph.output_node().args[0]]
    if traced == [x.dtype for x in pytree.tree_leaves(expected)]:
        torch.testing.assert_close(load(exported, device)(*inputs), expected)
    else:
        with pytest.raises(envoi.UnsupportedError, match=r"traces a result as .* use torch 2\.14"):
            envoi.export(exported)
