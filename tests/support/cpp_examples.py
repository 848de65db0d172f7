"""Builds the example C++ projects against an installed Envoi, and compares them with PyTorch."""

import subprocess
import sys
from pathlib import Path

import torch

from support.manual import ROOT

ROW = [0.5, -1.0, 2.0, 0.25, -3.0, 1.5, 0.0, 4.0]


def scorer():
    """A module of the kind that the examples run."""
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.GELU()).eval().requires_grad_(False)


def build(example, folder, *prefixes):
    search = ";".join(map(str, prefixes))
    source = ROOT / "examples" / example
    cmake = Path(sys.executable).with_name("cmake")
    subprocess.run([cmake, "-S", source, "-B", folder, f"-DCMAKE_PREFIX_PATH={search}"], check=True)
    subprocess.run([cmake, "--build", folder], check=True)


def score(program, model, device):
    """Runs in an empty environment, so nothing of Python's can help it to find a library."""
    command = [program, model, *map(str, ROW)]
    return subprocess.run(command, env={"ENVOI_DEVICE": device}, capture_output=True, text=True)


def assert_scores(printed):
    actual = torch.tensor([[float(number) for number in printed.split()]])
    # The examples print six digits.
    torch.testing.assert_close(actual, scorer()(torch.tensor([ROW])), rtol=2e-5, atol=1e-6)
