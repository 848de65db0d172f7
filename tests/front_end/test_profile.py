"""Times for each kernel: in Python, as a trace, and in ExecuTorch's ETDump."""

import itertools
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import envoi
from support.running import Pte, Stateful, assert_matches, export, load


@pytest.fixture(scope="module")
def layers():
    torch.manual_seed(0)
    nn = torch.nn
    module = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4), nn.Softmax(1))
    x = torch.randn(3, 8)
    return torch.export.export(module, (x,)), x, module(x).detach()


def slices_of(profile, path):
    profile.save(path)
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]


def assert_in_a_row(slices):
    for first, second in itertools.pairwise(slices):
        assert first["ts"] + first["dur"] <= second["ts"] + 1e-6


def test_each_kernel_of_each_call_is_timed(layers, device, tmp_path):
    exported, x, expected = layers
    model = load(exported, device)
    model(x)
    start = time.perf_counter()
    with model.profile() as profile:
        for _ in range(3):
            assert_matches(model(x), expected)
    elapsed = time.perf_counter() - start
    assert_matches(model(x.clone()), expected)

    names = model._core.describe_last_run().splitlines()
    assert [kernel.name for kernel in profile.kernels] == names
    assert sum("matmul" in name for name in names) == 2
    assert {(k.method, len(k.seconds)) for k in profile.kernels} == {("forward", 3)}
    assert 0 < sum(sum(kernel.seconds) for kernel in profile.kernels) < elapsed
    assert all(name in str(profile) for name in names)
    assert f"3 calls on {device}" in str(profile)

    slices = slices_of(profile, tmp_path / "trace.json")
    assert [event["name"] for event in slices] == ["forward", *names] * 3
    call, *kernels = slices[: len(names) + 1]
    assert_in_a_row([{**call, "dur": 0}, *kernels, {"ts": call["ts"] + call["dur"]}])


def test_a_timed_call_keeps_state_and_checks(device):
    def count(module, index):
        return module.total.add_(module.table[index]).clone()

    module = Stateful(count, total=torch.zeros(2), table=torch.tensor([1.0, 10.0]))
    index = torch.tensor([0, 1])
    model = load(torch.export.export(module, (index,)), device)
    with model.profile() as profile:
        model(index)
        with pytest.raises(envoi.InputError, match="out of"):
            model(index + 5)
        with pytest.raises(RuntimeError, match="already"), model.profile():
            pass
        assert model(index).tolist() == [2, 20]
    assert model(index).tolist() == [3, 30]
    assert {len(kernel.seconds) for kernel in profile.kernels} == {2}


def test_calls_from_threads_nest_on_their_tracks(layers, tmp_path):
    exported, x, _ = layers
    model = load(exported, "cpu")
    with model.profile() as profile, ThreadPoolExecutor(4) as pool:
        list(pool.map(model, [x] * 200))
    calls = [event for event in slices_of(profile, tmp_path / "t.json") if event["cat"] == "call"]
    assert len(calls) == 200
    for track in {call["tid"] for call in calls}:
        assert_in_a_row([call for call in calls if call["tid"] == track])


def test_methods_share_a_profile_and_their_names_stay_plain(tmp_path):
    name, x = 'next"},\x1b[2J\n', torch.ones(2)
    program = envoi.export({"first": export(torch.sin, x), name: export(torch.cos, x)})
    model = load(program, "cpu")
    other = model.method(name)
    with model.profile() as profile:
        other(model(x))
    assert [kernel.method for kernel in profile.kernels] == ["first", name]
    shown = 'next"},\\x1b[2J\\n'
    assert shown in str(profile)
    assert slices_of(profile, tmp_path / "trace.json")[2]["name"] == shown


@pytest.mark.executorch
def test_etdump_gets_each_kernel(layers, device, tmp_path, monkeypatch):
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc
    from executorch.runtime import Runtime

    exported, x, expected = layers
    model = load(exported, device)
    model(x)
    monkeypatch.setenv("ENVOI_DEVICE", device)
    program = Runtime.get().load_program(Pte(exported).buffer, enable_etdump=True)
    assert_matches(program.load_method("forward").execute([x]), expected)
    program.write_etdump_result_to_file(str(tmp_path / "etdump"), str(tmp_path / "debug"))

    run = deserialize_from_etdump_flatcc((tmp_path / "etdump").read_bytes()).run_data[-1]
    events = [event.profile_event for event in run.events if event.profile_event]
    (call,) = (event for event in events if event.name == "DELEGATE_CALL")
    ours = [event for event in events if event.delegate_debug_id_str]
    kernels = [re.sub(r" \[node \d+\]$", "", event.delegate_debug_id_str) for event in ours]
    names = model._core.describe_last_run().splitlines()
    assert [kernel for kernel in kernels if not kernel.endswith(": fused")] == [
        f"{position}: {name}" for position, name in enumerate(names)
    ]
    times = [time for event in ours for time in (event.start_time, event.end_time)]
    assert [call.start_time, *times, call.end_time] == sorted(
        [call.start_time, *times, call.end_time]
    )
