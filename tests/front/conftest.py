import json
from dataclasses import dataclass

import numpy as np
import pytest
from click.testing import CliRunner

from quantkit.cli import main
from tests.front import models


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with model.tflite and data.npz in it."""
    monkeypatch.chdir(tmp_path)
    models.write(models.classifier(), tmp_path / "model.tflite")
    np.savez("data.npz", x=models.samples(100))
    return tmp_path


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    @property
    def error(self):
        """The one line that a failure prints after its progress."""
        assert self.status != 0
        assert self.stdout == ""
        *progress, last = self.stderr.splitlines()
        assert last.startswith("Error: ")
        assert "bug in quantkit" not in last
        assert not any(":" in line for line in progress), self.stderr
        return last


@pytest.fixture
def run(folder):
    """Runs the command line in this process."""

    def run(line):
        result = CliRunner().invoke(main, line, catch_exceptions=False)
        return Run(result.exit_code, result.stdout, result.stderr)

    return run
