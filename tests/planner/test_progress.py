"""The searches count their steps, so that a long run can show its time left."""

from contextlib import contextmanager

import pytest

from quantkit import progress
from tests.planner.kit import Net, mlp, noise, quantized
from tests.planner.test_budgets import one_touchy_layer, within


@contextmanager
def counts_of(wanted):
    counts = []

    def listener(stage, done, total):
        if stage == wanted and done is not None:
            counts.append((done, total))

    with progress.listen(listener):
        yield counts


def last_count(counts):
    """The steps since the count last began at 0."""
    assert all(done < total for done, total in counts)
    start = max(at for at, (done, _) in enumerate(counts) if done == 0)
    done, totals = zip(*counts[start:], strict=True)
    assert done == tuple(range(len(done))) and list(totals) == sorted(totals)
    return totals


def test_the_total_grows_to_hold_a_step_that_was_not_expected():
    steps = progress.Steps("Searching")
    steps.expect(1)
    with counts_of("Searching") as counts:
        steps.begin()
        steps.begin()
        steps.expect(2)
        steps.begin()
    assert counts == [(0, 1), (1, 2), (2, 4)]


def test_a_search_for_accuracy_foresees_its_steps():
    with counts_of("Searching for the budget") as counts:
        within(one_touchy_layer(), effort="fast", min_sqnr=25)
    totals = last_count(counts)
    # The first step tries the recipe as it is.
    assert len(totals) > 4 and totals[1] == pytest.approx(len(totals), abs=2)


def test_a_search_for_size_ends_on_its_last_step():
    limit = len(quantized(mlp(), effort="fast").content) - 1000
    with counts_of("Searching for the budget") as counts:
        within(mlp(), effort="fast", max_size=limit)
    totals = last_count(counts)
    assert totals[-1] == len(totals) > 1


def test_a_blend_foresees_its_steps():
    net = Net()
    x = net.dense(net.dense(net.input("x", (1, 4, 64)), 64, "first"), 8, "second")
    model = net.model(net.op("SIN", net.op("MUL", x, 40)))
    with counts_of("Choosing precisions") as counts:
        quantized(model, data=noise(model, 80), chooses=True)
    totals = last_count(counts)
    assert len(totals) > 2 and totals[0] == pytest.approx(len(totals), abs=1)
