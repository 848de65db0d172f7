"""The C++ backend, in ExecuTorch's stock runtime."""

import functools

import pytest
import torch
from torch.testing import assert_close

import envoi
from support.running import Pte, export

pytestmark = pytest.mark.executorch


def load_method(pte):
    from executorch.runtime import Runtime

    return Runtime.get().load_program(pte).load_method("forward")


def execute(method, inputs, device):
    from envoi.executorch._runtime import take_delegate_calls

    take_delegate_calls()
    outputs = method.execute(inputs)
    assert take_delegate_calls() == {device: 1}
    return outputs


@pytest.fixture(scope="module")
def stem_pte(stem):
    """For the device that ENVOI_DEVICE names when it is loaded."""

    @functools.cache
    def exported_as(memory_format=torch.contiguous_format):
        return Pte(export(stem, torch.zeros(2, 3, 6, 6).to(memory_format=memory_format))).buffer

    return exported_as


@pytest.fixture(autouse=True)
def choose_device(request, monkeypatch):
    if "device" in request.fixturenames:
        monkeypatch.setenv("ENVOI_DEVICE", request.getfixturevalue("device"))


@pytest.mark.parametrize("exported_as", [torch.contiguous_format, torch.channels_last], ids=str)
def test_any_strides(device, stem, stem_pte, image, lay_out, exported_as):
    (result,) = execute(load_method(stem_pte(exported_as)), [lay_out(image)], device)
    assert_close(result, stem(lay_out(image)))


def test_an_example_input_with_permuted_axes(device):
    def function(x):
        return x * 2, x.cumsum(1)

    permuted = torch.randn(4, 2, 3).permute(1, 2, 0)
    method = load_method(Pte(export(function, permuted)).buffer)
    for x in (permuted, permuted.contiguous()):
        assert_close(execute(method, [x], device), function(x))


def test_a_pte_file_is_checked_too(device, stem, stem_pte, image, tmp_path):
    (tmp_path / "stem.pte").write_bytes(stem_pte())
    inputs = [image.contiguous(memory_format=torch.channels_last)]
    assert_close(execute(load_method(tmp_path / "stem.pte"), inputs, device), [stem(image)])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([torch.zeros(2, 3, 6, 7)], r"input 0 .*\[2, 3, 6, 6\].*\[2, 3, 6, 7\]"),
        ([torch.zeros(3, 6, 6)], r"input 0 .*\[2, 3, 6, 6\].*\[3, 6, 6\]"),
        ([torch.zeros(2, 3, 6, 6).double()], r"input 0 .*float32.*float64"),
        ([], "takes 1 input, but got 0"),
        ([torch.zeros(2, 3, 6, 6)] * 2, "takes 1 input, but got 2"),
        ([1.5], "input 0 must be a tensor"),
    ],
)
def test_wrong_input(device, stem, stem_pte, image, inputs, message):
    method = load_method(stem_pte())
    with pytest.raises(envoi.InputError, match=message) as raised:
        method.execute(inputs)
    assert isinstance(raised.value, RuntimeError)
    assert_close(execute(method, [image], device), [stem(image)])


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 3).requires_grad_(False)

    def forward(self, ids):
        return self.table(ids).flatten()


@pytest.fixture(scope="module")
def lookup():
    module, shapes = Lookup(), ({0: torch.export.Dim("length", max=8)},)
    return module, Pte(export(module, torch.zeros(4, 2, dtype=torch.int64), dynamic=shapes)).buffer


def test_dynamic_outputs_are_resized(device, lookup):
    module, pte = lookup
    method = load_method(pte)
    for length in (8, 2, 5):
        ids = torch.arange(length * 2).view(length, 2) % 5
        assert_close(execute(method, [ids], device), [module(ids)])


def test_the_delegates_own_errors_reach_the_caller(device, lookup, capfd):
    module, pte = lookup
    method = load_method(pte)
    with pytest.raises(envoi.InputError, match="index"):
        method.execute([torch.full((3, 2), 5)])
    assert "EnvoiBackend: " in capfd.readouterr().err
    # ExecuTorch checks only the number of elements of a dynamic input.
    with pytest.raises(envoi.InputError, match=r"2.*3"):
        method.execute([torch.zeros(4, 3, dtype=torch.int64)])
    ids = torch.ones(3, 2, dtype=torch.int64)
    assert_close(execute(method, [ids], device), [module(ids)])


def test_the_stored_device_wins_over_the_environment(stem, image, monkeypatch):
    from executorch.exir import to_edge_transform_and_lower

    from envoi.executorch import EnvoiPartitioner

    monkeypatch.setenv("ENVOI_DEVICE", "cpu")
    edge = to_edge_transform_and_lower(export(stem, image), partitioner=[EnvoiPartitioner("cuda")])
    pte = edge.to_executorch().buffer
    if "cuda" in envoi.devices():
        assert_close(execute(load_method(pte), [image], "cuda"), [stem(image)])
    else:
        with pytest.raises(envoi.DeviceError, match="the cuda device is not available"):
            load_method(pte)


def test_an_unknown_device(stem_pte, monkeypatch):
    monkeypatch.setenv("ENVOI_DEVICE", "tpu")
    with pytest.raises(envoi.DeviceError, match="unknown device 'tpu'"):
        load_method(stem_pte())


class Accumulate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += x
        return x.mul_(2) + self.total


def test_mutated_inputs_and_buffers(device):
    module = Accumulate()
    method = load_method(Pte(export(Accumulate(), torch.ones(3))).buffer)
    for x in torch.randn(3, 3):
        outputs = execute(method, [x.clone()], device)
        expected = module(x)
        assert_close(outputs, [x, expected])


def test_a_truncated_pte(stem_pte, tmp_path):
    whole = stem_pte()
    for length in (64, len(whole) // 2, len(whole) - 1):
        (tmp_path / "cut.pte").write_bytes(whole[:length])
        for source in (whole[:length], tmp_path / "cut.pte"):
            with pytest.raises(envoi.FormatError, match=f"truncated: {length} of {len(whole)}"):
                load_method(source)


def test_a_damaged_delegate(stem_pte):
    with pytest.raises(envoi.FormatError, match="not an Envoi program"):
        load_method(stem_pte().replace(b"ENVO", b"????"))


def test_other_programs_are_left_alone(stem, image):
    from executorch import runtime
    from executorch.exir import to_edge

    import envoi.executorch  # noqa: F401

    # The stock method reads these bytes without holding on to them.
    pte = to_edge(torch.export.export(stem, (image,))).to_executorch().buffer
    method = load_method(pte)
    assert type(method) is runtime.Method
    assert_close(method.execute([image]), [stem(image)])
