"""A model's Python may branch on a dynamic size of 0 or 1, which torch traces as at least 2."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import envoi
from support.running import Function, Stateful, assert_matches, copies, load
from support.table import floats

BATCH = {0: Dim("batch", max=8)}


def exported(module, *inputs, dynamic=(BATCH,)):
    module = module if isinstance(module, nn.Module) else Function(module)
    return envoi.export(module, inputs, dynamic_shapes=(dynamic,))


def centered(x):
    return x - x.mean(0) if x.shape[0] > 1 else x


@pytest.mark.parametrize("size", [Dim("batch", min=1, max=8), Dim.AUTO], ids=["named", "auto"])
def test_a_batch_of_one_takes_its_own_branch(size, device, tmp_path):
    exported(centered, floats(3, 2), dynamic=({0: size},)).save(tmp_path / "model.envoi")
    model = envoi.load(tmp_path / "model.envoi", device)
    for x in (floats(1, 2), floats(2, 2), floats(5, 2)):
        assert_matches(model(x), centered(x))


FACTORS = {
    "three_ways": lambda x: 1 if x.shape[0] == 1 else 2 if x.shape[0] == 0 else 3,
    "truth": lambda x: 1 if x.numel() else 2,
    "whole_shape": lambda x: 1 if x.shape == (1, 2) else 2,
    "larger": lambda x: 1 / max(x.shape[0], 1),
    "smaller": lambda x: min(2, x.shape[0]),
    "distance": lambda x: abs(x.shape[0] - 1),
    "computed": lambda x: 1 if torch.cat([x, x]).shape[0] > 2 else 2,
    "literal": lambda x: torch.tensor([1.0, 2] if x.shape[0] > 1 else [3.0, 4]),
    "as_a_number": lambda x: int(x.shape[0] > 0),
}


@pytest.mark.parametrize("name", FACTORS)
def test_ways_to_ask(name):
    def scaled(x):
        return (x.sum(0) + 1) * FACTORS[name](x)

    model = load(exported(scaled, floats(3, 2)), "cpu")
    for x in (floats(size, 2) for size in (0, 1, 2, 4)):
        assert_matches(model(x), scaled(x))


def test_several_axes_and_results_of_other_sizes(device):
    def pairs(x, y):
        x = x.repeat(3) if x.shape[0] == 1 else x
        return x[:, None] * (y - y.mean() if y.shape[0] > 1 else y)

    axes = ({0: Dim("rows", min=1)}, {0: Dim("columns", min=1)})
    model = load(exported(pairs, floats(4), floats(5), dynamic=axes), device)
    for rows, columns in ((1, 1), (1, 3), (2, 1), (2, 3)):
        x, y = floats(rows), floats(columns)
        assert_matches(model(x, y), pairs(x, y))


def test_only_one_branch_changes_the_state_and_the_input(device):
    def step(module, x):
        if x.shape[0] == 1:
            module.total.add_(x.mul_(2)[0])
        return module.total + x

    module = Stateful(step, total=torch.zeros(2))
    model = load(exported(copy.deepcopy(module), floats(3, 2)), device)
    for size in (1, 3, 1, 0, 2):
        ours, theirs = copies([floats(size, 2)] * 2)
        assert_matches([model(ours), ours], [module(theirs), theirs])


def at_least_two(x):
    if x.shape[0] < 2:
        raise ValueError("one row has no variance")
    return x.var(0)


REFUSED = {
    "raises": (at_least_two, r"test_small_sizes.py:\d+ takes another.*one row has no variance"),
    "other_rank": (lambda x: x[0] if x.shape[0] == 1 else x, "numbers of axes"),
    "random": (lambda x: x + torch.rand(2) if x.shape[0] == 1 else x + 1, "random numbers"),
    "slice": (lambda x: x * x[:2].shape[0], "gives a length of 2"),
    "with_data": (lambda x: x + (1 if x[x > 9].shape[0] + x.shape[0] > 1 else 2), "other sizes"),
    "in_cond": (
        lambda x: torch.cond(x.sum() < 99, lambda x: centered(x) + 1, torch.neg, (x,)),
        "other sizes",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_branch_that_cannot_be_exported_is_refused_in_the_call(name):
    function, message = REFUSED[name]
    model = load(exported(function, floats(3, 2)), "cpu")
    with pytest.raises(envoi.InputError, match=message):
        model(floats(1, 2))
    x = floats(2, 2)
    assert_matches(model(x), function(x))


def test_branches_that_change_nothing_cost_nothing(device):
    """As transformers' do. A branch or a check would make each call wait for the GPU."""

    def positions(x):
        length, table = x.shape[1], torch.arange(9.0)
        assert 0 <= length <= 9
        offsets = table[:length][None]
        if x.shape[0] != offsets.shape[0]:
            offsets = offsets.expand(x.shape[0], -1)
        is_causal = length > 1 and length != 1 and x is None
        return x + offsets + is_causal

    axes = {0: Dim("batch", min=1), 1: Dim("length", min=1, max=9)}
    program = exported(positions, floats(2, 3), dynamic=(axes,))
    assert "branch" not in str(program)
    assert "check" not in str(program)
    for x in (floats(1, 1), floats(1, 9), floats(3, 1)):
        assert_matches(load(program, device)(x), positions(x))


def test_a_transformer_runs_at_size_one(device):
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval().requires_grad_(False)
    axes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    model = load(exported(Function(layer), floats(2, 3, 4), dynamic=(axes,)), device)
    for x in (floats(1, 1, 4), floats(1, 5, 4)):
        assert_matches(model(x), layer(x))


@pytest.mark.executorch
def test_a_pte_of_a_module_that_envoi_traced_is_refused():
    """The command line makes its .pte files so."""
    from envoi._lowering.tracing import trace
    from support.running import Pte

    with pytest.raises(envoi.UnsupportedError, match="another branch for small sizes"):
        Pte(trace(Function(centered), (floats(3, 2),), None, ((BATCH,),)))
