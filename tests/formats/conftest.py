import subprocess

import pytest

from quantkit.importer.lowering import child


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Each test starts with an empty cache of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("QUANTKIT_CACHE", str(folder))
    return folder / "lowered"


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture
def in_process(monkeypatch, tf):
    """Runs the child's code here, which saves importing TensorFlow for every test."""

    def serve_here(command, **_):
        child.serve(command[-1])
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", serve_here)
