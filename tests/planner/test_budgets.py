"""Budgets, and plans that are saved, edited and applied again."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from quantkit.data import open_dataset
from quantkit.errors import QuantkitError
from quantkit.execution import MICRO, Program
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.planner.budget.judge import Judge
from quantkit.planner.stored.plan_file import load_plan, save_plan
from quantkit.precision import FLOAT, INT8
from quantkit.working.request import Budget, LayerRule
from tests.planner.kit import Net, mlp, noise, quantized, small_cnn


def within(model, recipe="int8", effort="standard", target="cpu", integer_only=False, **limits):
    held = open_dataset(noise(model, 32, seed=7), model)
    options = {"target": target, "integer_only": integer_only}
    return quantized(
        model, recipe, effort=effort, budget=Budget(**limits), held_out=held, **options
    )


def one_touchy_layer():
    """Its large, cancelling weights magnify whatever error the second layer's input has."""
    net = Net()
    x = net.dense(net.input("x", (1, 4, 32)), 32, "first", "RELU")
    twice = net.dense(
        x,
        64,
        "double",
        weights=np.tile(net.normal(32, 32, std=0.2), (2, 1)) + net.normal(64, 32, std=0.005),
        bias=np.zeros(64),
    )
    x = net.dense(twice, 32, "touchy", weights=np.hstack([np.eye(32), -np.eye(32)]) * 30)
    return net.model(net.dense(net.dense(x, 32, "calm", "RELU"), 8, "head"))


def test_a_budget_that_is_already_met_changes_nothing():
    assert within(mlp(), min_sqnr=20).content == quantized(mlp()).content


def test_only_the_touchy_layers_leave_int8():
    assert quantized(one_touchy_layer()).sqnr() < 20
    result = within(one_touchy_layer(), min_sqnr=25)
    assert result.sqnr() > 24
    assert not result.layer("touchy").precision.static
    assert result.layer("touchy").reason == "chosen to meet the budget"
    assert result.layer("head").precision.name == "int8"
    assert sum(point.chosen for point in result.plan.trade_offs) == 1


def test_integer_only_widens_to_int16():
    result = within(mlp(), integer_only=True, min_sqnr=36)
    assert result.float_ops == []
    assert ("int16", "int8") in result.matrix_types
    assert result.sqnr() > 35


@pytest.mark.parametrize("recipe", ["int8", "dynamic-int8"])
def test_a_size_limit_takes_only_some_layers_to_4_bits(recipe):
    limit = len(quantized(mlp(), recipe).content) - 1000
    result = within(mlp(), recipe, max_size=limit)
    assert len(result.content) <= limit
    assert {weights for _, weights in result.matrix_types} == {"int4", "int8"}


def test_a_size_limit_needs_no_data():
    limit = len(quantized(mlp(), "dynamic-int8", None).content) - 1000
    assert (
        len(quantized(mlp(), "dynamic-int8", None, budget=Budget(max_size=limit)).content) <= limit
    )


def test_optimizing_size_gives_a_smaller_file_that_still_meets_the_budget():
    result = within(mlp(), min_sqnr=17, optimize="size")
    assert len(result.content) < len(within(mlp(), min_sqnr=17).content)
    assert result.sqnr() > 16


def test_the_held_out_samples_must_meet_the_budget_too():
    net = Net()
    model = net.model(net.dense(net.input("x", (1, 4, 16)), 8, bias=np.zeros(8)))
    quiet = noise(model, 32, std=0.05, seed=7)
    plain = quantized(model, effort="fast")
    assert plain.sqnr(quiet) < 20 < 30 < plain.sqnr()
    held = open_dataset(quiet, model)
    result = quantized(model, effort="fast", budget=Budget(min_sqnr=25), held_out=held)
    assert result.matrix_types == {("float32", "float32")}
    assert result.sqnr(quiet) > 25


def test_a_metric_is_confirmed_on_its_other_half():
    model, asked = one_touchy_layer(), set()
    feed = {"x": noise(model, 1, seed=9)["x"]}
    exact = LiteRTSession(quantized(model, "float").content).run("serving_default", feed)["head"]

    def metric(path, half):
        asked.add(half)
        found = LiteRTSession(path.read_bytes()).run("serving_default", feed)["head"]
        return -float(np.abs(found - exact).max()) * (4 if half == "confirm" else 1)

    result = within(model, max_drop=0.2, metric=metric)
    assert asked == {"search", "confirm"}
    assert (
        np.abs(LiteRTSession(result.content).run("serving_default", feed)["head"] - exact).max()
        <= 0.05
    )


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({"max_size": 500}, r"--max-size 500: the smallest file takes [\d,]+ bytes"),
        ({"min_sqnr": 60, "max_size": 14000}, r"the best reached is \d\d\.\d dB within the other"),
    ],
)
def test_an_impossible_budget_gives_the_best_figure(limits, message):
    with pytest.raises(QuantkitError, match=message):
        within(mlp(), **limits)


def test_a_budget_is_still_checked_when_rules_fix_every_layer():
    model = mlp()
    rules = {node.name: LayerRule("rule 1", INT8) for node in model.nodes()}
    assert quantized(model, effort="fast", rules=rules, budget=Budget(min_sqnr=20)).sqnr() > 20
    with pytest.raises(QuantkitError, match="the smallest file takes"):
        quantized(model, effort="fast", rules=rules, budget=Budget(max_size=500))


def test_a_sketch_that_fits_does_not_count_once_its_full_build_does_not(monkeypatch):
    measure = Judge.measure

    def larger_in_full(self, plan, confirm):
        return replace(measure(self, plan, confirm), size=50_001 if confirm else 50_000)

    monkeypatch.setattr(Judge, "measure", larger_in_full)
    with pytest.raises(QuantkitError, match="the smallest file takes 50,001 bytes"):
        within(mlp(), effort="fast", max_size=50_000)


def test_an_arena_limit(tmp_path):
    with Program(MICRO) as micro:

        def arena(path):
            micro.load_file(path)
            return micro.arena_bytes()

        def arena_of(result):
            path = tmp_path / f"{id(result)}.tflite"
            path.write_bytes(result.content)
            return arena(path)

        options = {"target": "micro", "effort": "fast", "arena": arena}
        plain = arena_of(quantized(small_cnn(), target="micro", effort="fast"))
        assert (
            arena_of(within(small_cnn(), "int16x8", max_arena=plain + 64, **options)) <= plain + 64
        )
        with pytest.raises(QuantkitError, match="the smallest arena takes"):
            within(small_cnn(), max_arena=plain // 2, **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    result = quantized(small_cnn(), rules={"head": LayerRule("rule 1", FLOAT)})
    path = tmp_path_factory.mktemp("plan") / "plan.json"
    save_plan(result.plan, path)
    return result, path


def edited(path, folder, change):
    document = json.loads(path.read_text())
    change(document)
    (folder / "edited.json").write_text(json.dumps(document), encoding="utf-8-sig")
    return folder / "edited.json"


def test_a_saved_plan_gives_the_same_file(saved):
    result, path = saved
    assert quantized(small_cnn(), "float", saved=load_plan(path)).content == result.content


def test_an_edited_plan_changes_that_layer(saved, tmp_path):
    path = edited(saved[1], tmp_path, lambda plan: plan["layers"][0].update(precision="FP16"))
    result = quantized(small_cnn(), saved=load_plan(path))
    assert result.float_ops == ["CONV_2D", "FULLY_CONNECTED"]
    assert result.sqnr() > 30


def test_version_1_plans_stay_readable():
    plan = load_plan(Path(__file__).with_name("plan-v1.json"))
    assert plan.rules["head"].precision == FLOAT
    result = quantized(small_cnn(), saved=plan)
    assert result.float_ops == ["FULLY_CONNECTED"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan: plan.update(version=2), "Upgrade quantkit"),
        (lambda plan: plan.update(model="0"), "another model"),
        (lambda plan: plan.pop("layers"), "'layers' is missing"),
        (lambda plan: plan["methods"].append("magic"), "no method 'magic'"),
        (lambda plan: plan["widened"].append("nowhere"), "starts no island"),
        (lambda plan: plan["layers"][0].update(name="typo"), "'typo'"),
        (lambda plan: plan["layers"][0].update(precision="int3"), "no precision 'int3'"),
        (lambda plan: plan["rules"]["head"].update(range=[1]), r"not \[low, high\]"),
        (lambda plan: plan["rules"]["head"].update(range=[0, np.inf]), r"not \[low, high\]"),
        (lambda plan: plan["rules"]["head"].update(range=[0, 10**400]), r"not \[low, high\]"),
    ],
)
def test_a_bad_plan_names_its_fault(saved, tmp_path, change, message):
    with pytest.raises(QuantkitError, match=message):
        quantized(small_cnn(), saved=load_plan(edited(saved[1], tmp_path, change)))
