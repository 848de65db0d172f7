"""A save that fails or is killed leaves the old file whole."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import envoi
from envoi import _core
from support import graphs


def lookup(*tables):
    def build(graph, index):
        return [graph.add("gather", [graphs.constant(graph, table), index]) for table in tables]

    return graphs.program([("int64", [2])], build)


@pytest.fixture
def old_file(tmp_path):
    path = tmp_path / "models" / "model.envoi"
    path.parent.mkdir()
    lookup(np.arange(10)).save(path)
    return path


def look_up(model):
    return model(np.array([1, 7]))[0].tolist()


# Writing past the limit fails as it does on a full disk, or kills the process in mid-write.
SAVE_WITH_LITTLE_ROOM = """
import resource, signal, sys
from envoi import _core
program = _core.Program.open(sys.argv[1])
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[3]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (40000, 40000))
program.save(sys.argv[2])
"""


def save_with_little_room(path, handler):
    source = path.parents[1] / "larger.envoi"
    lookup(-np.arange(10000)).save(source)
    command = [sys.executable, "-c", SAVE_WITH_LITTLE_ROOM, source, path, handler]
    environment = os.environ | {"PYTHONPATH": str(Path(envoi.__file__).parents[1])}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_running_out_of_room(old_file):
    before = old_file.read_bytes()
    assert "FormatError: cannot write" in save_with_little_room(old_file, "SIG_IGN").stderr
    assert old_file.read_bytes() == before
    assert list(old_file.parent.iterdir()) == [old_file]


def test_a_kill_in_mid_write(old_file):
    before = old_file.read_bytes()
    assert save_with_little_room(old_file, "SIG_DFL").returncode == -signal.SIGXFSZ
    assert old_file.read_bytes() == before


def test_a_loaded_model_outlives_the_replacement_of_its_file(old_file):
    model = envoi.load(old_file, "cpu")
    lookup(-np.arange(10)).save(old_file)
    assert look_up(model) == [1, 7]
    assert look_up(envoi.load(old_file, "cpu")) == [-1, -7]


def test_links_and_permissions_are_kept(old_file):
    link = old_file.with_name("link.envoi")
    link.symlink_to(old_file)
    old_file.chmod(0o600)
    lookup(-np.arange(10)).save(link)
    assert link.is_symlink()
    assert old_file.stat().st_mode & 0o777 == 0o600
    assert look_up(envoi.load(old_file, "cpu")) == [-1, -7]


def test_a_path_that_is_not_utf8(tmp_path):
    with pytest.raises(envoi.FormatError, match=r"cannot open .*absent"):
        envoi.load(tmp_path / os.fsdecode(b"absent\xff.envoi"))


@pytest.mark.slow
def test_a_file_over_4_gib(tmp_path):
    """Both a weight's size and the next one's offset need more than 32 bits."""
    large = np.zeros(2**32 + 100, np.uint8)
    large[[3, -1]] = 11, 22
    path = tmp_path / "large.envoi"
    try:
        lookup(large, np.array([33, 44, 55, 66, 77])).save(path)
        assert path.stat().st_size > 2**32
        results = envoi.load(path, "cpu")(np.array([3, len(large) - 1]))
        assert [result.tolist() for result in results] == [[11, 22], [66, 77]]
        _core.Program.open(path).check_weights()
        with path.open("r+b") as file:
            file.seek(-70, os.SEEK_END)
            file.write(b"!")
        with pytest.raises(envoi.FormatError, match="checksum"):
            _core.Program.open(path).check_weights()
    finally:
        path.unlink(missing_ok=True)
