import json
from dataclasses import dataclass

import pytest

from envoi.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=pytest.fail)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process and an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        capsys.readouterr()
        try:
            actual = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            actual = stop.code
        outcome = Outcome(actual, *capsys.readouterr())
        assert actual == status, outcome
        return outcome

    return run
