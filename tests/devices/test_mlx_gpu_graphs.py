"""The graphs that the mlx device builds for a GPU, run without one. See stand_in_mlx_gpu.cpp."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
SOURCE = Path(__file__).with_name("stand_in_mlx_gpu.cpp")

pytestmark = [
    pytest.mark.parametrize("device", ["mlx"]),
    pytest.mark.skipif(sys.platform != "linux", reason="the stand-in relies on LD_PRELOAD"),
]

MIXED_RESULTS = """
import envoi, torch
from support.running import assert_matches, export

def function(x):
    wide = x.double()
    return x + 1, wide * 3, (wide.sum() * x).float(), wide.T.cumsum(0), x * x.sum().item()

x = torch.arange(6.0).view(2, 3)
model = envoi.load(envoi.export(export(function, x)), "mlx")
assert_matches(model(x), function(x))
print(model._core.describe_last_run())
"""


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    (folder,) = importlib.util.find_spec("mlx").submodule_search_locations
    library = tmp_path_factory.mktemp("mlx") / "stand_in.so"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{folder}/include", f"-L{folder}/lib", "-lmlx"]
    subprocess.run(["c++", SOURCE, *flags, f"-Wl,-rpath,{folder}/lib", "-o", library], check=True)
    # MLX's CPU would run a C++ compiler for each fused kernel.
    return os.environ | {"LD_PRELOAD": str(library), "MLX_DISABLE_COMPILE": "1"}


def run(arguments, environment):
    command = [sys.executable, *arguments]
    finished = subprocess.run(command, env=environment, cwd=TESTS, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_float64_results_beside_others_stay_off_the_gpu(environment, device):
    kernels = run(["-c", MIXED_RESULTS], environment)
    assert "mlx gpu: " in kernels
    assert "mlx cpu: " in kernels


@pytest.mark.slow
def test_operators_that_use_float64(environment, device):
    files = [f"operators/test_{name}.py" for name in ("indexing", "control_flow", "assertions")]
    assert " passed" in run(["-m", "pytest", *files, "-k", "mlx-direct"], environment)
