import math
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from quantkit.calibrator import TensorStatistics
from quantkit.calibrator.gathering.accumulator import Accumulator
from quantkit.calibrator.statistics.exact_sum import ExactSum
from tests.calibrator.models import f32, normal

LARGEST = float(np.finfo(np.float32).max)


def summarize(*values):
    accumulator = Accumulator()
    for value in values:
        assert accumulator.add(value)
    return accumulator.statistics()


def wild(rng, shape):
    """Values of every size and sign, with zeros of both signs."""
    size = 10.0 ** rng.uniform(-44, 37) * 10.0 ** rng.uniform(-3, 0, shape)
    return f32(rng.standard_normal(shape) * size * rng.integers(0, 2, shape))


@pytest.mark.parametrize("seed", range(12))
def test_any_order_and_grouping_gives_equal_statistics(seed):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([1, 3, 64]))
    values = [wild(rng, (int(rng.choice([1, 1, 7, 900])), width)) for _ in range(40)]
    whole = summarize(*values)
    groups = np.split(rng.permutation(40), np.sort(rng.choice(range(1, 40), 5, replace=False)))
    parts = [summarize(*(values[i] for i in group)) for group in groups]
    merged = reduce(TensorStatistics.merge, parts)
    assert merged == whole
    assert merged != parts[0]
    for name in ("channel_min", "channel_max", "channel_mean", "channel_mean_square"):
        assert getattr(merged, name).tobytes() == getattr(whole, name).tobytes()
    stacked = np.concatenate(values)
    assert (whole.min, whole.max, whole.count) == (stacked.min(), stacked.max(), stacked.size)
    assert_array_equal(whole.channel_min, stacked.min(axis=0))
    assert_array_equal(whole.channel_max, stacked.max(axis=0))


@pytest.mark.parametrize("seed", range(5))
def test_sums_of_float32_are_exact(seed):
    rng = np.random.default_rng(seed)
    terms = np.concatenate([wild(rng, (1, 3)) for _ in range(50)])
    exact = [float(sum(map(Fraction, column.tolist()))) for column in terms.T]
    assert_allclose((ExactSum.of(terms[:9]) + ExactSum.of(terms[9:])).total(), exact, rtol=1e-14)
    assert ExactSum.of(f32([[1e30], [1], [-1e30]])).total() == 1


def test_small_tensors_are_counted_in_full():
    values = normal(30, 6, 5) + f32([0, 1, 2, 3, 4])
    stats = summarize(*values, *values[0])
    rows = np.concatenate([*values, values[0]]).astype(np.float64)
    assert_allclose(stats.channel_mean, rows.mean(axis=0), atol=1e-6)
    assert_allclose(stats.channel_mean_square, np.mean(rows**2, axis=0), rtol=1e-6)
    edges, counts = stats.histogram()
    assert_array_equal(counts, np.histogram(rows, edges)[0])
    assert (edges[0], edges[-1]) == (rows.min(), rows.max())


def test_occupied_bins_are_narrow_at_every_size():
    rng = np.random.default_rng(0)
    values = f32(rng.choice([-1, 1], 3000) * 10.0 ** rng.uniform(-30, 38, 3000))
    edges, counts = summarize(values).histogram()
    assert (np.diff(edges) > 0).all()
    nearest = np.minimum(np.abs(edges[:-1]), np.abs(edges[1:]))
    assert (np.diff(edges) / nearest)[counts > 0].max() <= 1 / 64


def test_a_subsample_finds_the_tail_and_every_channel():
    offsets = np.linspace(-1, 1, 32, dtype=np.float32)
    values = [normal(56, 56, 32, seed=seed) + offsets for seed in range(100)]
    values[7][3, 5, 9] = 500
    stats = summarize(*values)
    edges, counts = stats.histogram()
    assert stats.max == stats.channel_max[9] == edges[-1] == 500
    assert counts[-1] > 0
    assert counts.sum() == pytest.approx(stats.count, rel=0.01)
    tail = np.interp(0.9999, np.cumsum(counts) / counts.sum(), edges[1:])
    assert tail == pytest.approx(np.quantile(values, 0.9999), rel=0.03)
    assert_allclose(stats.channel_mean, offsets, atol=0.03)
    assert_allclose(stats.channel_mean_square, offsets**2 + 1, atol=0.06)


def test_values_of_unequal_size_weigh_by_their_size():
    stats = summarize(np.ones((90_000, 2), np.float32), np.zeros((10_000, 2), np.float32))
    assert_allclose(stats.channel_mean, 0.9, atol=0.001)
    assert_allclose(stats.histogram()[1], [20_000, 0, 180_000], rtol=0.01)


@pytest.mark.parametrize(
    ("values", "edges", "counts"),
    [
        ([7, 7], [7, 7], [2]),
        ([0, -0.0], [0, 0], [2]),
        ([1000.25, 1000.5, 1001], [1000.25, 1001], [3]),
        ([-1, -1, 1], [-1, -1 + 2**-7, 1 - 2**-7, 1], [2, 0, 1]),
        ([-LARGEST, 0, 0], [-LARGEST, -(2.0**128) + 2.0**121, -(2.0**-132), 0], [1, 0, 2]),
    ],
)
def test_histograms_of_awkward_ranges(values, edges, counts):
    found = summarize(f32(values)).histogram()
    assert (found[0].tolist(), found[1].tolist()) == (edges, counts)


def test_moments_of_a_mask_do_not_overflow():
    stats = summarize(f32([[-LARGEST, 1]] * 4), f32([-LARGEST, 1]))
    assert_allclose(stats.channel_mean, [-LARGEST, 1])
    assert_allclose(stats.channel_mean_square, [LARGEST**2, 1])


def test_channels_are_dropped_when_the_last_axis_varies():
    stats = summarize(f32([1, 2]), f32([[3, 4, 5]] * 2), f32([0, 1]), f32([]))
    assert stats.channel_min is stats.channel_max is None
    assert stats.channel_mean is stats.channel_mean_square is None
    assert (stats.min, stats.max, stats.count) == (0, 5, 10)


@pytest.mark.parametrize("shape", [(), (5,), (3, 5), (5001, 3)])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_value_that_is_not_finite_is_refused_and_not_counted(shape, bad):
    values, accumulator = np.ones(shape, np.float32), Accumulator()
    values.flat[-1] = bad
    assert not accumulator.add(values)
    assert accumulator.statistics() is None
