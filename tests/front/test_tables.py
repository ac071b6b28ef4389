"""`w3a8` and `w2a8` from the command line, and the budgets that come to them."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest

import quantkit
from quantkit.execution import MICRO, Program
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.importer.tflite import read_tflite
from quantkit.ir.tables import DECODE
from quantkit.planner.packing import cheapest, cheapest_exactly
from quantkit.report import advice
from tests.planner.kit import Net, noise

MICRO_RUN = "quantize model.tflite --data data.npz --target micro --effort fast -o q.tflite"
RULES = 'version = 1\nrecipe = "int8"\n[[rule]]\nlayer = "quiet"\nprecision = "w2a8"'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The output is the sum of four layers, of which "loud" matters most and "quiet" least."""
    net = Net()
    x = net.input("x", (1, 128))
    parts = [
        net.dense(x, 64, name, weights=net.normal(64, 128, std=std), bias=np.zeros(64))
        for name, std in {"loud": 0.2, "first": 0.05, "second": 0.05, "quiet": 0.005}.items()
    ]
    model = net.model(net.op("ADD", net.op("ADD", *parts[:2]), net.op("ADD", *parts[2:]), name="y"))
    monkeypatch.chdir(tmp_path)
    # Each suggestion for a poor file is a run of its own.
    monkeypatch.setattr(advice, "_MOST_TRIED", 1)
    export(model).write(tmp_path / "model.tflite")
    np.savez("data.npz", **noise(model, 200))
    return tmp_path


def decode_count(path="q.tflite"):
    return sum(node.custom_code == DECODE for node in read_tflite(Path(path)).nodes())


def precisions(report):
    layers = (layer for layer in report["layers"] if layer["op"] == "FULLY_CONNECTED")
    return {layer["name"]: layer["precision"] for layer in layers}


@pytest.mark.parametrize("bits", [2, 3])
def test_the_report_accounts_for_the_file(bits, run):
    recipe = f"w{bits}a8"
    report = run(f"{MICRO_RUN} --recipe {recipe} --json --report r.html").json
    assert set(precisions(report).values()) == {recipe} == {report["recipe"]}
    assert report["bytes"]["table indices"] == 4 * 8192 * bits // 8
    assert sum(report["bytes"].values()) == report["size"] == Path("q.tflite").stat().st_size
    assert all(layer["error"] for layer in report["layers"])
    assert "AddDecode()" in Path("r.html").read_text("utf-8")

    compared = run("compare model.tflite q.tflite --data data.npz --target micro --json").json
    assert (compared["recipe"], precisions(compared)) == (recipe, precisions(report))
    loud = max(compared["layers"], key=lambda layer: layer["error"]["share"])
    assert (loud["name"], loud["error"]["cause"]) == ("loud", "weights")
    assert 8192 * bits / 8 < loud["bytes"] < 8192 * (bits + 1) / 8

    described = run("inspect q.tflite --json").json
    assert described["parameters"][f"{bits}-bit table-coded"] == 4 * 8192
    assert described["ops"][DECODE] == 4
    stored = [layer["weights"]["dtype"] for layer in described["layers"] if layer["weights"]]
    assert stored.count(f"{bits}-bit table-coded") == 4


def test_the_summary_and_the_c_source_register_the_op(run):
    summary = " ".join(run(f"{MICRO_RUN} --recipe w3a8 --c-source net.cc").stdout.split())
    assert f"must register the custom op {DECODE}" in summary
    assert "resolver.AddDecode()" in Path("net_interpreter.h").read_text()
    arena = int(Path("net.h").read_text().split("#define NET_ARENA_SIZE")[1].split()[0])
    assert arena > 8192
    with Program(MICRO) as micro:
        micro.load_file(Path("q.tflite"), arena=arena)
    assert DECODE not in run(f"{MICRO_RUN} --recipe w4a8").stdout


@pytest.mark.parametrize(
    "other", ["--target cpu", "--target gpu", "--target ethos-u", "--oldest-runtime litert-1.2"]
)
def test_another_target_says_why_it_cannot(other, run):
    Path("rules.toml").write_text(RULES)
    for recipe in "w3a8", "rules.toml":
        error = run(f"quantize model.tflite --data data.npz -o q.tflite {other} --recipe {recipe}")
        assert DECODE in error.error and "--target micro" in error.error


def test_a_rule_gives_one_layer_a_table_and_its_file_is_for_micro_alone(run):
    Path("rules.toml").write_text(RULES)
    report = run(f"{MICRO_RUN} --recipe rules.toml --json --save-plan plan.json").json
    assert (precisions(report)["quiet"], decode_count()) == ("w2a8", 1)
    assert "--target micro" in run("compare model.tflite q.tflite --data data.npz").error
    assert "already quantized" in run("quantize q.tflite -o again.tflite").error
    replay = "quantize model.tflite --data data.npz -o again.tflite --plan plan.json"
    assert DECODE in run(replay).error


def test_a_budget_takes_tables_only_below_what_builtin_ops_reach(run):
    smallest = run(f"{MICRO_RUN} --recipe w4a8 --json").json["size"]
    for budget in f"--max-size {smallest}", "--min-sqnr 3 --optimize size":
        assert run(f"{MICRO_RUN} {budget} --json").json["size"] <= smallest
        assert decode_count() == 0
    assert run(f"{MICRO_RUN} --max-size {smallest - 100} --json").json["size"] <= smallest - 100
    assert decode_count() > 0
    assert "the smallest file takes" in run(f"{MICRO_RUN} --max-size 8kB").error


def test_a_budget_spends_its_bytes_where_they_matter_and_its_plan_replays(run):
    limit = run(f"{MICRO_RUN} --recipe w3a8 --json").json
    report = run(f"{MICRO_RUN} --max-size {limit['size']} --json --save-plan plan.json").json
    assert limit["size"] - 1024 < report["size"] <= limit["size"]
    assert (precisions(report)["loud"], precisions(report)["quiet"]) == ("w4a8", "w2a8")
    assert report["sqnr_db"] > limit["sqnr_db"]
    assert json.loads(Path("plan.json").read_text())["recipe"] == "w3a8"
    run("quantize model.tflite --data data.npz --target micro -o again.tflite --plan plan.json")
    assert Path("again.tflite").read_bytes() == Path("q.tflite").read_bytes()


def test_a_callback_that_runs_litert_can_score_a_budget_with_tables(folder):
    def evaluate(path):
        outputs = LiteRTSession(path).run("serving_default", {"x": np.ones((1, 128), np.float32)})
        return float(np.isfinite(outputs["y"]).all())

    options = {"target": "micro", "effort": "fast", "max_drop": 0, "evaluate": evaluate}
    quantkit.quantize("model.tflite", "data.npz", max_size=18_000, **options).save("q.tflite")
    assert decode_count() > 0


def test_tables_make_room_for_the_layer_that_accuracy_needs_in_8_bits(run):
    narrow = run(f"{MICRO_RUN} --recipe w4a8 --json").json
    size, least = narrow["size"] + 2000, narrow["sqnr_db"] + 2
    report = run(f"{MICRO_RUN} --max-size {size} --min-sqnr {least} --json").json
    assert report["size"] <= size and report["sqnr_db"] >= least
    assert precisions(report)["loud"] == "int8" and decode_count() > 0


def test_a_budget_counts_the_arena_that_decoding_needs(run, folder):
    net = Net()
    x = net.dense(net.input("x", (1, 256)), 64, "large")
    for index in range(8):
        x = net.dense(x, 64, f"small{index}")
    model = net.model(x)
    export(model).write(folder / "model.tflite")
    np.savez("data.npz", **noise(model, 100))
    free = run(f"{MICRO_RUN} --max-size 38kB --json").json
    assert precisions(free)["large"] != "int8"
    limit = free["arena_bytes"] - 6000
    report = run(f"{MICRO_RUN} --max-size 38kB --max-arena {limit} --json").json
    assert report["size"] <= 38000 and report["arena_bytes"] <= limit
    assert precisions(report)["large"] == "int8" and decode_count() > 0
    assert "--max-arena" in run(f"{MICRO_RUN} --max-size 25kB --max-arena {limit}").error


@pytest.mark.parametrize("seed", range(5))
def test_the_exact_packing_is_the_best_of_all(seed):
    random, rows = np.random.default_rng(seed), np.arange(5)
    size = random.integers(1, 200, (5, 1)) * np.float64([2, 3, 4, 8])
    price = random.exponential(size=(5, 1)) * [16, 4, 1, 0.01]
    price[0, 3], room = np.inf, size[:, 1].sum()
    fitting = (c for c in product(range(4), repeat=5) if size[rows, c].sum() <= room)
    best = min(fitting, key=lambda columns: price[rows, columns].sum())
    assert cheapest_exactly(price, size, room) == best
    assert cheapest_exactly(price, size, 1) == cheapest(price, size, 1) == (0,) * 5


def test_joined_names_are_cut_short_and_layers_are_still_told_apart(run, folder):
    net = Net()
    x = net.input("x;in", (1, 128))
    names = [f"block;{'scope/' * 40}{name}" for name in ("loud", "quiet")]
    parts = [
        net.dense(x, 64, name, weights=net.normal(64, 128, std=std))
        for name, std in zip(names, (0.2, 0.005), strict=True)
    ]
    model = net.model(net.op("ADD", *parts, name="y;out"))
    export(model).write(folder / "model.tflite")
    np.savez("data.npz", **noise(model, 100))
    report = run(f"{MICRO_RUN} --recipe w3a8 --json --report r.html").json
    assert b"scope/" not in Path("q.tflite").read_bytes()
    graph = read_tflite(Path("q.tflite")).graphs[0]
    assert [tensor.name for tensor in (*graph.inputs, *graph.outputs)] == ["x;in", "y;out"]
    shares = {layer["name"]: layer["error"]["share"] for layer in report["layers"]}
    assert shares[names[0]] > 0.9 > 0.01 > shares[names[1]]


def test_with_statistics_alone_a_budget_narrows_the_layers_evenly(run):
    run("calibrate model.tflite --data data.npz -o model.stats")
    line = "quantize model.tflite --stats model.stats --target micro -o q.tflite --json"
    size = run(f"{line} --recipe w3a8").json["size"]
    assert set(precisions(run(f"{line} --max-size {size + 200}").json).values()) == {"w3a8"}
