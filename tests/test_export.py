"""What `envoi.export` makes of a module's inputs, outputs, weights and buffers."""

import collections
import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim

import envoi
from support.running import Function, Stateful, assert_matches, export, load, saved_and_loaded
from support.table import floats, ramp
from support.unlowerable import Unlowerable

Pair = collections.namedtuple("Pair", "first second")


class Nested(nn.Module):
    def forward(self, x, parts, *, scale, mode):
        y = x * scale + parts["a"][0] - parts["a"][1]
        return {"pair": Pair(y, y), "same": x, "count": 3, "nothing": None, "mode": mode}


def test_nesting_keywords_and_constants(device):
    args, kwargs = (floats(3), {"a": [floats(3), floats(1)]}), {"scale": floats(), "mode": "fast"}
    actual = load(envoi.export(Nested(), args, kwargs), device)(*args, **kwargs)
    expected = Nested()(*args, **kwargs)
    assert_matches([actual["pair"].second, actual["same"]], [expected["pair"].second, args[0]])
    assert (actual["count"], actual["nothing"], actual["mode"]) == (3, None, "fast")


def test_integers_in_and_out(device):
    def first_rows(x, count):
        return x[:count] * count, x.shape[0] + count

    exported = export(first_rows, ramp(9, 2), 3, dynamic=({0: Dim.AUTO}, Dim.DYNAMIC))
    model = load(exported, device)
    for rows, count in ((9, 3), (12, 5)):
        assert_matches(model(ramp(rows, 2), count), first_rows(ramp(rows, 2), count))


def test_declared_bounds_are_checked(device):
    pairs = Dim("pairs", min=3, max=6)
    model = load(export(lambda x: x[::2] + x[1::2], ramp(8), dynamic=({0: 2 * pairs},)), device)
    assert_matches(model(ramp(12)), ramp(6) * 4 + 1)
    for length in (4, 7, 14):
        with pytest.raises(envoi.InputError):
            model(ramp(length))


def test_a_lower_bound_holds_only_if_it_was_declared(device):
    for axis in (Dim("rows"), Dim("rows", min=1), Dim.AUTO):
        assert_matches(
            load(export(torch.neg, ramp(4), dynamic=({0: axis},)), device)(ramp(1)), -ramp(1)
        )
    decomposed = export(torch.neg, ramp(4), dynamic=({0: Dim("rows")},)).run_decompositions()
    assert_matches(load(decomposed, device)(ramp(1)), -ramp(1))
    model = load(export(torch.neg, ramp(4), dynamic=({0: Dim("rows", min=2)},)), device)
    with pytest.raises(envoi.InputError, match="rows must be at least 2"):
        model(ramp(1))


def test_assertions_in_the_model_are_checked(device):
    def doubled(x):
        torch._assert_async(x.min() >= 0, "negative input")
        return x * 2

    model = load(export(doubled, ramp(3)), device)
    assert_matches(model(ramp(3)), ramp(3) * 2)
    with pytest.raises(envoi.InputError, match="negative input"):
        model(-ramp(3))


def test_tied_weights_are_stored_once(tmp_path, device):
    module = nn.Sequential(nn.Embedding(512, 64), nn.Linear(64, 512, bias=False))
    module[1].weight = module[0].weight
    tokens, path = torch.tensor([3, 500]), tmp_path / "tied.envoi"
    program = envoi.export(module, (tokens,))
    program.save(path)
    assert path.stat().st_size < 1.5 * module[0].weight.nbytes
    torch.testing.assert_close(load(program, device)(tokens), module(tokens), rtol=1e-5, atol=1e-4)


def test_channels_last_weights(device):
    module, x = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last), floats(1, 3, 5, 5)
    assert_matches(load(export(module, x), device)(x), module(x))


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", ramp(2, 4, 3))
        self.register_buffer("position", torch.tensor([1]), persistent=False)

    def forward(self, x):
        self.rows.index_copy_(1, self.position % 4, x)
        self.rows[0, 0] += 1
        self.position += 1
        return self.rows.sum(1)


@pytest.mark.parametrize(
    "prepare",
    [lambda exported: exported, lambda exported: exported.run_decompositions(), saved_and_loaded],
    ids=["as_exported", "core_aten", "saved"],
)
def test_buffers_are_state(prepare, device):
    model = load(prepare(torch.export.export(Cache(), (floats(2, 1, 3),))), device)
    for _ in range(2):
        reference = Cache()
        for x in floats(5, 2, 1, 3):
            assert_matches(model(x), reference(x))
        model.reset()


def test_methods_share_state_and_weights(device):
    cache, linear = Cache(), nn.Linear(3, 4096).requires_grad_(False)

    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.cache, self.linear = cache, linear

        def forward(self, scale):
            return self.linear(self.cache.rows * scale)

    x, scale = floats(2, 1, 3), floats()
    methods = {
        "write": torch.export.export(cache, (x,)),
        "read": torch.export.export(Reader(), (scale,)),
        "project": torch.export.export(linear, (x,)),
    }
    program = envoi.export(methods)
    assert len(pickle.dumps(program)) < 1.5 * (linear.weight.nbytes + linear.bias.nbytes)
    model = load(program, device)
    for _ in range(2):
        assert_matches(model.method("read")(scale), Reader()(scale))
        assert_matches(model(x), cache(x))
    with pytest.raises(envoi.InputError, match="missing"):
        model.method("missing")


@pytest.mark.parametrize("axis", [0, 1])
def test_buffers_may_be_separate_parts_of_one_tensor(axis, device):
    def step(module, x):
        head = module.values[:2]
        _, both = torch.broadcast_tensors(module.keys, module.values)
        module.values.add_(x)
        module.values[1:3] += x[:2]
        module.keys[1:3] -= x[2:]
        return head * 1, both * 1, module.keys + module.values

    def cache():
        keys, values = ramp(4, 4).unbind(axis)[:2]
        return Stateful(step, keys=keys, values=values)

    model, reference = load(export(cache(), floats(4)), device), cache()
    for x in floats(2, 4):
        assert_matches(model(x), reference(x))


@pytest.mark.parametrize("rows", [(0, 1), (0, 0)], ids=["neighbours", "same"])
def test_example_inputs_may_share_memory(rows, device):
    def step(x, y):
        square = y.view(2, 2)
        y.add_(10)
        y[1:3] = 7
        return square + x.sum()

    examples = ramp(2, 4).unbind()
    model = load(envoi.export(Function(step), tuple(examples[row] for row in rows)), device)
    assert_matches(model(-ramp(4), ramp(4)), step(-ramp(4), ramp(4)))


def test_a_changed_buffer_may_not_overlap_another():
    grid, x = ramp(2, 2), floats(2, 2)
    buffers = {"grid": grid, "flat": grid.view(-1)}
    write = export(Stateful(lambda module, x: module.grid.add_(x) * 1, **buffers), x)
    read = export(Stateful(lambda module, x: module.flat * 1, **buffers), x)
    both = export(Stateful(lambda module, x: module.grid.add_(x)[0, 0] * module.flat, **buffers), x)
    assert_matches(load(write, "cpu")(x), grid + x)
    for methods in (both, {"write": write, "read": read}):
        with pytest.raises(envoi.UnsupportedError, match=r"grid, which shares memory with .*flat"):
            envoi.export(methods)


def test_running_statistics_are_state(device):
    module, batches = nn.BatchNorm1d(3).requires_grad_(False), floats(3, 4, 3)

    class Observed(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = module

        def forward(self, x):
            return self.norm(x) + self.norm.running_var * self.norm.running_mean

    model = load(envoi.export(Observed(), (batches[0],)), device)
    for x in batches:
        assert_matches(model(x), Observed()(x))


def test_random_numbers(device):
    def draws(x):
        return (
            torch.rand_like(x),
            torch.randn(x.shape),
            torch.randperm(50),
            torch.dropout(x, 0.25, True),
        )

    def model_for(seed):
        exported = export(draws, torch.ones(20000))
        torch.manual_seed(seed)
        return load(exported, device)

    x, model = torch.ones(20000), model_for(1)
    uniform, normal, order, dropped = first = model(x)
    quantiles = torch.linspace(0.05, 0.95, 19)
    torch.testing.assert_close(uniform.quantile(quantiles), quantiles, rtol=0, atol=0.02)
    torch.testing.assert_close(
        torch.special.ndtr(normal).quantile(quantiles), quantiles, rtol=0, atol=0.02
    )
    assert sorted(order.tolist()) == list(range(50)) != order.tolist()
    assert dropped.unique().tolist() == pytest.approx([0, 4 / 3])
    assert dropped.mean() == pytest.approx(1, abs=0.02)

    assert not torch.equal(model(x)[0], uniform)
    assert not torch.equal(model_for(2)(x)[0], uniform)
    model.reset()
    assert_matches(model(x), first, exact=True)
    assert_matches(model_for(1)(x), first, exact=True)


def test_one_error_lists_every_unsupported_node():
    with pytest.raises(envoi.UnsupportedError) as raised:
        envoi.export(Unlowerable(), (floats(1, 2, 3, 4),))
    assert str(raised.value).count(f"{Unlowerable.OPERATOR}: Envoi has no lowering") == 2
    for line in Unlowerable.LINES:
        assert line in str(raised.value)


def test_an_argument_that_no_handler_takes_is_refused():
    exported = export(torch.rand_like, floats(2))
    (node,) = exported.graph.find_nodes(op="call_function", target=torch.ops.aten.rand_like.default)
    node.target = torch.ops.aten.bernoulli.default
    node.kwargs = {"generator": torch.Generator()}
    with pytest.raises(envoi.UnsupportedError, match="the argument generator="):
        envoi.export(exported)


def test_multinomial_follows_its_weights(device):
    def draws(weights):
        return weights.multinomial(4000, replacement=True), weights.multinomial(3)

    weights = torch.tensor([0.5, 0, 0.125, 0.375])
    many, distinct = load(export(draws, weights), device)(weights)
    torch.testing.assert_close(many.bincount() / 4000, weights, rtol=0.2, atol=0)
    assert sorted(distinct.tolist()) == [0, 2, 3]


@pytest.mark.parametrize(
    "arguments",
    [(nn.ReLU(),), (torch.relu, (floats(1),)), ({},)],
    ids=["no_inputs", "function", "empty"],
)
def test_wrong_arguments(arguments):
    with pytest.raises(envoi.InputError, match="export"):
        envoi.export(*arguments)
