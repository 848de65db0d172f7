"""What every command shares."""

import subprocess
import sys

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
