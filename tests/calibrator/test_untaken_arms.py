from functools import reduce

import numpy as np
import pytest

from quantkit.calibrator import Statistics
from quantkit.calibrator.gathering import untaken_arms
from quantkit.errors import QuantkitError
from tests.calibrator import models
from tests.calibrator.models import ROW, branch, f32, loop, model_of, normal, statistics, times

NEVER = 1e6
X = normal(12, 4)


def with_arm(arm, threshold=NEVER):
    def build(b, x):
        chosen = branch(b, times(1, "upstream")(b, x), threshold, arm, times(1, "usual"))
        times(3, "aside")(b, x)
        return times(2, "downstream")(b, chosen)

    return model_of(build)


def nested(b, x):
    return branch(b, x, 20, times(100, "rarest"), times(10, "rare"), "inner")


def logarithm(b, x):
    return b.add("LOG", [x], ROW, name="arm")


def bad_lookup(b, x):
    row = b.add("CAST", [times(1e3, "scaled")(b, x)], ROW, "int32")
    return b.add("GATHER", [f32([1, 2]), row], ROW, name="arm")


def endless(b, x):
    return loop(b, x, 2**31 - 1, times(1, "same"), "arm")


def test_the_arm_and_what_follows_it_are_calibrated_with_a_warning():
    stats = statistics(with_arm(times(10, "arm")), X)
    assert stats["arm"].max == X.max() * 10
    assert stats["downstream"].min == X.min() * 20
    assert stats["downstream"].count == 2 * X.size
    assert {stats[name].count for name in ("x", "upstream", "aside", "usual", "arm")} == {X.size}
    [warning] = stats.warnings
    assert "then arm of IF 'if'" in warning
    assert "was calibrated" in warning


def test_one_sample_that_takes_the_arm_replaces_the_trial():
    taker = f32([[5, 5, 5, 6]])
    stats = statistics(with_arm(logarithm, 20), np.concatenate([X, taker]))
    assert not stats.warnings
    assert (stats["arm"].count, stats["downstream"].count) == (4, X.size + 4)


def test_arms_inside_an_untaken_arm_are_tried_too():
    stats = statistics(with_arm(nested), X)
    assert (stats["rare"].max, stats["rarest"].max) == (X.max() * 10, X.max() * 100)
    assert stats["downstream"].max == X.max() * 200
    assert len(stats.warnings) == 2


def test_in_a_loop_the_arm_sees_every_real_operand_and_does_not_compound():
    def step(b, x):
        flipped = times(-1, "flipped")(b, x)
        return branch(b, flipped, NEVER, times(10, "arm"), times(1, "usual"))

    # Of 5 iterations, only the second and fourth give the IF a positive operand.
    stats = statistics(model_of(lambda b, x: loop(b, x, 5, step, "y")), np.ones(ROW))
    assert (stats["arm"].min, stats["arm"].max) == (-10, 10)
    assert (stats["y"].min, stats["y"].max) == (-10, -1)


@pytest.mark.parametrize("arm", [logarithm, bad_lookup, endless])
def test_an_unsafe_arm_and_its_dependents_have_no_statistics(arm, monkeypatch):
    monkeypatch.setattr(untaken_arms, "_EXTRA_ITERATIONS", 50)
    stats = statistics(with_arm(arm), X)
    assert set(stats) == {"x", "upstream", "aside", "if/sum", "if/else/x", "usual"}
    [warning] = stats.warnings
    assert "stays in float" in warning
    with pytest.raises(QuantkitError, match="IF arm"):
        stats["downstream"]


def test_a_trial_reaches_the_next_call_and_leaves_real_state_alone():
    stats = statistics(models.remembering_branch(), np.ones((3, 4)))
    assert stats["echo"].max == 100
    assert (stats["recalled"].min, stats["recalled"].max) == (0, 50)
    # Real calls read 0, 1 and 2; so do the trials; and the two calls after a trial read 50.
    assert stats["recalled"].channel_mean[0] == (3 + 3 + 100) / 8


def test_what_an_unsafe_arm_writes_has_no_statistics_where_it_is_read():
    def build(b, x):
        models.initialize(b, models.initializer(b.names, 0))
        echo = times(2, "echo")(b, models.read(b, "recalled"))
        branch(b, x, NEVER, lambda b, x: models.assign(b, logarithm(b, x)), times(1, "usual"))
        return echo

    assert set(statistics(model_of(build), X)) == {"x", "if/sum", "if/else/x", "usual"}


@pytest.mark.parametrize("arm", [times(10, "arm"), nested, logarithm])
@pytest.mark.parametrize("threshold", [NEVER, 2])
def test_the_outcome_is_independent_of_order_and_sharding(arm, threshold, tmp_path):
    model = with_arm(arm, threshold)
    x = np.concatenate([-np.abs(X[:5]), np.abs(X[5:7]) + 1, np.full((2, 4), 0.25, np.float32)])
    whole = statistics(model, x)
    assert statistics(model, x[::-1]) == whole
    parts = []
    for part in np.split(x, [3, 5, 7]):
        statistics(model, part).save(tmp_path / "part")
        parts.append(Statistics.load(tmp_path / "part"))
    for order in (parts, parts[::-1]):
        merged = reduce(Statistics.merge, order)
        assert merged == whole
        assert (dict(merged), merged.warnings) == (dict(whole), whole.warnings)
