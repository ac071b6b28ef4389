import tracemalloc

import numpy as np
import pytest
from scipy.special import rel_entr, softmax

from quantkit.fidelity import LIMIT_DB, Fidelity, Grade
from quantkit.fidelity.classes import kl_divergence
from quantkit.fidelity.estimates import estimate
from quantkit.fidelity.parts import Part
from quantkit.fidelity.tally import PartTally
from tests.verifier.models import normal


def measure(kind, *pairs):
    tally = PartTally("", Part("y", "y", kind), kl_divergence)
    for expected, actual in pairs:
        tally.add(np.asarray(expected), np.asarray(actual))
    return estimate([tally])


@pytest.mark.parametrize("kind", ["logits", "probabilities"])
def test_figures_equal_their_definitions_across_samples_and_chunks(kind):
    a = normal(2, 40, 9000)
    b = a + 0.3 * normal(2, 40, 9000, seed=1)
    p, q = softmax(a.astype(float), -1), softmax(b.astype(float), -1)
    if kind == "probabilities":
        a, b = p, q
    found = measure(kind, *zip(a, b, strict=True))
    assert found.sqnr_db == pytest.approx(10 * np.log10(np.sum(a**2) / np.sum((a - b) ** 2)), 1e-4)
    assert found.agreement == np.mean(a.argmax(-1) == b.argmax(-1))
    assert found.kl == pytest.approx(rel_entr(p, q).sum(-1).mean(), 1e-3)


def test_large_logits_take_less_memory_than_one_copy():
    a = normal(1, 128, 50257)
    tracemalloc.start()
    found = measure("logits", (a, a))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (found.sqnr_db, found.agreement, found.kl) == (LIMIT_DB, 1, 0)
    assert peak < a.nbytes / 2


def test_probabilities_that_round_to_zero_are_no_large_divergence():
    p = softmax(3 * normal(20, 1000), -1)
    assert measure("probabilities", (p, np.rint(p * 256) / 256)).kl < 0.05
    assert measure("probabilities", (p, np.rint(p[::-1] * 256) / 256)).kl > 1


def test_classes_ruled_out_by_infinity_are_left_out():
    found = measure("logits", ([[3.0, 4, -np.inf]], [[3.5, 4, -np.inf]]))
    assert (found.sqnr_db, found.agreement) == (pytest.approx(20), 1)
    assert 0 < found.kl < 0.1


def test_indices_are_right_or_wrong():
    found = measure("indices", ([1000, 2000, 3000, 7], [1001, 2000, 3000, 7]))
    assert (found.sqnr_db, found.agreement, found.grade) == (None, 0.75, Grade.POOR)


def test_an_output_of_another_size_counts_as_lost():
    assert measure("values", ([1.0, 2], [1.0, 2, 3])).sqnr_db == 0


def test_an_all_zero_reference_measures_nothing():
    assert not measure("logits", ([[0.0, 0]], [[0.0, 1]])).measured


@pytest.mark.parametrize(
    ("figures", "grade"),
    [
        ((9.9,), Grade.RUINED),
        ((12,), Grade.POOR),
        ((18,), Grade.FAIR),
        ((20,), Grade.GOOD),
        # Logits that read well, with the wrong classes on top.
        ((10.9, 0.08, 7.0), Grade.RUINED),
        ((25, 0.3, 2.0), Grade.RUINED),
        # Noisy logits, with the right classes on top.
        ((8, 0.9, 0.2), Grade.POOR),
        ((18.4, 0.94, 0.03), Grade.FAIR),
        # Near-ties that flip.
        ((35, 0.5, 1e-4), Grade.GOOD),
    ],
)
def test_grades(figures, grade):
    assert Fidelity("", "y", "logits", *figures).grade == grade


def groups_of(kind, expected, actual):
    groups = [PartTally("", Part("y", "y", kind), kl_divergence, by_column=True) for _ in expected]
    for group, *pair in zip(groups, expected, actual, strict=True):
        group.add(*pair)
    return groups


def test_intervals_cover_the_true_figure_about_as_often_as_they_claim():
    covered = 0
    for seed in range(0, 200, 2):
        y = normal(16, 1, 4, seed=seed)
        found = estimate(groups_of("values", y, y + 0.1 * normal(16, 1, 4, seed=seed + 1)))
        covered += found.sqnr_interval_db[0] < 20 < found.sqnr_interval_db[1]
    assert 85 <= covered < 100


def test_the_grade_goes_by_the_worse_end():
    y = normal(16, 1, 40)
    noisy = y + 0.01 * normal(16, 1, 40, seed=1)
    noisy[3] += 0.3
    found = estimate(groups_of("values", y, noisy))
    assert found.sqnr_db > 20 > found.sqnr_interval_db[0]
    assert (found.grade, found.is_in_doubt) == (Grade.FAIR, True)


def test_a_column_is_judged_with_its_mean_taken_out():
    y = normal(16, 50, 3) + np.float32([1000, 0, 0])
    found = estimate(
        groups_of("values", y, y + normal(16, 50, 3, seed=1) * np.float32([0.5, 0.01, 0.01]))
    )
    assert found.sqnr_db > 60 and found.columns_db == pytest.approx(6, abs=0.5)
    assert (found.lost_columns, found.grade) == ([0], Grade.FAIR)


def test_one_quiet_class_among_a_thousand_raises_no_alarm():
    y = normal(16, 1, 1000) * np.float32([0.001] + [1] * 999)
    assert (
        estimate(groups_of("logits", y, y + 0.02 * normal(16, 1, 1000, seed=1))).grade == Grade.GOOD
    )


@pytest.mark.parametrize(
    ("figure", "low", "grade"), [(14, 11, "good"), (14, 9, "fair"), (7, 1, "fair"), (2, 1, "poor")]
)
def test_doubt_about_a_column_denies_good_and_only_its_figure_makes_poor(figure, low, grade):
    part = Fidelity("", "y", "values", 35.0, columns_db=figure, columns_interval_db=(low, 20))
    assert str(part.grade) == grade


@pytest.mark.parametrize(("kind", "lost"), [("logits", 0), ("values", 100)])
def test_quiet_classes_among_many_logits_are_not_lost_columns(kind, lost):
    random = np.random.default_rng(0)
    expected = random.normal(size=(64, 1000)) * np.where(np.arange(1000) < 100, 0.01, 3)
    tally = PartTally("", Part("y", "y", kind), kl_divergence, by_column=True)
    tally.add(expected, expected + random.normal(size=expected.shape) * 0.02)
    found = estimate([tally])
    assert (len(found.lost_columns), found.grade) == (lost, Grade.POOR if lost else Grade.GOOD)
