"""Threads, forks and long runs. tests/cpp/threads_test.cpp has what ThreadSanitizer checks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import envoi

FOLDER = Path(__file__).parent
FIXTURES = FOLDER.parent / "fixtures" / "format1"
reads_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run_scenario(name, device):
    paths = os.pathsep.join([str(Path(envoi.__file__).parents[1]), str(FOLDER.parent)])
    environment = os.environ | {"PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, FOLDER / "scenarios.py", name, device]
    # A fault here is most often a deadlock.
    subprocess.run(command, env=environment, check=True, timeout=900)


def test_the_gil_is_released_while_running(device):
    run_scenario("python_runs_during_a_call", device)


def test_a_signal_stops_a_loop_and_a_wait_for_it(device):
    run_scenario("interrupting_calls", device)


@pytest.mark.slow
@pytest.mark.executorch
def test_a_signal_stops_a_loop_in_a_pte(device):
    run_scenario("interrupting_a_pte", device)


@pytest.mark.parametrize(
    "scenario",
    ["exit_with_daemons", pytest.param("exit_with_daemons_on_tensors", marks=pytest.mark.slow)],
)
def test_daemon_threads_in_calls_let_the_process_exit(device, scenario):
    run_scenario(scenario, device)


# The GPU's free memory is that of all processes, so that case runs where tests take turns.
@reads_proc
@pytest.mark.parametrize("device", ["cpu", "mlx", pytest.param("cuda", marks=pytest.mark.slow)])
def test_dropped_functions_and_models_free_their_weights(device):
    run_scenario("memory_after_dropping", device)


@pytest.mark.parametrize("device", ["cpu", "mlx"])
@pytest.mark.parametrize("when", ["while_idle", "during_a_call", "during_an_array_call"])
def test_a_forked_child_works_or_refuses(device, when):
    run_scenario(f"fork_{when}", device)


@reads_proc
@pytest.mark.parametrize("device", ["cpu", pytest.param("mlx", marks=pytest.mark.slow)])
@pytest.mark.parametrize("what", ["calls", "loads"])
def test_memory_is_flat(device, what):
    run_scenario(f"memory_over_{what}", device)


@pytest.mark.parametrize("count", [1, 8])
def test_eight_threads_run_models_that_another_loaded(device, count):
    path = FIXTURES / "transformer.envoi"
    with np.load(path.with_suffix(".npz")) as call:
        x, mask, expected = call["0.input.0"], call["0.input.1"], call["0.result.0"]
    with ThreadPoolExecutor(1) as loader:
        models = list(loader.map(lambda _: envoi.load(path, device), range(count)))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda turn: models[turn % count](x, mask), range(160)))
    np.testing.assert_allclose(results, [expected] * 160, atol=1e-5)
