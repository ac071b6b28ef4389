import numpy as np
import pytest

from quantkit.mathematics import tables
from quantkit.mathematics.compensation import round_compensating
from quantkit.mathematics.moments import Moments
from quantkit.mathematics.rounding import Grid, round_to_nearest
from quantkit.precision import WeightFormat

FORMATS = [
    WeightFormat(bits, table=True, one_table=shared, per_tensor=one_scale)
    for bits in (2, 3)
    for shared, one_scale in ((False, False), (True, False), (True, True))
]


def layer(seed=0, rows=12, columns=96):
    generator = np.random.default_rng(seed)
    weights = generator.laplace(size=(1, rows, columns)).astype(np.float32)
    inputs = generator.normal(size=(1, 4000, 24)) @ generator.normal(size=(24, columns))
    return weights, (inputs + generator.normal(size=inputs.shape)).astype(np.float32)


def compensated(weights, inputs, grid):
    moments = Moments(weights)
    moments.add(inputs[:, :3000], inputs[:, :3000])
    return round_compensating(moments, grid)


def assert_storable(rounded, form):
    assert rounded.integers.dtype == np.int8
    assert rounded.integers.min() >= -127
    groups = [rounded.integers] if form.one_table else rounded.integers
    assert max(len(np.unique(group)) for group in groups) <= 2**form.bits
    assert rounded.scale.dtype == np.float32
    assert (rounded.scale > 0).all()
    assert not (form.per_tensor and np.ptp(rounded.scale))


@pytest.mark.parametrize("form", FORMATS)
def test_fitted_tables_beat_even_steps_and_fit_their_indices(form):
    weights, inputs = layer()
    even = Grid(WeightFormat(form.bits, per_tensor=form.per_tensor), clips_rows=form.per_tensor)

    def error(rounded):
        return np.square(inputs[0, 3000:] @ (rounded.real() - weights[0]).T).mean()

    blind, fitted = (
        round_to_nearest(weights[0], Grid(form)),
        compensated(weights, inputs, Grid(form)),
    )
    for rounded in blind, fitted:
        assert_storable(rounded, form)
    assert error(blind) < error(round_to_nearest(weights[0], even, search_scales=True))
    assert error(fitted) < error(compensated(weights, inputs, even))
    assert error(fitted) < 0.6 * error(blind)


@pytest.mark.parametrize("form", FORMATS)
def test_dead_rows_and_floors_on_scales(form):
    weights, inputs = layer(1)
    weights[0, 0], weights[0, 1], weights[0, 2] = 0, 0.5, weights[0, 2] * 1e-20
    floor = np.r_[np.zeros(3), 0.5, np.zeros(8)]
    for rounded in (
        round_to_nearest(weights[0], Grid(form, floor)),
        compensated(weights, inputs, Grid(form, floor)),
    ):
        assert_storable(rounded, form)
        assert rounded.scale[3] >= 0.5
        assert form.per_tensor or np.abs(rounded.real()[0]).max() < 1e-6


def test_levels_are_read_back_from_integers():
    integers = np.int8([[5, -127, 5, 9], [127, 127, 127, 127]])
    own = tables.levels_of(integers, WeightFormat(2, table=True))
    np.testing.assert_array_equal(own, [[-127, 5, 9, 9], [127] * 4])
    shared = tables.levels_of(integers, WeightFormat(2, table=True, one_table=True))
    np.testing.assert_array_equal(shared, [[-127, 5, 9, 127]] * 2)
