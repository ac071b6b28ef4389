"""Refinement by gradient, which runs TensorFlow in a worker."""

import numpy as np
import pytest

from quantkit.calibrator import calibrate
from quantkit.data import Share, Splits, open_dataset
from quantkit.exporter import export
from quantkit.planner.builder import PlanBuilder
from quantkit.planner.choices import Choices
from quantkit.planner.weights import refinement
from quantkit.rewriter import rewrite
from tests.planner.kit import Net, Quantized, noise, request_for

ROUNDED = Choices(frozenset(["bias-correction", "compensated-rounding"]))
REFINED = ROUNDED.using("gradient-refinement")


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(refinement, "_MOST_STEPS", 360)


def network(width=48):
    net = Net()
    x = net.dense(net.input("x", (1, 8, 6)), width, "first", "RELU")
    x = net.op("ADD", net.dense(net.dense(x, width, "second", "RELU"), width, "third"), x)
    x = net.dense(net.dense(x, width, "fourth", "RELU"), 4, "head")
    # TensorFlow is not asked to follow SIN, so its input is where the lesson ends.
    return net.model(net.op("SIN", net.op("MUL", x, 0.1)))


def builder_for(model, recipe, target="cpu", tuning=0.2):
    data = open_dataset(noise(model, 320), model)
    samples = Splits.of(data).tuning_on(Share(tuning, 64, 64))
    request = request_for(recipe, target, effort="max")
    return PlanBuilder(model, request, calibrate(model, data, storable=False), samples)


def built(builder, choices):
    plan = builder.plan(choices)
    return Quantized(builder.model, plan, export(rewrite(plan)).to_bytes())


# A narrower layer would get no table.
@pytest.mark.parametrize("recipe, target, width", [("w4a8", "cpu", 48), ("w2a8", "micro", 80)])
def test_it_gains_on_unseen_samples_and_keeps_the_format(recipe, target, width):
    builder = builder_for(network(width), recipe, target)
    # The search may build another finalist in between.
    other = ROUNDED.using("equalization")
    rounded, _, refined = (built(builder, choices) for choices in (ROUNDED, other, REFINED))
    assert refined.sqnr() > rounded.sqnr() + 0.1
    assert "gradient-refinement" in refined.methods - rounded.methods
    assert refined.matrix_types == rounded.matrix_types
    assert built(builder, ROUNDED).content == rounded.content
    second = next(node for node in refined.plan.layers if node.name == "second")
    stored = refined.plan.read[second, 1]
    assert stored.dtype == ("int4" if recipe == "w4a8" else "int8")
    assert len(np.unique(stored.values)) <= (16 if recipe == "w4a8" else 4)
    if recipe == "w4a8":
        assert built(builder, REFINED).content == refined.content


def test_with_no_tuning_samples_it_steps_aside():
    builder = builder_for(network(), "w4a8", tuning=0)
    refined = built(builder, REFINED)
    assert refined.content == built(builder, ROUNDED).content
    assert any("gradient-refinement left out" in x and "too few" in x for x in refined.plan.notes)


def test_gradients_that_are_not_finite_are_named():
    net = Net()
    x = net.dense(net.input("x", (1, 8, 32)), 32, "first", "RELU")
    model = net.model(net.dense(net.op("SQRT", net.op("MUL", x, x)), 32, "head"))
    builder = builder_for(model, "w4a8")
    refined = built(builder, REFINED)
    assert refined.content == built(builder, ROUNDED).content
    assert any("gradients are not finite" in note for note in refined.plan.notes)
