"""The graphs that the mlx device builds for a GPU, run without one. See the two .cpp files."""

import collections
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import envoi
from envoi import language
from support.language import language_model
from support.running import export

TESTS = Path(__file__).parents[1]
#: These only change how memory is read.
VIEWS = {"Reshape", "Flatten", "Unflatten", "ExpandDims", "Squeeze", "Transpose", "Slice"}
VIEWS |= {"Broadcast", "Contiguous", "Source", "Wired"}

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

GENERATE = """
import sys, envoi.language
envoi.language.load(sys.argv[1], "mlx").generate_batch([[1]], 1)
"""
CALL = """
import sys, envoi, numpy
envoi.load(sys.argv[1], "mlx")(*numpy.ones((2, 5), "complex64"))
"""


def compile_library(name, tmp_path_factory):
    (folder,) = importlib.util.find_spec("mlx").submodule_search_locations
    library = tmp_path_factory.mktemp("mlx") / f"{name}.so"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{folder}/include", f"-L{folder}/lib", "-lmlx"]
    source = Path(__file__).with_name(f"{name}.cpp")
    subprocess.run(["c++", source, *flags, f"-Wl,-rpath,{folder}/lib", "-o", library], check=True)
    return str(library)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    library = compile_library("stand_in_mlx_gpu", tmp_path_factory)
    # MLX's CPU would run a C++ compiler for each fused kernel.
    return os.environ | {"LD_PRELOAD": library, "MLX_DISABLE_COMPILE": "1"}


@pytest.fixture(scope="module")
def first_graph(environment, tmp_path_factory):
    """Each operator as (name, dtype, count of arrays). A source has its bytes for a count."""
    printer = compile_library("print_mlx_graphs", tmp_path_factory)
    printing = os.environ | {"LD_PRELOAD": f"{environment['LD_PRELOAD']}:{printer}"}
    path = tmp_path_factory.mktemp("programs") / "model.envoi"

    def graph_of(program, script):
        program.save(path)
        rows = [line.rsplit(" ", 2) for line in run(["-c", script, path], printing).splitlines()]
        return [(name, dtype, int(count)) for name, dtype, count in rows]

    return graph_of


def run(arguments, environment):
    command = [sys.executable, *arguments]
    finished = subprocess.run(command, env=environment, cwd=TESTS, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_float64_results_beside_others_stay_off_the_gpu(environment, device):
    kernels = run(["-c", MIXED_RESULTS], environment)
    assert "mlx gpu: " in kernels
    assert "mlx cpu: " in kernels


def test_no_fused_kernel_comes_near_the_31_buffers_of_metal(first_graph, device):
    def function(z, w):
        total = z.real
        for term in range(3):
            total = (total + term) * w.imag
        outputs = [total := total * (0.5 + step) + step for step in range(30)]
        return z.log2() + w.log2(), z.asin() * w.atanh(), z**w, *outputs

    program = envoi.export(export(function, *torch.ones(2, 5, dtype=torch.complex64)))
    counts = [count for name, _, count in first_graph(program, CALL) if name.startswith("Compiled")]
    assert 12 < max(counts) <= 24


@pytest.mark.parametrize(
    ("options", "bits"),
    [
        ({"dtype": "float16"}, 16),
        ({"dtype": "bfloat16", "quantize": "int4"}, 4.5),
        ({"dtype": "float32"}, 16),
    ],
    ids=["float16", "int4", "float32"],
)
def test_what_a_layer_costs_in_decoding(first_graph, options, bits, device):
    model = language_model("llama", hidden_size=256, num_hidden_layers=3).bfloat16()
    graph = first_graph(language.export(model, **options), GENERATE)
    assert ("Wired", "bytes", 12345) in graph
    marks = [at for at, (name, *_) in enumerate(graph) if name == "ScaledDotProductAttention"]
    assert [graph[at][1] for at in marks] == [options["dtype"]] * 3

    layer = graph[marks[1] : marks[2]]
    kernels = collections.Counter(name for name, *_ in layer if name not in VIEWS)
    assert kernels.total() == 12, kernels
    assert kernels["RoPE"] == (0 if options["dtype"] == "float32" else 2)
    assert kernels["SliceUpdate"] == 2
    # The two largest sources are the cache's pools.
    sizes = sorted(count for name, _, count in layer if name == "Source")[:-2]
    weights = sum(x.numel() for x in model.model.layers[0].parameters())
    assert 8 * sum(sizes) / weights == pytest.approx(bits, rel=0.02)


@pytest.mark.slow
def test_operators_that_use_float64(environment, device):
    files = [f"operators/test_{name}.py" for name in ("indexing", "control_flow", "assertions")]
    assert " passed" in run(["-m", "pytest", *files, "-k", "mlx-direct"], environment)
