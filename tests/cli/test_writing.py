"""A write that fails is an error, and loses nothing."""

import contextlib
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import envoi
from support.running import export


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("writing")
    exported = export(torch.cos, torch.ones(300))
    torch.export.save(exported, folder / "m.pt2")
    envoi.export(exported).save(folder / "m.envoi")
    np.save(folder / "x.npy", np.arange(300, dtype=np.float32))
    return folder


@contextlib.contextmanager
def room_for(size):
    """Python ignores SIGXFSZ, so a write past the limit fails as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def assert_kept_when_full(cli, *command):
    target = Path(command[-1])
    cli(*command)
    before = target.read_bytes()
    for size in (0, len(before) * 3 // 4):
        with room_for(size):
            message = cli(*command, status=1).err
        assert f"'{target}'" in message
        assert "too large" in message
        assert (target.read_bytes(), os.listdir()) == (before, [target.name])


@pytest.mark.parametrize("name", ["y.npy", "y.npz", "y.safetensors"])
def test_results_that_do_not_fit(cli, folder, name, device):
    flags = ["--device", device, "-o", name]
    assert_kept_when_full(cli, "run", folder / "m.envoi", folder / "x.npy", *flags)


@pytest.mark.parametrize(
    "command",
    [
        "export m.pt2 -o m.envoi",
        "inspect m.envoi --graph m.dot",
        "bench m.envoi --device cpu --runs 1 --trace t.json",
    ],
)
def test_other_files_that_do_not_fit(cli, folder, command):
    name, source, *flags = command.split()
    assert_kept_when_full(cli, name, folder / source, *flags)


def test_a_file_keeps_its_permissions_and_a_pipe_stays_one(cli, folder):
    Path("y.npy").touch(0o600)
    os.mkfifo("pipe.npy")
    reader = os.open("pipe.npy", os.O_RDONLY | os.O_NONBLOCK)
    for name in ("y.npy", "pipe.npy"):
        cli("run", folder / "m.envoi", folder / "x.npy", "-o", name, "--device", "cpu")
    np.testing.assert_allclose(np.load("y.npy"), np.cos(np.arange(300)), atol=1e-6)
    assert os.read(reader, 4096) == Path("y.npy").read_bytes()
    os.close(reader)
    assert Path("y.npy").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("unbuffered", "command"),
    [("", "inspect m.envoi --json"), ("1", "inspect m.envoi"), ("", "run -h")],
)
def test_a_standard_output_that_is_full(folder, tmp_path, unbuffered, command):
    with open(tmp_path / "output", "wb") as output, room_for(10):
        process = subprocess.run(
            [sys.executable, "-B", "-m", "envoi", *command.split()],
            cwd=folder,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
        )
    expected = f"envoi {command.split()[0]}: error: cannot write the output: File too large\n"
    assert (process.returncode, process.stderr) == (1, expected)
