"""A verdict that falls short: `--require`, and advice that was tried."""

import json
import pickle
import shlex
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit.api import quantization
from quantkit.ir import GraphBuilder, Model
from quantkit.report import advice, findings
from quantkit.report.wording import sqnr_text
from tests.verifier import models

QUANTIZE = "quantize float.tflite -o q.tflite --data x.npz"
RUINED = f"{QUANTIZE} --effort fast --io int8 --integer-only"


def prepare(model):
    models.save(model, Path(), "float.tflite")
    x = models.normal(200, *model.graphs[0].inputs[0].shape[1:])
    np.savez("x.npz", x=x)
    return x


def detector(pixels=300):
    """Boxes and scores in one output."""
    b = GraphBuilder()
    x = b.input("x", (1, 6, 8))
    boxes = models.dense(b, x, "boxes", 4, gain=pixels / 3)
    scores = b.add("LOGISTIC", [models.dense(b, x, "classes", 3)], (1, 6, 3), name="scores")
    return Model.of(b.finish(b.add("CONCATENATION", [boxes, scores], (1, 6, 7), name="y", axis=-1)))


def follow(run, step):
    """Paste the step, and check that it gives the figure that it states."""
    words = shlex.split(step["command"])
    if step["recipe_file"]:
        Path(words[words.index("--recipe") + 1]).write_text(step["recipe_file"])
    after = run([*words[1:], "--json"]).json
    assert f"gave {after['verdict']}, {sqnr_text(after['sqnr_db'])}" in step["text"]
    return after


@pytest.mark.parametrize(
    ("options", "output"),
    [
        ("--io int8 --integer-only", "int16"),
        ("--target ethos-u", "int16"),
        ("--io int8", "float32"),
    ],
)
def test_a_detector_with_one_integer_output_is_told_to_widen_it(run, options, output):
    prepare(detector())
    before = run(f"{QUANTIZE} {options} --json").json
    assert "output y share one scale" in before["next_step"]["text"]
    after = follow(run, before["next_step"])
    assert (before["verdict"], after["verdict"]) == ("ruined", "good")
    assert [port["dtype"] for port in after["io"]] == ["int8", output]


def test_where_nothing_helps_there_is_no_command(run):
    prepare(detector(pixels=1e6))
    step = run(f"{RUINED} --json").json["next_step"]
    assert (step["command"], step["recipe_file"]) == (None, None)
    assert step["text"].startswith("Nothing that was tried helps.")
    assert "--split-outputs" in step["text"]


def test_a_large_model_is_spared_the_slow_trials(run, monkeypatch):
    monkeypatch.setattr(advice, "_SLOW_TO_TRY", 0)
    steps = {}
    for gain in 2.5, 1000:
        b = GraphBuilder()
        weights = np.eye(8, dtype=np.float32) * np.float32([1] + [gain * 15] * 7)[:, None]
        x = b.input("x", (1, 8))
        prepare(Model.of(b.finish(b.add("FULLY_CONNECTED", [x, weights, None], (1, 8), name="y"))))
        report = run(f"{QUANTIZE} --effort fast --recipe int8 --json").json
        steps[report["verdict"]] = report["next_step"]
    assert steps["fair"]["text"].startswith("Not tried: use --effort standard")
    assert steps["fair"]["command"].endswith("--data x.npz --recipe int8")
    assert "When tried" in steps["poor"]["text"] and "int16x8" not in steps["poor"]["text"]


def test_the_users_recipe_file_is_kept_under_another_name(run):
    prepare(detector())
    own = 'version = 1\nrecipe = "int8"\n[[rule]]\n\tlayer = "boxes"\nprecision = "int16x8"\n'
    Path("recipe.toml").write_text(own)
    after = follow(run, run(f"{RUINED} --recipe recipe.toml --json").json["next_step"])
    assert Path("recipe.toml").read_text() == own
    assert {layer["name"]: layer["precision"] for layer in after["layers"]}["boxes"] == "int16x8"


@pytest.mark.parametrize(
    "model", [models.detector(), models.uneven(np.logspace(-1.5, 1.5, 16, dtype=np.float32))]
)
def test_a_comparison_tries_its_advice_too(run, model):
    prepare(model)
    models.save(models.min_max(model, models.samples(model)), Path())
    before = run("compare float.tflite quantized.tflite --data x.npz --json").json
    assert (before["verdict"], follow(run, before["next_step"])["verdict"]) == ("ruined", "good")


def test_advice_is_tried_when_asked_for_and_only_once(folder, monkeypatch):
    x, calls = prepare(detector(pixels=1e6)), []
    for module, name in ((quantization, "make_plan"), (findings, "analyze_layers")):

        def counted(*arguments, name=name, function=getattr(module, name), **options):  # noqa: B008
            calls.append(name)
            return function(*arguments, **options)

        monkeypatch.setattr(module, name, counted)
    once = ({"x": row[None]} for row in x)
    result = quantkit.quantize("float.tflite", once, io="int8", integer_only=True, effort="fast")
    result.save("q.tflite")
    assert result.report.warnings
    assert calls == ["make_plan", "analyze_layers"]
    assert "failed" not in result.report.next_step.text
    assert result.report.to_text() and result.report.to_dict() and result.report.to_html()
    assert calls[2:] == ["make_plan"] * 2


def test_a_suggestion_must_keep_to_the_size_that_was_asked_for(run):
    prepare(detector())
    size = run(f"{RUINED} --json").json["size"]
    step = run(f"{RUINED} --max-size {size} --json").json["next_step"]
    assert step["command"] is None
    assert "over --max-size" in step["text"]


@pytest.mark.parametrize("as_json", ["", "--json"])
def test_a_verdict_under_the_requirement_leaves_the_old_files(run, folder, as_json):
    prepare(detector())
    old = [Path(name) for name in ("q.tflite", "q_vela.tflite", "net.cc", "net.h", "plan.json")]
    for path in old:
        path.write_text("old")
    outputs = "--c-source net.cc --save-plan plan.json --report r.html"
    result = run(f"{RUINED} --target ethos-u --require fair {outputs} {as_json}")
    assert result.status == 1
    assert "Error: The verdict is ruined, and --require asks for fair" in result.stderr
    assert {path.read_text() for path in old} == {"old"}
    assert not Path("net_interpreter.h").exists()
    assert "ruined" in Path("r.html").read_text()
    if as_json:
        assert json.loads(result.stdout)["files"] == ["r.html"]
    else:
        assert result.stdout.startswith("Verdict   ruined")


def test_no_verdict_meets_no_requirement(run):
    result = run("quantize model.tflite -o q.tflite --require fair")
    assert (result.status, Path("q.tflite").exists()) == (1, False)
    assert "not measured" in result.stdout


@pytest.mark.parametrize(
    ("verdict", "met"), [("good", ["good", "fair"]), ("fair", ["fair"]), ("poor", [])]
)
def test_in_python_the_error_carries_the_report(folder, monkeypatch, verdict, met):
    monkeypatch.setattr("quantkit.report.report.GraphReport.verdict", verdict)
    for required in ("good", "fair"):
        try:
            quantkit.quantize("model.tflite", "data.npz", recipe="fp16", require=required)
        except quantkit.QuantkitError as error:
            assert required not in met
            assert error.report.verdict == verdict
            assert str(pickle.loads(pickle.dumps(error))) == str(error)
        else:
            assert required in met


def test_only_good_or_fair_can_be_required():
    with pytest.raises(quantkit.QuantkitError, match="Use good, fair") as caught:
        quantkit.quantize("absent.tflite", require="poor")
    assert caught.value.report is None
