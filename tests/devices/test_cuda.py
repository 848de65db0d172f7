"""What only the cuda device does: tensors that stay on the GPU, streams, its cache and errors."""

import concurrent.futures

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import envoi
from support.running import export, load

pytestmark = pytest.mark.parametrize("device", ["cuda"])

#: About a tenth of a second of the GPU's clock.
LONG_SLEEP = 200_000_000


def steps(x):
    """Enough kernels to be replayed as a graph, of which the first and last touch the ports."""
    return x.softmax(1).cumsum(1).sum(0, keepdim=True) + x.amax(1, keepdim=True) * x


@pytest.fixture(scope="module")
def steps_program():
    return envoi.export(export(steps, torch.zeros(24, 40)))


@pytest.fixture
def model(steps_program, device):
    return load(steps_program, device)


def sample():
    return torch.randn(24, 40, device="cuda")


def gpu_activity(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profile.events()]


def test_cuda_tensors_are_never_copied(model):
    x, y = sample(), sample()
    first = model(x)
    activity = gpu_activity(lambda: model(y))
    assert first.is_cuda
    assert "softmax" in activity
    assert activity.count("cuGraphLaunch") <= 1
    assert not [name for name in activity if "memcpy" in name.lower()]


def test_outputs_outlive_later_calls_and_the_model(steps_program, device):
    model = load(steps_program, device)
    inputs = [sample() for _ in range(8)]
    outputs = [model(x) for x in inputs]
    del model
    assert_close(outputs, [steps(x) for x in inputs])


def test_misaligned_and_strided_inputs(model):
    memory = torch.randn(2000, device="cuda")
    for x in (memory[1:961].view(24, 40), memory[3:963].view(40, 24).T, memory[:960].view(24, 40)):
        assert_close(model(x), steps(x))


def test_work_is_ordered_on_the_callers_stream_without_waiting(model):
    x, late = sample(), sample()
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        model(x).clone()
        torch.cuda._sleep(LONG_SLEEP)
        x.copy_(late)
        result = model(x).clone()
        assert not stream.query()
    stream.synchronize()
    assert_close(result, steps(late))


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(64))

    def forward(self, x):
        return self.total.mul_(2).add_(x) + 0.5


def test_calls_on_different_streams_keep_their_order(device):
    model = load(envoi.export(Counter(), (torch.zeros(64),)), device)
    ones = torch.ones(64, device="cuda")
    threes = ones * 3
    slow, quick = torch.cuda.Stream(), torch.cuda.Stream()
    model(ones)
    torch.cuda.synchronize()
    with torch.cuda.stream(slow):
        torch.cuda._sleep(LONG_SLEEP)
        model(ones)
    with torch.cuda.stream(quick):
        result = model(threes)
    torch.cuda.synchronize()
    assert result.tolist() == [9.5] * 64


def test_calls_from_other_threads(model):
    inputs = [sample() for _ in range(16)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(model, inputs))
    assert_close(outputs, [steps(x) for x in inputs])


def test_a_bad_index_is_an_input_error_and_the_next_call_works(device):
    def look_up(index, table):
        return steps(F.embedding(index, table))

    table, index = sample(), torch.arange(24, device="cuda")
    model = load(export(look_up, index.cpu(), table.cpu()), device)
    with pytest.raises(envoi.InputError, match="out of"):
        model(index + 1, table)
    assert_close(model(index, table), look_up(index, table))


def test_running_out_of_memory_is_a_device_error_and_the_next_call_works(device):
    def outer_sum(x):
        return x[:, None] + x

    small = torch.randn(8, device="cuda")
    model = load(export(outer_sum, small.cpu(), dynamic=({0: torch.export.Dim.DYNAMIC},)), device)
    with pytest.raises(envoi.DeviceError, match="out of memory"):
        model(torch.zeros(2**19, device="cuda"))
    assert_close(model(small), outer_sum(small))


def test_damaged_cache_entries_are_rebuilt(steps_program, device, tmp_path, monkeypatch):
    monkeypatch.setenv("ENVOI_CACHE_DIR", str(tmp_path))
    x = sample()
    load(steps_program, device)(x)
    entries = {file: file.read_bytes() for file in (tmp_path / "cuda").iterdir()}
    assert len(entries) > 2
    for file, contents in entries.items():
        file.write_bytes(contents[:-100] + b"\xff" * 100)
    assert_close(load(steps_program, device)(x), steps(x))
    assert not any(file.read_bytes().endswith(b"\xff" * 100) for file in entries)


def test_a_bad_setting_is_named(model, monkeypatch):
    monkeypatch.setenv("ENVOI_CUDA_CHOICES", "many")
    with pytest.raises(envoi.DeviceError, match=r"ENVOI_CUDA_CHOICES .* 'many'"):
        model(sample())
