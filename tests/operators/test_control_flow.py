"""Branches, loops and recurrent layers."""

import pytest
import torch
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

import envoi
from support.running import assert_matches, export, load, saved_and_loaded
from support.table import Case, floats, ramp, table_test


def branch(x, y):
    return torch.cond(
        x.sum() > 0, lambda x, y: (x + y, y * 2), lambda x, y: (x.cos(), y - 1), (x, y)
    )


def branch_on_a_size(x):
    return torch.cond(x.shape[0] > 3, lambda x: x * 2, lambda x: x.flip(0), (x,))


def branches_of_two_sizes(x):
    return torch.cond(x[0] > 0, lambda x: x[:2] * 1, lambda x: x * 2, (x,)) + 1


def halve_until_small(x, limit):
    count = torch.zeros((), dtype=torch.int64)
    return while_loop(lambda n, x: x.abs().max() > limit, lambda n, x: (n + 1, x / 2), (count, x))


def decay(first, rows):
    return scan(lambda total, row: (total * 0.5 + row, total.sum() * row), first, rows)


test_control_flow = table_test(
    Case("cond", branch, ramp(3), floats(3), also=[(-ramp(3), floats(3))]),
    Case("cond_on_a_size", branch_on_a_size, ramp(5), also=[(ramp(2),)]),
    Case("cond_with_two_sizes", branches_of_two_sizes, ramp(4) + 1, also=[(ramp(4),)]),
    Case(
        "while_loop",
        halve_until_small,
        floats(4) * 50,
        torch.tensor(1.0),
        also=[(floats(4), torch.tensor(99.0))],
    ),
    Case(
        "map",
        lambda rows, y: map_rows(lambda row, y: row.softmax(0) @ y, rows, y),
        floats(3, 4),
        floats(4, 2),
    ),
    Case("scan", decay, floats(2), floats(4, 2), also=[(floats(2), floats(7, 2))]),
)


def test_a_branch_checks_its_indices_only_when_taken(device):
    def lookup(x, index, use):
        return torch.cond(use, lambda x, index: x[index], lambda x, index: x[:1] * 2, (x, index))

    x, outside = ramp(3), torch.tensor([3])
    model = load(export(lookup, x, torch.tensor([1]), torch.tensor(True)), device)
    assert_matches(model(x, outside, torch.tensor(False)), x[:1] * 2)
    with pytest.raises(envoi.InputError, match="out of range"):
        model(x, outside, torch.tensor(True))


LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
    "lstm_with_projection": lambda: nn.LSTM(3, 4, proj_size=2, bias=False),
    "gru": lambda: nn.GRU(3, 4, 2, bidirectional=True),
    "rnn": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


@pytest.fixture(scope="module", params=[*((name, 3) for name in LAYERS), ("rnn", 50)], ids=str)
def recurrent(request):
    """A short sequence is written out step by step, and a long one is a loop."""
    name, steps = request.param
    torch.manual_seed(0)
    layer, x = LAYERS[name]().eval().requires_grad_(False), floats(steps, 2, 3)
    return envoi.export(layer, (x,)), x, layer(x)


def test_recurrent_layers(recurrent, device):
    program, x, expected = recurrent
    assert_matches(load(program, device)(x), expected)


def sequences(layer, steps, batch):
    return floats(batch, steps, 3) if layer.batch_first else floats(steps, batch, 3)


@pytest.fixture(scope="module", params=LAYERS)
def any_length(request):
    torch.manual_seed(0)
    layer = LAYERS[request.param]().eval()
    shapes = ({0: Dim("first"), 1: Dim("second")},)
    return layer, envoi.export(layer, (sequences(layer, 5, 2),), dynamic_shapes=shapes)


def test_recurrent_layers_of_any_length_and_batch(any_length, device):
    layer, program = any_length
    model = load(program, device)
    for steps, batch in [(5, 2), (1, 1), (60, 3), (2, 0)]:
        x = sequences(layer, steps, batch)
        assert_matches(model(x), layer(x))
    with pytest.raises(envoi.InputError, match="at least one step"):
        model(sequences(layer, 0, 2))


def test_an_lstm_goes_on_from_its_last_state(device):
    layer = nn.LSTM(3, 4, 2, proj_size=2).eval()
    x, state = floats(7, 3), (floats(2, 2), floats(2, 4))
    shapes = ({0: Dim("steps")}, (None, None))
    model = load(envoi.export(layer, (x, state), dynamic_shapes=shapes), device)
    first, middle = model(x[:6], state)
    second, last = model(x[6:], middle)
    assert_matches((torch.cat([first, second]), last), layer(x, state))


def test_a_branch_writes_through_a_view_in_a_saved_program():
    def bump(x):
        x = x.clone()
        x[0].add_(1)
        return x

    exported = export(lambda x: torch.cond(x.sum() > 0, bump, torch.neg, (x,)), ramp(2, 2))
    assert_matches(load(saved_and_loaded(exported), "cpu")(ramp(2, 2)), bump(ramp(2, 2)))
