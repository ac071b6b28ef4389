"""Where lowered models are kept, and which changes to the code make them stale."""

import sys

import pytest

from quantkit.importer.lowering import cache
from quantkit.importer.lowering.job import Job


@pytest.mark.skipif(sys.platform != "linux", reason="These are Linux's folders.")
@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        ("HOME", ".cache/quantkit/lowered"),
        ("XDG_CACHE_HOME", "quantkit/lowered"),
        ("QUANTKIT_CACHE", "lowered"),
    ],
)
def test_the_folder_follows_the_environment(tmp_path, monkeypatch, variable, expected):
    monkeypatch.delenv("QUANTKIT_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    assert cache.cache_folder() == tmp_path / expected


@pytest.mark.parametrize(
    "folder",
    [
        "importer",
        "importer/lowering/keras",
        "importer/tflite",
        "ir",
        "passes",
        "passes/fusion",
        "exporter",
    ],
)
def test_a_change_to_the_code_changes_the_key(tmp_path, monkeypatch, folder):
    assert (cache._PACKAGE / folder).is_dir()
    monkeypatch.setattr(cache, "_PACKAGE", tmp_path)
    (tmp_path / folder).mkdir(parents=True)
    job = Job("model.h5", "h5", signatures=[], input_shapes={}, static=False)
    keys = set()
    for code in ("before", "after"):
        (tmp_path / folder / "module.py").write_text(code)
        keys.add(cache.cache_key(job, []))
    assert len(keys) == 2
