import json
import shlex
from dataclasses import replace

import pytest

import quantkit
from quantkit.errors import QuantkitError
from quantkit.execution import MICRO
from quantkit.exporter import export
from quantkit.fidelity import Fidelity
from quantkit.importer.tflite import read_tflite
from quantkit.ir import GraphBuilder, Model
from quantkit.precision import BUILTIN, INT8
from quantkit.report import build_report, findings
from quantkit.report.invocation import Reached
from quantkit.report.storage import bytes_by_kind
from quantkit.targets import target_named
from quantkit.targets.compiler import Compiled, CpuOp
from quantkit.verifier import verify
from quantkit.working.request import Request
from tests.report.conftest import HOSTILE, planned
from tests.verifier import models


def flat(report):
    return " ".join(report.to_text().split())


def test_a_good_result_is_summarized_without_analyzing_layers(good, monkeypatch):
    monkeypatch.delattr(findings, "analyze_layers")
    timed = replace(good, float_size=4_000_000, size=1_000_000, float_latency_ms=3, latency_ms=1.5)
    report = planned(timed, notes=["A note."])
    text = flat(report)
    assert (report.verdict, report.notes, report.warnings) == ("good", ["A note."], ["A warning."])
    assert "Size 4 MB -> 1 MB 4.0x smaller Latency 3 ms -> 1.5 ms 2.0x faster" in text
    low, high = report.to_dict()["fidelity"][0]["sqnr_interval_db"]
    assert f"y {report.sqnr_db:.1f} dB ({low:.1f} to {high:.1f})" in text
    assert "against float, on 24 held-out samples" in text
    assert "3 int8, 1 float float: third (FULLY_CONNECTED): rule 1 says so" in text
    assert "bias correction (3 layers)" in text
    assert all(layer["error"] is None for layer in report.to_dict()["layers"])


def test_a_slower_result_says_so(good):
    report = planned(replace(good, float_latency_ms=1.0, latency_ms=2.0))
    assert "2.0x slower than float" in report.warnings[0]


def test_host_timing_raises_no_warning_for_a_microcontroller(good):
    report = planned(replace(good, float_latency_ms=1.0, latency_ms=2.0, runtime=MICRO))
    assert not [warning for warning in report.warnings if "slower" in warning]


def test_poor_fidelity_names_the_layer_and_what_to_try(measure):
    report = planned(measure(models.chain(), {"second": (-0.2, 0.2)}), source="my model", data="d")
    assert report.verdict == "ruined"
    assert "Worst layer: second." in report.warnings[0]
    assert report.next_step.text == "Not tried: use more bits for the worst layers."
    assert "Its range, -0.2" in flat(report)
    words = shlex.split(report.next_step.command)
    assert (words[2], words[5:9]) == ("my model", ["--data", "d", "--recipe", "recipe.toml"])
    assert 'layer = "second"\nprecision = "float"' in report.next_step.recipe_file
    assert report.next_step.command in report.to_text()


@pytest.mark.parametrize("sqnr", [9.99, 5.0, -200.0])
@pytest.mark.parametrize("synthetic", [False, True])
def test_no_part_under_ten_decibels_passes_in_silence(good, sqnr, synthetic):
    parts = [*good.fidelity, Fidelity("serving_default", "scores", "logits", sqnr, 1.0, 0.0)]
    report = planned(replace(good, fidelity=parts, synthetic=synthetic))
    assert f"output scores reads {sqnr:.1f} dB" in report.warnings[0]
    assert "WARNING" in report.to_text()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"effort": "fast"}, "--effort standard"),
        ({"integer_only": True}, 'precision = "int16x8"'),
        ({"target": target_named("ethos-u")}, "--target ethos-u"),
    ],
)
def test_the_next_step_fits_the_request(clipped, options, expected):
    request = replace(Request(INT8, target_named("cpu")), **options)
    assert expected in flat(planned(clipped, request))


def test_error_spread_over_many_layers_calls_for_a_wider_recipe(measure):
    names = [f"block{index}/mul" for index in range(40)]
    ranges = {name: (-25 - index, 25 + index) for index, name in enumerate(names)}
    assert "--recipe int16x8" in planned(measure(models.long_chain(40), ranges)).next_step.command


def test_a_suggestion_that_fails_or_does_not_help_is_not_printed(clipped):
    def retry(suggestion):
        if suggestion.recipe_text:
            raise QuantkitError("No kernel. Try another.")
        return Reached("ruined", 2.0, 100)

    step = planned(clipped, retry=retry).next_step
    assert (step.command, step.recipe_file) == (None, None)
    assert step.text.startswith("Nothing that was tried helps.")
    assert "(failed: No kernel); the recipe int16x8 (ruined, 2.0 dB)" in step.text
    assert "Not tried: a search for a budget" in step.text


def test_short_of_good_the_best_suggestion_is_given(clipped):
    outcomes = [Reached("poor", 12.0, 1), Reached("fair", 17.0, 2), Reached("fair", 16.0, 3)]
    step = planned(clipped, retry=lambda _: outcomes.pop(0)).next_step
    assert step.text == "Use the recipe int16x8. When tried, that gave fair, 17.0 dB, in 2 B."


def test_nothing_is_tried_for_a_huge_model(clipped):
    report = planned(replace(clipped, float_size=2 << 30), retry=pytest.fail)
    assert "Next Not tried: use" in flat(report)


def test_with_no_samples_fidelity_is_not_measured(tmp_path):
    model = models.chain()
    report = planned(verify(model, models.save(model, tmp_path), None))
    data = report.to_dict()
    assert (report.verdict, report.sqnr_db, data["fidelity"]) == ("not measured", None, [])
    assert "Fidelity not measured" in flat(report)
    assert "--data SAMPLES" in report.next_step.command
    assert "not measured" in report.to_html()


def test_names_cannot_steer_the_terminal(clipped):
    text = planned(clipped, notes=[HOSTILE], source=HOSTILE).to_text()
    assert all(line.isprintable() for line in text.split("\n"))
    assert "\\x1b[2J\\u202e" in text


def test_a_comparison_is_plain_json_with_the_layers_analyzed(clipped):
    data = json.loads(json.dumps(build_report(clipped).to_dict(), allow_nan=False))
    assert (data["version"], data["recipe"], data["worst_layers"]) == (1, "int8", [HOSTILE])
    assert [layer["bytes"] for layer in data["layers"]] == [0, 64, 64, 64, 64]
    assert {layer["precision"] for layer in data["layers"]} == {"int8"}
    assert data["layers"][2]["error"]["cause"] == "clipping"
    assert sum(data["bytes"].values()) == data["size"]


def test_a_failed_analysis_leaves_the_verdict(clipped, monkeypatch):
    def fail(*arguments, **options):
        raise QuantkitError("no kernel")

    monkeypatch.setattr(findings, "analyze_layers", fail)
    report = build_report(clipped)
    assert report.verdict == "ruined"
    assert "The layers could not be analyzed: no kernel" in report.warnings


def test_integer_inputs_print_a_scale_that_reads_back_exactly(tmp_path):
    model = models.chain()
    quantized = models.min_max(model, models.samples(model))
    graph = quantized.graphs[0]
    graph.inputs, graph.nodes = list(graph.nodes[0].outputs), graph.nodes[1:]
    parameters = graph.inputs[0].quantization
    report = planned(verify(model, models.save(quantized, tmp_path), models.samples(model)))
    scale, zero_point = flat(report).split("input x int8 scale ")[1].split()[:4:3]
    assert (parameters.scale.dtype.type(scale), int(zero_point)) == (
        parameters.scale[0],
        parameters.zero_point[0],
    )


def test_the_arena_and_ops_that_miss_the_npu_are_named(good):
    npu = Compiled(b"", "ethos-u55-128", (CpuOp("ERF", "head/erf", "int8", ""),), 3, 4096)
    text = flat(planned(replace(good, arena_bytes=12_345, latency_ms=1e3), npu=npu))
    assert "WARNING The quantized model is" not in text
    assert "Arena 12,345 bytes" in text
    assert "3 ops on ethos-u55-128, 1 on the CPU" in text
    assert "fall back from the NPU to the CPU: ERF at 'head/erf'" in text


def test_a_shared_buffer_is_counted_once():
    b = GraphBuilder()
    x = b.input("x", (1, 32))
    for _ in range(3):
        x = b.add("FULLY_CONNECTED", [x, models.normal(32, 32), None], (1, 32))
    content = export(Model.of(b.finish(x))).to_bytes()
    assert bytes_by_kind(read_tflite(content), len(content))["float32 weights"] == 32 * 32 * 4


@pytest.mark.parametrize("recipe", [precision.name for precision in BUILTIN])
def test_a_files_recipe_is_read_from_its_types(recipe, tmp_path):
    source = models.save(models.chain(("hidden", "y"), width=64), tmp_path, "float.tflite")
    data = {"x": models.normal(40, 64)}
    result = quantkit.quantize(source, data=data, recipe=recipe, effort="fast")
    result.save(tmp_path / "quantized.tflite")
    found = quantkit.compare(source, tmp_path / "quantized.tflite", data).to_dict()
    assert [layer["precision"] for layer in found["layers"][1:]] == [recipe, recipe]
    assert found["recipe"] == recipe
    assert all(layer["error"] for layer in found["layers"])
