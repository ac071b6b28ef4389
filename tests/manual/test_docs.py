"""Run the manual. Each page runs from top to bottom in a folder of the example files.

A code block's language says what is done with it:
    python   run, in one namespace for the page
    sh       run, line by line
    console  too slow or too far away to run; its `quantkit` lines are parsed
    py       a sketch, which is only compiled
    toml     written to a file, if its first line is `# NAME.toml`
"""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

import quantkit
from quantkit.cli import main
from tests.manual.example_files import ROOT, write_example_files

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    write_example_files(folder)
    return folder


@pytest.fixture
def folder(example_files, tmp_path, monkeypatch):
    shutil.copytree(example_files, tmp_path, dirs_exist_ok=True)
    (tmp_path / "calibration").symlink_to(ROOT / "calibration")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return tmp_path


def blocks(page):
    """Each block's language and text, which is padded so that errors give the page's line."""
    text = page.read_text("utf-8")
    for found in BLOCK.finditer(text):
        yield found[2], "\n" * text.count("\n", 0, found.start(3)) + textwrap.dedent(found[3])


def commands(code):
    lines = (line.strip().removeprefix("$ ") for line in code.replace("\\\n", " ").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def run_command(line):
    if line.startswith("quantkit ") and not re.search(r"[|>&;$*]", line):
        result = CliRunner().invoke(main, shlex.split(line, comments=True)[1:])
        assert result.exit_code == 0, f"{line}\n{result.output}"
    else:
        subprocess.run(["bash", "-e", "-o", "pipefail", "-c", line], check=True)


def parse_command(line):
    if line.startswith("quantkit "):
        name, *words = shlex.split(re.split(r" [|>&]", line)[0], comments=True)[1:]
        main.commands[name].make_context(name, words)


@each_page
def test_snippets_run(page, folder):
    namespace = {"__name__": "__main__"}
    for language, code in blocks(page):
        if language in ("python", "py"):
            program = compile(code, str(page), "exec")
            if language == "python":
                exec(program, namespace)
        elif language in ("sh", "console"):
            for line in commands(code):
                (run_command if language == "sh" else parse_command)(line)
        elif language == "toml" and (named := re.match(r"\s*# (\S+\.toml)\n", code)):
            (folder / named[1]).write_text(code.lstrip(), "utf-8")
        else:
            assert language not in ("bash", "shell", "python3"), "Mark it sh or python."


@each_page
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_reference_has_every_name_and_option():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    functions = quantkit.load, quantkit.quantize, quantkit.compare
    words = [
        *quantkit.__all__,
        *(name for f in functions for name in inspect.signature(f).parameters),
    ]
    for command in main.commands.values():
        words += [flag for option in command.params for flag in option.opts if flag[0] == "-"]
    assert [word for word in words if not re.search(rf"(?<![\w-]){word}(?![\w-])", reference)] == []


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("calibration/recipes/*")), ids=lambda p: p.name)
def test_the_example_recipes_apply_to_the_example(recipe, folder):
    result = quantkit.quantize("float.tflite", "calib.npz", recipe=recipe, effort="fast")
    assert result.to_bytes() != (folder / "int8.tflite").read_bytes()
    assert result.report.verdict in ("good", "fair")
