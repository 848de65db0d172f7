"""What every command shares."""

import contextlib
import functools
import os
import pty
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

import envoi


def test_devices_are_listed_as_text_and_as_json(cli):
    assert cli("devices").out.split() == envoi.devices()
    assert cli("devices", "--json").json == {"devices": envoi.devices()}


def test_wrong_usage_exits_with_2(cli):
    assert "invalid choice" in cli("fly", status=2).err
    assert "COMMAND" in cli(status=2).err


def test_starting_imports_no_large_library():
    command = [sys.executable, "-X", "importtime", "-m", "envoi", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "envoi.cli" in imported
    assert not imported & {"torch", "executorch", "transformers", "timm", "PIL"}


@pytest.fixture
def command():
    """The installed command, benchmarking a stored program."""
    model = Path(__file__).parents[1] / "fixtures" / "format1" / "unary.envoi"
    return [Path(sys.executable).with_name("envoi"), "bench", model, "--device", "cpu"]


def test_a_terminal_gets_progress_and_an_interrupt_no_traceback(command):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    pipes = {"stdout": subprocess.PIPE, "stderr": theirs}
    # A shell's background job inherits an ignored SIGINT.
    listen = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [*command, "--runs", "2000000000"], preexec_fn=listen, **pipes
    ) as process:
        os.close(theirs)
        shown = b""
        try:
            while b"/2000000000" not in shown:
                shown += os.read(ours, 4096)
        finally:
            process.send_signal(signal.SIGINT)
        with contextlib.suppress(OSError):
            while more := os.read(ours, 4096):
                shown += more
        assert (process.wait(), process.stdout.read()) == (130, b"")
    os.close(ours)
    assert b"Traceback" not in shown


def test_a_closed_output_is_no_error(command):
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run([*command, "--runs", "1"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")
