"""What each command does when it is used well."""

import inspect
import json
import shlex
from dataclasses import fields
from pathlib import Path

import click
import numpy as np
import pytest

import quantkit
from quantkit.api import option_values
from quantkit.cli import commands, options, values
from quantkit.data.options import CROPS, PRESETS
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import PLACEMENTS
from quantkit.importer.tflite import read_tflite
from quantkit.targets import TARGET_NAMES, target_named
from tests.front import models

QUANTIZE = "quantize model.tflite -o q.tflite --effort fast"


def types(path):
    """Of each dense layer's input and weights."""
    nodes = [node for node in read_tflite(Path(path)).nodes() if node.op == "FULLY_CONNECTED"]
    return [(node.input(0).dtype, node.input(1).dtype) for node in nodes]


def sqnr(path):
    feeds = [{"x": x[None]} for x in models.samples(30, seed=1)]
    expected, actual = (
        np.array([session.run("serving_default", feed)["y"] for feed in feeds])
        for session in (LiteRTSession(Path("model.tflite")), LiteRTSession(Path(path)))
    )
    return 10 * np.log10(np.sum(expected**2) / np.sum((expected - actual) ** 2))


def test_with_data_the_default_is_int8_verified_on_held_out_samples(run, folder):
    result = run("quantize model.tflite -o q.tflite --data data.npz --report r.html")
    assert result.status == 0, result.stderr
    assert types("q.tflite") == [("int8", "int8")] * 3
    assert sqnr("q.tflite") > 30
    for expected in ("Size", "Latency", "on 12 held-out samples", "Wrote     q.tflite"):
        assert expected in result.stdout
    assert "Calibrating" in result.stderr.splitlines()
    assert "\r" not in result.stderr
    assert {p.name for p in folder.iterdir()} == {"model.tflite", "data.npz", "q.tflite", "r.html"}


def test_without_data_the_default_is_dynamic_and_says_what_was_not_measured(run, folder):
    report = run(f"{QUANTIZE} --json").json
    assert ("float32", "int8") in types("q.tflite")
    assert (report["verdict"], report["files"]) == ("not measured", ["q.tflite"])
    assert sqnr("q.tflite") > 30


def test_too_few_samples_are_not_called_held_out(run):
    np.savez("few.npz", x=models.samples(12))
    assert "on 12 calibration samples" in run(f"{QUANTIZE} --data few.npz").stdout


def test_json_keeps_warnings_on_standard_error_too(run):
    np.savez("few.npz", x=models.samples(3))
    result = run(f"{QUANTIZE} --data few.npz --json")
    assert result.json["warnings"]
    assert all(f"Warning: {warning}" in result.stderr for warning in result.json["warnings"])


def test_inputs_and_outputs_are_typed_apart_and_their_scales_printed(run):
    result = run(f"{QUANTIZE} --data data.npz --io int8 --input-type uint8")
    graph = read_tflite(Path("q.tflite")).graphs[0]
    assert (graph.inputs[0].dtype, graph.outputs[0].dtype) == ("uint8", "int8")
    for tensor in (*graph.inputs, *graph.outputs):
        assert f"scale {tensor.quantization.scale[0]:.9g}" in result.stdout
        assert f"zero point {tensor.quantization.zero_point[0]}" in result.stdout
    assert sqnr("q.tflite") > 30


def test_a_recipe_file_keeps_a_layer_float_and_gives_the_reason(run, folder):
    (folder / "r.toml").write_text('version = 1\n[[rule]]\nlayer = "head"\nprecision = "float"')
    result = run(f"{QUANTIZE} --data data.npz --recipe r.toml")
    assert types("q.tflite") == [("int8", "int8"), ("int8", "int8"), ("float32", "float32")]
    assert 'rule 1 ("head")' in result.stdout


def test_a_rule_sets_a_range_and_the_kind_of_scales(run, folder):
    (folder / "r.toml").write_text(
        'version = 1\n[[rule]]\nlayer = "stem"\nrange = [0, 5.1]\nper_tensor_weights = true\n'
        '[[rule]]\nlayer = "head"\nsymmetric_activations = true'
    )
    run("quantize model.tflite -o q.tflite --data data.npz --recipe r.toml")
    stem, second, head = (n for n in read_tflite(Path("q.tflite")).nodes() if len(n.inputs) == 3)
    assert stem.outputs[0].quantization.scale[0] == pytest.approx(5.1 / 255)
    assert [n.input(1).quantization.scale.size for n in (stem, second)] == [1, 64]
    assert head.outputs[0].quantization.zero_point[0] == 0


def test_saved_statistics_serve_without_data(run, folder):
    summary = run("calibrate model.tflite --data data.npz --data data.npz -o m.stats --json").json
    assert summary["samples"] == 200
    assert not (folder / "m.stats.checkpoint").exists()
    assert run(f"{QUANTIZE} --stats m.stats --recipe int16x8 --json").json["verdict"] != "good"
    assert types("q.tflite") == [("int16", "int8")] * 3
    assert sqnr("q.tflite") > 35


def test_separate_constants_are_written_beside_the_model(run, folder):
    files = run(f"{QUANTIZE} --constants separate --json").json["files"]
    assert files == ["q.tflite", "q.tflite.weights"]
    assert ("float32", "int8") in types("q.tflite")


def test_micro_fixes_the_batch_and_writes_c_source(run, folder):
    models.write(models.classifier(batch=-1), folder / "model.tflite")
    report = run(f"{QUANTIZE} --data data.npz --target micro --c-source net.cc --json").json
    assert report["files"] == ["q.tflite", "net.cc", "net.h", "net_interpreter.h"]
    assert read_tflite(Path("q.tflite")).graphs[0].inputs[0].shape == (1, 32)
    assert str((folder / "q.tflite").stat().st_size) in (folder / "net.h").read_text()
    assert any("became 1" in note for note in report["notes"])


def test_ethos_u_takes_integers_and_gets_velas_file(run):
    line = f"{QUANTIZE} --data data.npz --target ethos-u --accelerator U85 --recipe int16x8 --json"
    assert run(line).json["files"] == ["q.tflite", "q_vela.tflite"]
    assert read_tflite(Path("q.tflite")).graphs[0].inputs[0].dtype == "int16"
    assert b"ethos-u" in Path("q_vela.tflite").read_bytes()


def test_state_pairs_share_a_scale_over_several_streams(run, folder):
    models.write(models.recurrent(), folder / "model.tflite")
    for seed in (0, 1):
        np.savez(f"{seed}.npz", frame=models.samples(100, 8, seed))
    result = run(f"{QUANTIZE} --data 0.npz --data 1.npz --state next_state=state --io int8")
    assert "on 20 held-out samples" in result.stdout, result.stderr
    signature = read_tflite(Path("q.tflite")).signatures[0]
    state, next_state = signature.input_tensors()["state"], signature.output_tensors()["next_state"]
    assert state.quantization.key() == next_state.quantization.key()


def test_a_budget_is_met_and_its_plan_gives_the_same_precisions(run):
    report = run(f"{QUANTIZE} --data data.npz --min-sqnr 45 --save-plan plan.json --json").json
    assert report["sqnr_db"] >= 45
    assert (report["samples"]["count"], report["files"]) == (25, ["q.tflite", "plan.json"])
    again = run("quantize model.tflite -o again.tflite --data data.npz --plan plan.json")
    assert again.status == 0, again.stderr
    assert types("again.tflite") == types("q.tflite") != [("int8", "int8")] * 3


def test_a_plan_gives_the_same_file_until_it_is_edited(run, folder):
    run("quantize model.tflite -o first.tflite --data data.npz --save-plan plan.json")
    run("quantize model.tflite -o q.tflite --data data.npz --plan plan.json")
    assert (folder / "q.tflite").read_bytes() == (folder / "first.tflite").read_bytes()

    plan = json.loads((folder / "plan.json").read_text())
    plan["layers"][0]["precision"] = "float"
    (folder / "plan.json").write_text(json.dumps(plan))
    run("quantize model.tflite -o q.tflite --data data.npz --plan plan.json")
    assert types("q.tflite") == [("float32", "float32"), ("int8", "int8"), ("int8", "int8")]


def test_a_drop_in_top_1_is_limited(run):
    x, session = models.samples(200, seed=2), LiteRTSession(Path("model.tflite"))
    labels = [session.run("serving_default", {"x": v[None]})["y"].argmax() for v in x]
    np.savez("labelled.npz", x=x, label=labels)
    result = run(f"{QUANTIZE} --data data.npz --recipe w4a8 --max-drop 2 --eval-data labelled.npz")
    assert result.status == 0, result.stderr
    session = LiteRTSession(Path("q.tflite"))
    answers = [session.run("serving_default", {"x": v[None]})["y"].argmax() for v in x]
    assert np.mean(np.equal(answers, labels)) >= 0.98


@pytest.mark.parametrize("target", ["micro", "ethos-u"])
def test_an_arena_that_is_too_small_is_measured_on_the_target(run, target):
    message = run(f"{QUANTIZE} --data data.npz --target {target} --max-arena 100").error
    assert "the smallest arena takes" in message


def test_compare_reports_on_a_file_and_writes_a_page(run, folder):
    run(f"{QUANTIZE} --data data.npz")
    result = run("compare model.tflite q.tflite --data data.npz --report r.html --json")
    assert result.json["verdict"] == "good"
    assert "net/stem_2/MatMul" in (folder / "r.html").read_text()


def test_inspect_shows_float_and_quantized_files(run):
    text = run("inspect model.tflite").stdout
    assert "net/relu/Relu; net/stem\n" in text
    assert "StatefulPartitionedCall:0; y; net/head/MatMul\n" in text
    before = run("inspect model.tflite --json").json
    assert not before["quantized"]
    assert before["parameters"] == {"float32": 64 * 33 + 64 * 65 + 8 * 65}

    run(f"{QUANTIZE} --data data.npz --io int8")
    after = run("inspect q.tflite --json").json
    assert after["quantized"]
    assert after["parameters"] == {"int8": 64 * 32 + 64 * 64 + 8 * 64, "int32": 64 + 64 + 8}
    assert after["signatures"][0]["inputs"][0]["scale"] == pytest.approx(2 / 255, rel=0.02)


def test_inspect_escapes_names(run, folder):
    model = models.classifier()
    model.graphs[0].nodes[2].outputs[0].name = "\x1b[2Jwiped"
    models.write(model, folder / "odd.tflite")
    assert "\\x1b[2Jwiped" in run("inspect odd.tflite").stdout


def test_the_suggested_command_repeats_the_options(run, folder):
    models.write(models.classifier(batch=-1), folder / "my model.tflite")
    np.savez("one.npz", values=models.samples(200)[:100])
    np.savez("other.npz", values=models.samples(200)[100:])
    given = (
        "'my model.tflite' -o retry.tflite --data one.npz --data other.npz --input-shape x=2,32 "
        "--signature serving_default --data-name x=values --max-samples 160 --output-type int8 "
        "--constants appended"
    )
    report = run(f"quantize {given} --effort fast --json").json
    suggested = shlex.split(report["next_step"]["command"])[2:]
    first, second = (
        commands.quantize.make_context("quantize", words).params
        for words in (shlex.split(given), suggested)
    )
    assert first | {"recipe": second["recipe"]} == second


def test_the_lists_of_choices_follow_the_library():
    assert [target_named(name).name for name in TARGET_NAMES] == list(TARGET_NAMES)
    assert option_values.CONSTANTS == PLACEMENTS
    reading = {option.name: option for option in options.READING}
    assert list(reading) == [field.name for field in fields(quantkit.DataOptions)]
    assert tuple(reading["crop"].type.choices) == CROPS
    assert all(name in reading["preset"].help for name in PRESETS)


def test_every_python_option_has_a_flag():
    flags = {parameter.name for parameter in commands.quantize.params}
    python_only = set(inspect.signature(quantkit.quantize).parameters) - flags
    assert python_only == {"metric", "evaluate", "data_options"}


@pytest.mark.parametrize(
    ("text", "count"),
    [("4000000", 4e6), ("4,000,000", 4e6), ("4e6", 4e6), ("2.5 MB", 2.5e6), ("64KiB", 65536)],
)
def test_sizes(text, count):
    assert values.size(None, None, text) == count


@pytest.mark.parametrize("text", ["4.5", "4,5MB", "-1", "MB", "4TB"])
def test_unclear_sizes_are_refused(text):
    with pytest.raises(click.BadParameter):
        values.size(None, None, text)


@pytest.mark.parametrize("text", ["-1,64", "?x64", "[-1, 64]", "(?, 64,)"])
def test_shapes(text):
    assert values.shapes(None, None, [f"a=b:0={text}"]) == {"a=b:0": (-1, 64)}
