"""Run each walkthrough from a clean kernel."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.decoders.checkpoints import write_checkpoint

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def test_the_readme_links_exactly_the_walkthroughs_that_exist():
    links = re.findall(r"\]\((\S+\.ipynb)\)", (ROOT / "README.md").read_text("utf-8"))
    assert links
    assert {ROOT / link for link in links} == set(NOTEBOOKS)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_walkthrough_runs_and_plots(path, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setenv("CHECKPOINT", str(write_checkpoint(tmp_path / "checkpoint")))
    shutil.copy(ROOT / "notebooks/mlp_to_onnx.py", tmp_path)
    notebook = nbformat.read(path, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "Clear the outputs."
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
