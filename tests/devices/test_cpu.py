"""What is special to the cpu device: its threads, its instruction sets and its passes' results."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import envoi


@pytest.fixture(scope="module")
def network():
    """Large enough that every step is shared among threads."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.LayerNorm(96), nn.Linear(96, 40))
    x = torch.randn(300, 64)
    return envoi.export(module.eval(), (x,)), x.numpy(), module(x).detach().numpy()


def test_the_number_of_threads_does_not_change_the_result(network):
    program, x, expected = network
    alone = envoi.load(program, device="cpu", threads=1)(x)
    np.testing.assert_allclose(alone, expected, atol=1e-5)
    for threads in (2, 7):
        np.testing.assert_array_equal(envoi.load(program, device="cpu", threads=threads)(x), alone)


def test_models_run_at_the_same_time(network):
    program, x, expected = network

    def run(threads):
        model = envoi.load(program, device="cpu", threads=threads)
        return [model(x) for _ in range(30)]

    with ThreadPoolExecutor(4) as callers:
        for outputs in callers.map(run, (2, 3, 2, 4)):
            np.testing.assert_allclose(outputs, np.stack([expected] * 30), atol=1e-5)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_threads_sleep_and_a_forked_child_starts_its_own(network, tmp_path):
    program, x, expected = network
    program.save(tmp_path / "model.envoi")
    np.savez(tmp_path / "data.npz", x=x, expected=expected)
    script = """
import os, pathlib, time, envoi, numpy as np
data = dict(np.load("data.npz"))
model = envoi.load("model.envoi", device="cpu", threads=3)
model(data["x"])
tasks = pathlib.Path("/proc/self/task")
states = lambda: sorted((task / "stat").read_text().split(") ")[1][0] for task in tasks.iterdir())
while states() != ["R", "S", "S"]:
    time.sleep(0.01)
if os.fork() == 0:
    right = np.allclose(model(data["x"]), data["expected"], atol=1e-5)
    os._exit(0 if right and len(states()) == 3 else 1)
assert os.wait()[1] == 0
"""
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": paths}
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True, timeout=120
    )


def test_an_instruction_set_that_the_processor_lacks_is_an_error(network, monkeypatch):
    monkeypatch.setenv("ENVOI_CPU_ISA", "mmx")
    with pytest.raises(envoi.DeviceError, match=r"ENVOI_CPU_ISA is 'mmx'.*baseline"):
        envoi.load(network[0], device="cpu")


class LastLayer(nn.Module):
    def __init__(self, rows, causal):
        super().__init__()
        self.rows, self.causal = rows, causal
        self.project, self.norm = nn.Linear(16, 16), nn.LayerNorm(16)

    def forward(self, x, mask):
        heads = x.unflatten(2, (2, 8)).transpose(1, 2)
        seen = F.scaled_dot_product_attention(
            heads, heads, heads, None if self.causal else mask, is_causal=self.causal
        )
        return self.norm(x + self.project(seen.transpose(1, 2).flatten(2)))[:, self.rows]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("rows", [-1, slice(1, None, 3)])
def test_computing_only_the_used_rows_gives_the_same_rows(device, rows, causal):
    module = LastLayer(rows, causal).eval().requires_grad_(False)
    inputs = (torch.randn(2, 7, 16), torch.randn(7, 7))
    model = envoi.load(envoi.export(module, inputs), device=device)
    torch.testing.assert_close(model(*inputs), module(*inputs))


class TiedEmbedding(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, tokens, x):
        return F.embedding(tokens, self.weight), F.linear(x, self.weight)


@pytest.mark.parametrize("isa", ["baseline", None])
@pytest.mark.parametrize("rows", [1, 7, 150])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16, None])
def test_weights_that_fit_in_16_bits_are_held_so(half, rows, isa, monkeypatch):
    if isa:
        monkeypatch.setenv("ENVOI_CPU_ISA", isa)
    torch.manual_seed(0)
    weight = torch.randn(301, 1201).to(half or torch.bfloat16).float()
    weight[0, :4] = torch.tensor([-0.0, 2.0**-24, 2.0**15, torch.inf])
    if half is None:
        # One bit of one weight is enough to keep float32.
        weight[-1, -1] = 1 + 2.0**-23
    tokens, x = torch.tensor([0, 300, 17]), torch.randn(rows, 1201)
    x[rows // 2, 5:] = 0
    model = envoi.load(envoi.export(TiedEmbedding(weight), (tokens, x)), "cpu")
    embedded, product = model(tokens, x)
    assert torch.equal(embedded.view(torch.int32), weight[tokens].view(torch.int32))
    expected = F.linear(x.double(), weight.double()).float()
    torch.testing.assert_close(product, expected, rtol=1e-5, atol=2e-4)
    assert ("in 16 bits" in model._core.describe_last_run()) == (half is not None)
