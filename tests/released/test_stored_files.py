"""Statistics, plans and recipe files of a release still open, and still do what they did."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

import quantkit
from tests.released.flatbuffer import WEIGHT_OPS
from tests.released.models import EXAMPLES
from tests.released.outcomes import RELEASES, Subject

# Another CPU's float kernels tip a few roundings the other way.
CHANCE_DB = 1.5


def stored(*patterns: str):
    files = sorted(file for release in RELEASES for x in patterns for file in release.glob(x))
    assert files
    return pytest.mark.parametrize("file", files, ids=lambda file: "/".join(file.parts[-3:]))


@pytest.fixture(scope="module")
def subject_of(tmp_path_factory):
    build = functools.cache(lambda name: Subject(EXAMPLES[name], tmp_path_factory.mktemp(name)))
    return lambda file: build(file.parent.name)


def outcomes(file: Path, subject: Subject) -> tuple[dict, dict]:
    """What the file gives now, and what it gave in its release."""
    found = subject.outcome(subject.apply(file))
    released = json.loads(file.with_name("outcomes.json").read_text())
    return found, released[file.name]


def assert_as_released(found: dict, released: dict) -> None:
    for output, sqnr in released["sqnr_db"].items():
        assert found["sqnr_db"][output] > sqnr - CHANCE_DB
    assert found["io"] == released["io"]
    assert _types(found["kernels"]) == _types(released["kernels"])
    _assert_same_layers(found["layers"], released["layers"])


def _types(kernels: list[dict]) -> list[str]:
    return sorted(str(kernel | {"input_scale": None}) for kernel in kernels)


def _scales(kernels: list[dict]) -> list[float]:
    return sorted(kernel["input_scale"] for kernel in kernels if kernel.get("input_scale"))


def _assert_same_layers(found: list[dict], released: list[dict]) -> None:
    """A fusion may rename a layer with weights, and remove another. Methods may reach further."""
    weighted = ([x for x in layers if x["op"] in WEIGHT_OPS] for layers in (found, released))
    pairs = list(zip(*weighted, strict=True))
    by_name = {(layer["name"], layer["op"]): layer for layer in found}
    pairs += [(by_name[key], x) for x in released if (key := (x["name"], x["op"])) in by_name]
    for now, then in pairs:
        assert (now["op"], now["precision"]) == (then["op"], then["precision"]), then["name"]
        # Once a layer's activation is fused into it, no reader is left to limit its range.
        moot = {"consumer-limits"} if now["name"] != then["name"] else set()
        assert set(now["methods"]) >= set(then["methods"]) - moot, then["name"]


@stored("*/ranges.stats")
def test_statistics_hold_what_calibration_finds_and_merge_with_it(file, subject_of):
    subject, stats = subject_of(file), quantkit.Statistics.load(file)
    stats.check_matches(subject.model)
    fresh = subject.calibrate()
    merged = stats.merge(fresh)
    assert merged.sample_count == 2 * stats.sample_count > 0
    assert stats.keys() & fresh.keys()
    for name in stats.keys() & fresh.keys():
        then, now = stats[name], fresh[name]
        assert merged[name].count == 2 * then.count
        assert then.histogram()[1].sum() == pytest.approx(now.histogram()[1].sum())
        for field in ("min", "max", "channel_min", "channel_max", "channel_mean"):
            np.testing.assert_allclose(getattr(then, field), getattr(now, field), 1e-3, 1e-3)


@stored("*/ranges.stats", "*/*.toml")
def test_statistics_and_recipe_files_give_the_same_types_and_scales(file, subject_of):
    found, released = outcomes(file, subject_of(file))
    assert_as_released(found, released)
    assert _scales(found["kernels"]) == pytest.approx(_scales(released["kernels"]), rel=0.01)


@stored("*/*.plan.json")
def test_a_plan_makes_the_same_choices(file, subject_of):
    assert_as_released(*outcomes(file, subject_of(file)))


@stored("outliers/wide.plan.json")
def test_a_plan_can_be_edited_at_the_ops_that_the_planner_added(file, subject_of, tmp_path):
    subject, plan = subject_of(file), json.loads(file.read_text())
    own = quantkit.Statistics.load(file.with_name("ranges.stats"))
    edited = [x for x in plan["layers"] if x["name"] not in own and x["precision"] == "float"]
    assert edited
    for layer in edited:
        layer["precision"] = "int16x8"
    (tmp_path / "edited.json").write_text(json.dumps(plan))
    result = subject.apply(tmp_path / "edited.json")
    result.save(tmp_path / "out.tflite", plan=tmp_path / "saved.json")
    saved = json.loads((tmp_path / "saved.json").read_text())
    assert sum(layer["precision"] == "int16x8" for layer in saved["layers"]) == len(edited)


@stored("variables/*.stats")
def test_statistics_of_another_model_are_refused(file, subject_of):
    other = subject_of(file.parents[1] / "fed_back" / file.name)
    with pytest.raises(quantkit.QuantkitError, match="another model"):
        other.apply(file)


@stored("variables/*.plan.json")
def test_a_plan_for_another_model_is_refused(file, subject_of):
    other = subject_of(file.parents[1] / "fed_back" / file.name)
    with pytest.raises(quantkit.QuantkitError, match="another model"):
        other.apply(file)
