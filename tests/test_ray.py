"""The example that scores a batch on a local Ray cluster."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import envoi

EXAMPLE = Path(__file__).parents[1] / "examples" / "score_on_ray.py"


@pytest.mark.slow
def test_the_workers_give_pytorchs_scores_in_order(tmp_path):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.Linear(32, 3))
    rows = torch.randn(1025, 16)
    batch = ({0: torch.export.Dim("batch")},)
    envoi.export(module, (rows,), dynamic_shapes=batch).save(tmp_path / "model.envoi")
    np.save(tmp_path / "rows.npy", rows.numpy())

    command = [sys.executable, EXAMPLE, "model.envoi", "rows.npy", "scores.npy"]
    subprocess.run(command, cwd=tmp_path, check=True)
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "scores.npy")), module(rows))
