"""The score that `--max-drop` limits."""

import math
from contextlib import ExitStack

import numpy as np
import pytest

import quantkit
from quantkit.api.budget_options import BudgetOptions
from quantkit.api.delivery import Delivery
from quantkit.api.metrics import Top1
from quantkit.api.run_options import RunOptions
from quantkit.data import Sample
from quantkit.execution.runtimes.litert import LiteRTSession
from tests.front import models


@pytest.fixture
def scorer(folder):
    """Gives the budget's metric for the float model, by half, and the limits that it came from."""
    with ExitStack() as resources:

        def scorer(eval_data=None, metric=None, evaluate=None):
            limits = BudgetOptions(None, 1.0, eval_data, metric, evaluate, None, None, None)
            feeding = RunOptions.of(quantkit.DataOptions(max_samples=5), None, ())
            model, delivery = quantkit.load("model.tflite"), Delivery.of("cpu", None, None, False)
            budget = resources.enter_context(limits.budget(model, feeding, delivery))
            return lambda half: budget.metric(folder / "model.tflite", half), limits

        yield scorer


@pytest.fixture
def labelled(folder):
    """100 samples, with the float model's own answers."""
    x, session = models.samples(100), LiteRTSession(folder / "model.tflite")
    return x, np.array([session.run("serving_default", {"x": v[None]})["y"].argmax() for v in x])


def test_top_1_is_in_points_over_two_halves(scorer, labelled):
    x, labels = labelled
    labels[:30] = (labels[:30] + 1) % 8
    score, limits = scorer({"x": x, "label": labels})
    assert score("search") + score("confirm") == pytest.approx(2 * 70)
    assert limits.warnings() == []


def test_labels_that_no_model_matches_are_pointed_out(scorer, labelled):
    x, labels = labelled
    score, limits = scorer({"x": x, "label": (labels + 1) % 8})
    assert score("search") == 0
    assert "about chance" in limits.warnings()[0]


def test_a_users_metric_sees_disjoint_halves_with_their_labels(scorer, labelled):
    x, answers = labelled
    seen = []

    def metric(outputs, labels):
        seen.append(set(labels))
        return np.mean(
            [y["y"].argmax() == answers[i] for y, i in zip(outputs, labels, strict=True)]
        )

    score, _ = scorer({"x": x, "label": np.arange(100)}, metric)
    assert score("search") == score("confirm") == 1
    assert len(seen[0]) == len(seen[1]) == 50
    assert seen[0] | seen[1] == set(range(100))


def test_a_function_of_the_file_is_said_to_share_its_data(scorer, folder):
    score, limits = scorer(evaluate=lambda path: path.stat().st_size)
    assert score("confirm") == (folder / "model.tflite").stat().st_size
    assert "on the same data" in limits.notes()[0]


def test_a_metric_must_give_a_number(scorer):
    assert scorer(evaluate=lambda path: math.nan)[0]("search") == -math.inf
    with pytest.raises(quantkit.QuantkitError, match="must return a number, not None"):
        scorer(evaluate=lambda path: None)[0]("search")


def test_too_few_samples_to_halve(scorer):
    with pytest.raises(quantkit.QuantkitError, match="has 3 samples"):
        scorer({"x": models.samples(3), "label": np.zeros(3, int)})


def top_1(output, label, probabilities=False):
    call = Sample("s", {}, label=np.array(label)), {"y": np.array(output)}
    return Top1({"s": ("y", probabilities)}).score(iter([call]))


@pytest.mark.parametrize(
    ("output", "label", "probabilities", "points"),
    [
        ([[0.1, 0.9, 0.0]], [0, 1, 0], False, 100),
        ([[0.1, 0.9], [0.8, 0.2]], [1, 1], False, 50),
        ([[[0.1, 0.9], [0.8, 0.2], [0.0, 1.0], [0.0, 1.0]]], [1, 0, 1, 0], False, 75),
        ([[0.3]], 1, False, 100),
        ([[0.3]], 1, True, 0),
        ([7], 7, False, 100),
    ],
)
def test_forms_of_outputs_and_labels(output, label, probabilities, points):
    assert top_1(output, label, probabilities) == points


@pytest.mark.parametrize(
    ("label", "message"), [(3, "classes are 0 to 2"), (0.5, "is 0.5"), ([1, 2], "has shape")]
)
def test_labels_that_cannot_be_classes(label, message):
    with pytest.raises(quantkit.QuantkitError, match=message):
        top_1([[0.1, 0.9, 0.0]], label)
