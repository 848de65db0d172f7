"""Views, joining, padding and making tensors."""

import torch
import torch.nn.functional as F

from support.table import Case, floats, integers, ramp, table_test


def paddings(x, amounts):
    return [F.pad(x, amounts, mode) for mode in ("reflect", "replicate", "circular")]


def dynamic(name, function, shape, *other_shapes):
    return Case(name, function, ramp(*shape), also=[(ramp(*other),) for other in other_shapes])


test_shapes = table_test(
    Case("reshape", lambda x: [x.view(-1, 4), x.T.reshape(3, -1), x.flatten()], ramp(4, 6)),
    Case(
        "squeeze", lambda x: [x.squeeze(), x.squeeze(1), x.squeeze((0, 2)), x[None]], ramp(1, 3, 1)
    ),
    Case("unflatten", lambda x: x.unflatten(1, (2, -1)).flatten(0, 1), ramp(2, 6)),
    Case("permute", lambda x: [x.permute(2, 0, -2), x.mT, x.movedim(0, 2)], ramp(2, 3, 4)),
    Case("transpose_wide_elements", lambda x: x.T + 1, integers(40, 70)),
    Case("expand", lambda x: [x.expand(2, -1, 4), x.repeat(2, 2, 3), x.tile(2)], ramp(3, 1)),
    Case("slice", lambda x: [x[1:], x[:, -3:-1], x[:, ::2], x[9:], x[-9:2], x[-1]], ramp(4, 5)),
    Case(
        "split", lambda x: [*x.split(2), *x.split([1, 3], 1), *x.chunk(3), *x.unbind(1)], ramp(5, 4)
    ),
    Case("narrow", lambda x: x.narrow(1, -3, 2), ramp(2, 5)),
    Case("diagonal", lambda x: [x.diagonal(n, 2, 0) for n in (0, 2, -1, 9)], ramp(3, 2, 5)),
    Case("unfold", lambda x: x.unfold(1, 3, 2), ramp(2, 8, 2)),
    Case("as_strided", lambda x: x.as_strided((3, 2), (2, 5), 1), ramp(4, 4)),
    Case("as_strided_of_a_view", lambda x: x.T[1:].as_strided((2, 3), (1, 2)), ramp(4, 4)),
    Case(
        "pixel_shuffle",
        lambda x: [F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)],
        ramp(2, 8, 2, 4),
    ),
    Case(
        "cat",
        lambda x, y: [torch.cat([x, y, x], -1), torch.stack([x, x], 1)],
        ramp(2, 3),
        integers(2, 1),
    ),
    Case("cat_with_empty", lambda x, y: torch.cat([y, x], 1), ramp(2, 3), ramp(0)),
    Case(
        "pad_constant", lambda x: [F.pad(x, (1, 2, 0, 1), value=7), F.pad(x, (-1, 2))], ramp(2, 3)
    ),
    Case("pad_1d", lambda x: paddings(x, (2, 3)) + paddings(x, (-1, 2)), ramp(1, 2, 5)),
    Case("pad_2d", lambda x: paddings(x, (1, 2, 2, 0)), ramp(1, 2, 3, 4)),
    Case("pad_3d", lambda x: paddings(x, (1, 0, 0, 1, 1, 1)), ramp(1, 1, 2, 3, 4)),
    Case(
        "fills", lambda x: [x.new_full((2,), 3), torch.ones_like(x), torch.zeros(2, 1)], integers(3)
    ),
    Case("full_keeps_bits", lambda x: x + torch.full((2,), 2**60 + 1), integers(2), exact=True),
    Case("ranges", lambda x: [torch.arange(9, -4, -3), torch.arange(0, 1, 0.1) + x], floats()),
    Case("integer_linspace", lambda x: x + torch.linspace(0, 7, 4, dtype=torch.int64), floats()),
    Case("linspace", lambda x: [torch.linspace(-1, 2, 7) + x, torch.eye(2, 3)], floats()),
    Case("one_hot", lambda x: F.one_hot(x, 5), integers(2, 3, low=0, high=5)),
    Case("einsum", lambda x, y: torch.einsum("bij,jk->kbi", x, y), floats(2, 3, 4), floats(4, 5)),
    Case("meshgrid", lambda x, y: torch.meshgrid(x, y, indexing="ij"), ramp(2), ramp(3)),
)

test_dynamic_shapes = table_test(
    dynamic("reshape", lambda x: x.view(-1, x.shape[1] * 2).T.flatten(), (4, 3, 2), (6, 5, 2)),
    dynamic("slice", lambda x: [x[1:], x[:-1], x[::2], x[x.shape[0] // 2 :], x[-1]], (6,), (9,)),
    dynamic("cat", lambda x: torch.cat([x, x[:, :1], x], 1), (2, 3), (5, 4), (1, 2)),
    dynamic(
        "pad",
        lambda x: [F.pad(x, (0, -x.shape[2] % 4)), *paddings(x, (1, 2))],
        (1, 2, 5),
        (1, 2, 11),
    ),
    dynamic("ranges", lambda x: torch.arange(x.shape[0])[:, None] + x * x.shape[1], (2, 3), (7, 4)),
    dynamic("repeat", lambda x: x.repeat(x.shape[1], 2).repeat_interleave(2, 0), (2, 3), (3, 2)),
    dynamic("float_of_a_size", lambda x: x / x.shape[0] ** 0.5, (4,), (7,)),
    dynamic("triangle", lambda x: x.new_ones(x.shape[0], x.shape[0]).triu(1), (3,), (6,)),
    dynamic("chunk", lambda x: x.chunk(2, 1), (3, 6), (5, 6)),
    dynamic("einsum", lambda x: torch.einsum("bi,bj->bij", x, x), (3, 4), (5, 2)),
)

test_dynamic_shapes_in_executorch = table_test(
    dynamic("reshape", lambda x: x.view(-1, x.shape[1] * 2)[1:] * x.shape[0], (4, 3, 2), (6, 3, 2)),
    through_pte=True,
)
