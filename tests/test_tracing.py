"""Whatever tracing assumes or loses is checked, restored or refused: never silently wrong."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import envoi
from support.running import Function, Pte, Stateful, assert_matches, export, load, saved_and_loaded
from support.table import floats, ramp

# Each condition on two lengths and an integer holds for (12, 3, 4), then for one more call, and
# fails for the last.
CONDITIONS = {
    "remainder": (lambda a, b, n: a % 5 != 0, (9, 2, 4), (10, 3, 4)),
    "unequal": (lambda a, b, n: a - b != 0, (9, 2, 4), (4, 4, 4)),
    "difference": (lambda a, b, n: a - b > 1, (9, 2, 4), (4, 4, 4)),
    "quotient": (lambda a, b, n: a // 4 != 1, (9, 2, 4), (4, 4, 4)),
    "float": (lambda a, b, n: a / 3 > 2.5 and a**0.5 < 4, (8, 2, 4), (7, 2, 4)),
    "truncated": (lambda a, b, n: int(a * 0.3) == 3, (10, 2, 4), (9, 2, 4)),
    "replaced_by_others": (lambda a, b, n: a == b * b + b, (6, 2, 4), (7, 2, 4)),
    "integer_above_one": (lambda a, b, n: n > 1, (9, 2, 2), (9, 2, 1)),
    "integer_not_zero": (lambda a, b, n: n != 0, (9, 2, -1), (9, 2, 0)),
    "integer_fixed": (lambda a, b, n: n == 4, (9, 2, 4), (9, 2, 5)),
    "integer_replaced": (lambda a, b, n: n == b + 1, (9, 5, 6), (9, 5, 4)),
}


@pytest.mark.parametrize("prepare", [lambda x: x, saved_and_loaded], ids=["fresh", "saved"])
@pytest.mark.parametrize("name", CONDITIONS)
def test_a_branch_on_sizes_is_checked(name, prepare):
    condition, same, other = CONDITIONS[name]

    def branch(x, y, n):
        return x + 1 if condition(x.shape[0], y.shape[0], n) else x - 1

    def inputs(a, b, n):
        return ramp(a), ramp(b), n

    dynamic = ({0: Dim.AUTO}, {0: Dim.AUTO}, Dim.AUTO)
    model = load(prepare(export(branch, *inputs(12, 3, 4), dynamic=dynamic)), "cpu")
    assert_matches(model(*inputs(*same)), ramp(same[0]) + 1)
    with pytest.raises(envoi.InputError):
        model(*inputs(*other))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch 2.11 cannot export this")
def test_guards_find_nested_and_keyword_inputs_in_a_saved_program(device):
    class Nested(nn.Module):
        def forward(self, parts, **more):
            return parts["a"][0] * (2 if (len_of(parts["a"][0]) + len_of(more["y"])) % 3 else 3)

    def len_of(x):
        return x.shape[0]

    x, y, dynamic = ramp(4), ramp(3), torch.export.ShapesCollection()
    dynamic[x] = dynamic[y] = {0: Dim.AUTO}
    exported = torch.export.export(Nested(), ({"a": [x]},), {"y": y}, dynamic_shapes=dynamic)
    model = load(saved_and_loaded(exported), device)
    assert_matches(model({"a": [ramp(5)]}, y=ramp(3)), ramp(5) * 2)
    with pytest.raises(envoi.InputError, match="exported for other sizes"):
        model({"a": [ramp(5)]}, y=ramp(4))


def test_the_bounds_of_an_integer_are_checked():
    model = load(export(torch.mul, ramp(2), 3, dynamic=(None, Dim.DYNAMIC(min=2, max=9))), "cpu")
    assert_matches(model(ramp(2), 2), ramp(2) * 2)
    for number in (1, 10):
        with pytest.raises(envoi.InputError, match="must be at"):
            model(ramp(2), number)


def test_an_item_that_tracing_replaced_is_checked(device):
    exported = export(lambda x, n: torch.arange(n.item()) + x, ramp(4), torch.tensor(4))
    model = load(exported, device)
    assert_matches(model(ramp(4), torch.tensor(4)), ramp(4) * 2)
    with pytest.raises(envoi.InputError):
        model(ramp(4), torch.tensor(1))


def test_a_dynamic_axis_is_not_squeezed_silently(device):
    model = load(export(lambda x: x.squeeze().sum(0), ramp(3, 2), dynamic=({0: Dim.AUTO},)), device)
    assert_matches(model(ramp(4, 2)), ramp(4, 2).sum(0))
    with pytest.raises(envoi.InputError, match="squeeze: axis 0 has size 1"):
        model(ramp(1, 2))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch 2.11 assumes more about such sizes")
def test_a_strided_feature_map_may_shrink_to_one(device):
    def features(x, weight):
        maps = F.max_pool2d(F.conv2d(x, weight, stride=2, padding=1), 3, 2, 1)
        return (maps + maps.relu()).flatten(2).mT.reshape(-1, 4)

    weight, dynamic = floats(4, 2, 3, 3), (dict.fromkeys((0, 2, 3), Dim.AUTO), None)
    model = load(export(features, floats(2, 2, 16, 12), weight, dynamic=dynamic), device)
    for x in (floats(2, 2, 4, 9), floats(3, 2, 9, 3), floats(1, 2, 1, 1)):
        assert_matches(model(x, weight), features(x, weight))


def test_searching_an_axis_that_is_empty_in_one_call(device):
    exported = export(torch.searchsorted, ramp(4), floats(3), dynamic=({0: Dim.AUTO}, None))
    for edges in (ramp(0), ramp(5)):
        x = floats(3) * 3
        assert_matches(load(exported, device)(edges, x), torch.searchsorted(edges, x))


def shift(module, x):
    module.first = torch.cat([module.first[1:], x[:1]])
    return module.first


def delay(module, x):
    before, module.first = module.first, x
    return before[1:]


def swap(module, x):
    module.first, module.second = module.second, module.first
    return module.first + x


def convert(module, x):
    module.first, module.second = module.first.long(), x[0]
    return module.first * module.second


@pytest.mark.parametrize("place", ["outermost", "inner", "attribute"])
@pytest.mark.parametrize("step", [shift, delay, swap, convert])
def test_an_assigned_tensor_is_state(step, place):
    def build():
        tensors = {"first": ramp(3), "second": -ramp(3)}
        if place == "attribute":
            module = Stateful(step)
            vars(module).update(tensors)
            return module
        return (
            Stateful(step, **tensors)
            if place == "outermost"
            else Function(Stateful(step, **tensors))
        )

    module = build()
    model = load(envoi.export(module, (floats(3),)), "cpu")
    for x in floats(3, 3):
        assert_matches(model(x), module(x))


def grow(module, x):
    module.rows = torch.cat([module.rows, x])
    return module.rows.sum()


def rebind(module, x):
    module.rows.data = module.rows + x
    return module.rows.sum()


@pytest.mark.parametrize(
    ("step", "message"),
    [(grow, r"replaces function.rows, a torch.float32\[3\], by"), (rebind, "memory or the shape")],
)
def test_an_assignment_that_cannot_be_state_is_refused(step, message):
    with pytest.raises(envoi.UnsupportedError, match=message):
        envoi.export(Function(Stateful(step, rows=ramp(3))), (floats(3),))


def in_a_tuple(module, x):
    module.held = (module.held[0] + x, module.held[0])
    return module.held[1] - module.held[0] * 2


def in_place_in_a_list(module, x):
    module.held[0] = module.held[0] + x
    return module.held[0] * 2


def through_data(module, x):
    module.held[0].data.add_(x.data)
    return module.held[0] * 2


def for_inspection(module, x):
    module.seen = x.softmax(0)
    if module.table is None:
        module.table = torch.arange(3).to(x)
    return module.seen * module.table


@pytest.mark.parametrize("step", [in_a_tuple, in_place_in_a_list, through_data, for_inspection])
def test_other_tensors_that_a_module_keeps(step):
    module = Stateful(step)
    module.held, module.table = [ramp(3), -ramp(3)], None
    model = load(envoi.export(module, (floats(3),)), "cpu")
    for x in floats(3, 3):
        assert_matches(model(x), module(x))


def starts_from_none(module, x):
    module.last = x if module.last is None else module.last + x
    return module.last * 2


def counts_calls(module, x):
    module.last = torch.zeros(3) if module.last is None else module.last + 1
    return module.last * x


def keeps_a_history(module, x):
    module.history.append(x)
    return sum(module.history)


@pytest.mark.parametrize("step", [starts_from_none, counts_calls, keeps_a_history])
def test_state_that_the_first_call_creates_is_refused(step):
    module = Stateful(step)
    module.last, module.history = None, []
    with pytest.raises(envoi.UnsupportedError, match="in its first call and reads it in the next"):
        envoi.export(module, (floats(3),))
    assert (module.last, module.history) == (None, [])


def reads_twice(x):
    total, mask, codes = x.sum(), x > 0, x.long()
    before = total.item(), mask.nonzero().shape[0], codes.unique().shape[0]
    total.add_(1)
    mask[:2].fill_(False)
    codes.clamp_(max=1)
    after = total.item(), mask.nonzero().shape[0], codes.unique().shape[0]
    return [x * old + new for old, new in zip(before, after, strict=True)]


@pytest.mark.parametrize("place", ["around", "inside"])
def test_a_value_is_read_again_after_a_change_in_inference_mode(place, device):
    function = torch.inference_mode()(reads_twice) if place == "inside" else reads_twice
    with torch.inference_mode(place == "around"):
        x = torch.tensor([1.0, 2, -3, 4])
        assert_matches(load(envoi.export(Function(function), (x,)), device)(x), reads_twice(x))


def test_one_example_for_two_tensors():
    x, y = floats(2, 3)
    holder = Stateful(lambda module, x: module.held - x, held=x)
    twice = export(torch.sub, x, x)
    for exported in (twice, saved_and_loaded(twice), export(holder, x)):
        with pytest.raises(envoi.UnsupportedError, match="one tensor as the example for both"):
            envoi.export(exported)
    assert_matches(load(envoi.export(holder, (x,)), "cpu")(y), x - y)


def test_a_changed_input_may_not_overlap_another(device):
    def bump(x, y):
        return x.add_(1) + y

    model, memory = load(export(bump, ramp(3), ramp(3)), device), ramp(6)
    for x, y in ((memory[:3], memory[:3]), (memory[:3], memory[2:5]), (memory[::2], memory[::2])):
        with pytest.raises(envoi.InputError, match="cannot share memory with 'inputs_1'"):
            model(x, y)
    for split in (lambda x: x.chunk(2), lambda x: (x[::2], x[1::2])):
        assert_matches(model(*split(ramp(6))), bump(*split(ramp(6))))


def test_strided_inputs_may_interleave_but_not_overlap(device):
    def bump(x, y):
        return x.add_(1) + y

    model = load(export(bump, ramp(3), ramp(3)), device)
    views = [
        lambda grid: grid[1],
        lambda grid: grid[:, 0],
        lambda grid: grid[:, 1],
        lambda grid: grid.diagonal(),
        lambda grid: grid.flatten()[1:6:2],
        lambda grid: grid[2, 2].expand(3),
    ]
    for first, second in itertools.product(views[:-1], views):
        ours, theirs = ramp(9).view(3, 3), ramp(9).view(3, 3)
        if np.shares_memory(first(ours).numpy(), second(ours).numpy()):
            with pytest.raises(envoi.InputError, match="cannot share memory with 'inputs_1'"):
                model(first(ours), second(ours))
        else:
            assert_matches(model(first(ours), second(ours)), bump(first(theirs), second(theirs)))
        assert_matches(ours, theirs)


def test_a_changed_input_may_not_overlap_itself(device):
    model = load(export(lambda x: x.add_(1) * 2, floats(3, 2)), device)
    for x in (ramp(2).expand(3, 2), ramp(4).unfold(0, 2, 1)):
        with pytest.raises(envoi.InputError, match="its elements cannot share memory"):
            model(x)
    tangled = ramp(8).as_strided((3, 2), (2, 3))
    expected = (tangled + 1) * 2
    assert_matches(model(tangled), expected)


@pytest.mark.executorch
def test_the_partitioner_refuses_one_example_for_two_inputs():
    x = floats(3)
    with pytest.raises(envoi.UnsupportedError, match="one tensor as the example for both"):
        Pte(export(torch.sub, x, x))


def test_states_of_one_name_must_start_alike():
    def counter(start):
        return export(Stateful(lambda module, x: module.total.add_(x) * 1, total=start), ramp(2))

    model = load(envoi.export({"a": counter(ramp(2)), "b": counter(ramp(2))}), "cpu")
    assert_matches([model(ramp(2)), model.method("b")(ramp(2))], [ramp(2) * 2, ramp(2) * 3])
    with pytest.raises(envoi.UnsupportedError, match="different values"):
        envoi.export({"a": counter(ramp(2)), "b": counter(-ramp(2))})
