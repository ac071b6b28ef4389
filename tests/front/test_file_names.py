"""Odd file names, a full temporary folder, and names in files that stand for nothing."""

import errno
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import soundfile

import quantkit
from quantkit.data import open_dataset
from quantkit.escaping import shell_word
from quantkit.importer.lowering import parent
from quantkit.importer.lowering.job import Answer, Job
from tests.planner.kit import Net

LATIN_1 = "caf\udce9"
FAST = "--data data.npz --effort fast"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Names must be Unicode there.")


@linux_only
@pytest.mark.parametrize("constants", ["inline", "separate"])
def test_every_path_may_be_latin_1(run, folder, monkeypatch, constants):
    home = folder / LATIN_1
    home.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    name = f"{LATIN_1}/{LATIN_1}"
    shutil.copy("model.tflite", f"{name}.tflite")
    shutil.copy("data.npz", f"{name}.npz")
    given = f"--data {name}.npz --report {name}.html --json"
    options = f"--effort fast --constants {constants} --save-plan {name}.json"
    assert run(f"quantize {name}.tflite -o {name}8.tflite {given} {options}").json["files"]
    assert run(f"compare {name}.tflite {name}8.tflite {given}").json["verdict"] == "good"


@linux_only
def test_a_wav_file_may_have_a_latin_1_name(folder):
    soundfile.write("sound.wav", np.linspace(-0.5, 0.5, 64), 16000, subtype="FLOAT")
    net = Net()
    (sample,) = open_dataset(
        Path("sound.wav").rename(f"{LATIN_1}.wav"), net.model(net.dense(net.input("x", (1, 64)), 2))
    )
    np.testing.assert_array_equal(sample.feed["x"][0], np.linspace(-0.5, 0.5, 64, dtype="float32"))


@linux_only
@pytest.mark.parametrize("word", [LATIN_1, "it's\ta \\ $HOME é\x1b7", "two words"])
def test_a_shell_reads_a_word_back(word):
    assert shell_word(word).isprintable()
    echo = ["bash", "-c", f"printf %s {shell_word(word)}"]
    assert subprocess.run(echo, capture_output=True).stdout == os.fsencode(word)


def test_a_command_can_be_pasted_for_names_that_start_with_a_dash(run):
    shutil.copy("model.tflite", "-m.tflite")
    shutil.copy("data.npz", "-d.npz")
    report = run("quantize ./-m.tflite -o q.tflite --data ./-d.npz --effort fast --json").json
    again = run([*shlex.split(report["next_step"]["command"])[1:], "--effort", "fast"])
    assert again.status == 0, again.stderr


def _full(*arguments, **options):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("write", "options"),
    [
        ("tempfile.mkdtemp", ""),
        ("tempfile.TemporaryFile", ""),
        ("quantkit.exporter.Exported.write", ""),
        ("shutil.copyfile", "--target ethos-u"),
    ],
)
def test_a_full_temporary_folder_is_named(run, monkeypatch, write, options):
    where = tempfile.gettempdir()
    monkeypatch.setattr(write, _full)
    message = run(f"quantize model.tflite -o q.tflite {FAST} {options}").error
    assert f"in {where}: {os.strerror(errno.ENOSPC)}. Set TMPDIR" in message


@pytest.mark.parametrize("ask", [_full, lambda *_: Answer(error=os.strerror(errno.ENOSPC))])
def test_a_temporary_folder_that_fills_while_lowering_is_named(folder, monkeypatch, ask):
    monkeypatch.setattr(parent, "_ask", ask)
    with pytest.raises(quantkit.QuantkitError) as caught:
        parent.lower(Job("model.tflite", "h5", [], {}, static=False))
    assert f"in {tempfile.gettempdir()}: " in str(caught.value)


def test_a_plans_unknown_names_get_a_warning(run):
    Path("r.toml").write_text('version = 1\n[[rule]]\nlayer = "head"\nprecision = "float"\n')
    run(f"quantize model.tflite -o q.tflite {FAST} --recipe r.toml --save-plan plan.json")

    def warnings():
        report = run("quantize model.tflite -o q.tflite --data data.npz --plan plan.json --json")
        return [warning for warning in report.json["warnings"] if "plan.json" in warning]

    assert warnings() == []
    plan = json.loads(Path("plan.json").read_text())
    (rule,) = plan["rules"].values()
    plan["rules"]["haed"] = rule | {"rnage": [0, 1]}
    plan["layers"][0]["precison"] = "float"
    plan |= {"efort": "max", "tensor_ranges": {"tesnor": plan["ranges"]}, "wide_layers": ["stme"]}
    Path("plan.json").write_text(json.dumps(plan))
    assert [warning.split("ignored: ")[1] for warning in warnings()] == [
        "'efort', 'layers.precison', 'rules.rnage'.",
        "'tesnor'.",
        "'stme'.",
        "'haed'.",
    ]


def test_rules_match_every_name_listed_for_float16_weights(run):
    run("quantize model.tflite -o half.tflite --recipe fp16")
    found = run("inspect half.tflite --json").json
    assert found["ops"]["DEQUANTIZE"] and found["parameters"]["float16"]
    names = [name for layer in found["layers"] for name in layer["names"]]
    assert "net/stem/MatMul" in names
    rule = f'[[rule]]\nlayer = {json.dumps(names)}\nprecision = "float"\n'
    Path("r.toml").write_text(f"version = 1\n{rule}")
    assert run("quantize half.tflite -o q.tflite --recipe r.toml --json").json["files"]


def test_a_file_that_no_rule_can_apply_to_promises_no_match(run):
    run("quantize model.tflite -o q.tflite")
    assert "as rules match them" not in run("inspect q.tflite").stdout
