"""bitwise_not, flip, roll and hardtanh: alone, in the middle of a graph, and through a .pte."""

import torch
import torch.nn.functional as F

import envoi
from support.running import export
from support.table import NAN, Case, booleans, floats, integers, specials, table_test

aten = torch.ops.aten


def alone_and_inside(name, operator, x, also=()):
    """In the second case the operator's operand and its result are both computed on."""

    def inside(x):
        if x.dtype == torch.bool:
            return operator(x.logical_not()) ^ x
        return operator(x + x) - x

    also = [(other,) for other in also]
    return [
        Case(f"{name}-alone", operator, x, also=also, exact=True),
        Case(f"{name}-inside", inside, x, also=also, exact=x.dtype.itemsize > 2),
    ]


def with_extremes(dtype):
    limits = torch.iinfo(dtype)
    ends = torch.tensor([limits.min, limits.max, 0, 1], dtype=dtype)
    return torch.cat([ends, integers(67, dtype=dtype)])


INTEGER_TYPES = (torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8)

test_bitwise_not = table_test(
    *(
        case
        for dtype in INTEGER_TYPES
        for case in alone_and_inside(str(dtype), torch.bitwise_not, with_extremes(dtype))
    ),
    *alone_and_inside("bool", torch.bitwise_not, booleans(3, 23)),
    through_pte=True,
)


def flips(name, dims, x, also=()):
    return alone_and_inside(name, lambda x: x.flip(dims), x, also)


test_flip = table_test(
    *flips("rows", [0], floats(4, 5)),
    *flips("columns", [1], floats(4, 5)),
    *flips("both", [0, 1], floats(4, 5)),
    *flips("negative_axis", [-1], floats(3, 4, 5)),
    *flips("outer_and_inner", [0, 2], floats(3, 4, 5)),
    *flips("no_dims", [], floats(4, 5)),
    *flips("rank_zero", [0], floats()),
    *flips("empty", [0, 1], floats(0, 3)),
    *flips("dynamic", [1], floats(3, 9), also=[floats(3, 70), floats(3, 1)]),
    through_pte=True,
)


def rolls(name, shifts, dims, x, also=()):
    return alone_and_inside(name, lambda x: x.roll(shifts, dims), x, also)


test_roll = table_test(
    *rolls("vector", [2], [0], floats(8)),
    *rolls("rows", [1], [0], floats(4, 5)),
    *rolls("backwards", [-2], [1], floats(4, 5)),
    *rolls("last_of_three", [3], [2], floats(3, 4, 5)),
    *rolls("several_axes", [1, -2], [0, -1], floats(3, 4, 5)),
    *rolls("repeated_axis", [1, 2, -4], [1, 1, 0], floats(3, 5)),
    *rolls("beyond_the_size", [13, -22], [0, 1], floats(4, 5)),
    *rolls("empty_axis", [2, 1], [0, 1], floats(0, 4)),
    *rolls("no_dims", [3], [], floats(4, 5)),
    *rolls("dynamic_size", [-3], [1], floats(2, 7), also=[floats(2, 40), floats(2, 2)]),
    *alone_and_inside(
        "shift_from_a_size",
        lambda x: x.roll(x.shape[0] - 5, 1),
        floats(3, 7),
        also=[floats(21, 7), floats(5, 7)],
    ),
    Case(
        "shift_from_data",
        lambda x, shift: x.roll(shift.item(), 0) * 2,
        *(floats(6, 2), torch.tensor(2)),
        also=[(floats(6, 2), torch.tensor(shift)) for shift in (-15, 0)],
    ),
    through_pte=True,
)


def test_roll_stays_one_node():
    text = str(envoi.export(export(lambda x: x.roll(2, 1), floats(4, 5))))
    assert "roll" in text
    assert "gather" not in text


def clips(name, x, *bounds):
    return alone_and_inside(name, lambda x: aten.hardtanh(x, *bounds), x)


BEYOND_FLOATS = 2**53 + 1

test_hardtanh = table_test(
    *clips("default_bounds", floats(4, 33) * 2),
    *clips("given_bounds", floats(4, 33), -0.3, 0.7),
    *alone_and_inside("relu6", F.relu6, floats(70) * 5),
    *alone_and_inside("relu6_module", torch.nn.ReLU6(), floats(70) * 5),
    *alone_and_inside("in_place", lambda x: F.hardtanh_(x.clone(), -0.5, 2), floats(9) * 2),
    *clips("nan", specials(), -2, 3),
    *clips("float16", floats(40, dtype=torch.float16), -0.3, 0.7),
    *clips("bfloat16", torch.tensor([NAN, -9, 0.25, 9], dtype=torch.bfloat16), -0.5, 0.75),
    *clips("int8", integers(40, dtype=torch.int8), -7, 20),
    *clips("uint8", integers(40, low=0, high=256, dtype=torch.uint8), 3, 200),
    *clips("int32_with_float_bounds", integers(40, dtype=torch.int32), -7.5, 20.5),
    *clips("wide_bound", torch.tensor([2**60, -(2**60), 2**53, 5]), -BEYOND_FLOATS, BEYOND_FLOATS),
    through_pte=True,
)

test_hardtanh_writes_its_input = table_test(Case("input", F.hardtanh_, floats(9) * 2, exact=True))
