"""What the methods of one loaded .pte have in common: weights, and the buffers that are named."""

import copy
import gc
from pathlib import Path

import pytest
import torch
from torch import nn

import envoi
from support.running import assert_matches, export

pytestmark = pytest.mark.executorch


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(32, 32).requires_grad_(False)
        self.register_buffer("total", torch.arange(32.0))
        self.register_buffer("calls", torch.zeros(1))

    def add(self, x):
        self.calls += 1
        self.total += self.layer(x)
        return self.calls.clone()

    def read(self, x):
        self.calls += 1
        return self.layer(self.total * x) + self.calls

    def put(self, x):
        self.total.copy_(x)
        return x + 1

    def peek(self, x):
        return self.total, x + 1


class Method(nn.Module):
    def __init__(self, tally, name):
        super().__init__()
        self.tally, self.name = tally, name

    def forward(self, x):
        return getattr(self.tally, self.name)(x)


def lower(programs, **options):
    from executorch.exir import to_edge_transform_and_lower

    from envoi.executorch import EnvoiPartitioner

    return to_edge_transform_and_lower(programs, partitioner=[EnvoiPartitioner(**options)])


def methods_of(tally, *names):
    return {name: torch.export.export(Method(tally, name), (torch.ones(32),)) for name in names}


def load(source, **options):
    from executorch.runtime import Runtime

    return Runtime.get().load_program(source, **options)


class Oracle:
    """PyTorch's methods, each on a copy of the module. They have only `shared` in common."""

    def __init__(self, shared=("total",)):
        self.copies = {name: Tally() for name in ("add", "read", "put")}
        for tally in self.copies.values():
            for name in shared:
                setattr(tally, name, getattr(self.copies["add"], name))

    def check(self, method, name):
        x = torch.randn(32)
        expected = getattr(self.copies[name], name)(x)
        torch.testing.assert_close(method.execute([x]), [expected], rtol=1e-5, atol=1e-4)


@pytest.fixture(scope="module")
def contents():
    programs = methods_of(Tally(), "add", "read", "put")
    return lower(programs, shared_buffers=["tally.total"]).to_executorch().buffer


def test_methods_share_the_named_buffer_and_loaded_copies_do_not(contents, device, monkeypatch):
    monkeypatch.setenv("ENVOI_DEVICE", device)
    # From the very same bytes. Each method is loaded when it is first called.
    copies = [(load(contents), Oracle()) for _ in range(2)]
    for name in ("add", "read", "add", "read", "put", "read", "add", "read"):
        for program, oracle in copies:
            oracle.check(program.load_method(name), name)


def test_state_outlives_the_method_that_wrote_it(contents):
    program, oracle = load(contents)._program, Oracle()
    add, read = (program.load_method(name) for name in ("add", "read"))
    x = torch.randn(32)
    add([x])
    oracle.copies["add"].add(x)
    del add
    gc.collect()
    # Its own buffer starts anew, and loading frees what is left of the first.
    assert_matches(program.load_method("add")([x]), torch.ones(1))
    oracle.copies["add"].add(x)
    assert_matches(read([x]), oracle.copies["read"].read(x))


def test_what_would_split_or_mix_the_state_is_refused(contents, monkeypatch):
    from envoi.executorch._runtime import _backend

    monkeypatch.setenv("ENVOI_DEVICE", "cpu")
    program = load(contents)
    program.load_method("add")
    with pytest.raises(RuntimeError):
        program._program.load_method("add")
    assert b"is loaded already" in _backend().envoi_take_error()

    ptd = Path(__file__).parent / "fixtures" / "format3" / "external.ptd"
    with pytest.raises(envoi.UnsupportedError, match=r"'add' shares its state.*\.ptd"):
        load(contents, data_path=ptd).load_method("add")


@pytest.mark.parametrize("device", ["mlx", "cuda"])
def test_state_is_on_one_device(contents, device, monkeypatch):
    program = load(contents)
    monkeypatch.setenv("ENVOI_DEVICE", "cpu")
    program.load_method("add")
    monkeypatch.setenv("ENVOI_DEVICE", device)
    with pytest.raises(envoi.DeviceError, match=r"tally\.total, which is on cpu"):
        program.load_method("read")


def test_no_buffer_is_shared_unless_it_is_named():
    program = load(lower(methods_of(Tally(), "add", "read")).to_executorch().buffer)
    oracle = Oracle(shared=())
    for name in ("add", "read", "add", "read"):
        oracle.check(program.load_method(name), name)


@pytest.mark.slow
def test_a_buffer_that_cannot_be_shared_is_named():
    with pytest.raises(envoi.InputError, match="list of the buffers' names"):
        lower({}, shared_buffers="tally.total")
    with pytest.raises(envoi.InputError, match="'total', but fewer than two methods"):
        lower(methods_of(Tally(), "add", "read"), shared_buffers=["total"])
    with pytest.raises(envoi.UnsupportedError, match=r"tally\.total can be shared only if"):
        lower(methods_of(Tally(), "add", "peek"), shared_buffers=["tally.total"])
    other = copy.deepcopy(Tally())
    other.total += 1
    with pytest.raises(envoi.InputError, match="another dtype, shape or first value"):
        lower(
            methods_of(Tally(), "add") | methods_of(other, "read"), shared_buffers=["tally.total"]
        )


def anonymous_bytes():
    gc.collect()
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it reads Linux's counters")
def test_the_device_holds_a_weight_once(monkeypatch):
    """One weight is packed as it is stored, and two are merged first."""
    monkeypatch.setenv("ENVOI_DEVICE", "cpu")
    gate, up, down = (nn.Linear(1536, 1536).requires_grad_(False) for _ in range(3))

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([gate, up, down])

        def forward(self, x):
            return down(gate(x).sigmoid() * up(x))

    inputs = {"long": torch.randn(24, 1536), "short": torch.randn(16, 1536)}
    programs = {name: export(Block(), x) for name, x in inputs.items()}
    program, growth = load(lower(programs).to_executorch().buffer), []
    for name, x in inputs.items():
        expected, before = Block()(x), anonymous_bytes()
        results = program.load_method(name).execute([x])
        growth.append((anonymous_bytes() - before) / gate.weight.nbytes)
        assert_matches(results, expected)
    assert growth[0] > 2.5
    assert growth[1] < 0.5
