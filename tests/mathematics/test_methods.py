import numpy as np
import pytest

from quantkit import numerics
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.ir import GraphBuilder, Model
from quantkit.mathematics.compensation import WeightedRounding, round_compensating
from quantkit.mathematics.gains import Activation, Reader, choose_gains
from quantkit.mathematics.moments import Moments
from quantkit.mathematics.patches import Window
from quantkit.mathematics.ranges import least_error, percentile
from quantkit.mathematics.rounding import Grid, round_to_nearest
from quantkit.precision import WeightFormat

GRIDS = [
    Grid(WeightFormat(8)),
    Grid(WeightFormat(4)),
    Grid(WeightFormat(4, block=32)),
    Grid(WeightFormat(8, per_tensor=True)),
]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("grid", GRIDS)
def test_nearest_is_within_half_a_step(grid):
    matrix = normal(20, 64) * np.geomspace(1e-3, 10, 20, dtype=np.float32)[:, None]
    rounded = round_to_nearest(matrix, grid)
    steps = np.repeat(rounded.scale, grid.format.block or 64, axis=1)
    assert rounded.integers.dtype == np.int8
    assert grid.limits[0] <= rounded.integers.min() <= rounded.integers.max() <= grid.limits[1]
    assert np.all(np.abs(rounded.real() - matrix) <= steps * 0.5001)


def test_searched_scales_lower_the_error():
    matrix = normal(16, 512)
    plain, searched = (
        round_to_nearest(matrix, Grid(WeightFormat(4)), s).real() for s in (False, True)
    )
    assert np.sum((searched - matrix) ** 2) < 0.8 * np.sum((plain - matrix) ** 2)


@pytest.mark.parametrize("grid", GRIDS[:3])
def test_each_side_of_weighted_rounding_lowers_the_error(grid):
    matrix, spectrum = normal(64, 64), np.geomspace(1, 0.01, 64, dtype=np.float32)
    inputs, outputs = (normal(64, 64, seed=seed) * spectrum for seed in (1, 2))
    inputs, outputs = inputs @ inputs.T, outputs @ outputs.T
    errors = []
    for rounded in (
        round_to_nearest(matrix, grid, search_scales=True),
        WeightedRounding(matrix, inputs, None, 10_000).round(grid, 1),
        WeightedRounding(matrix, inputs, outputs, 10_000).round(grid, 1),
    ):
        assert grid.limits[0] <= rounded.integers.min() <= rounded.integers.max() <= grid.limits[1]
        error = rounded.real() - matrix
        errors.append(np.trace(outputs @ error @ inputs @ error.T))
    assert errors[1] < 0.3 * errors[0]
    assert errors[2] < 0.6 * errors[1]


def fitted_error(weights, exact, noisy, grid):
    """The output errors of compensated rounding and of nearest, on rows that were not fitted."""
    moments = Moments(weights)
    for rows in (slice(0, 700), slice(700, 2000)):
        moments.add(exact[:, rows], noisy[:, rows])
    errors = []
    for rounded in (
        round_compensating(moments, grid),
        round_to_nearest(weights.reshape(-1, weights.shape[2]), grid),
    ):
        assert grid.limits[0] <= rounded.integers.min() <= rounded.integers.max() <= grid.limits[1]
        real = rounded.real().reshape(weights.shape)
        bias = moments.mean_error(real).reshape(len(weights), 1, -1)
        errors.append(
            np.mean((noisy[:, 2000:] @ real.mT + bias - exact[:, 2000:] @ weights.mT) ** 2)
        )
    return errors


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("groups", [1, 3])
def test_compensation_halves_the_error_on_correlated_inputs(grid, groups):
    inputs = normal(groups, 3000, 16) @ normal(groups, 16, 96, seed=1) + 5
    inputs += 0.3 * normal(*inputs.shape, seed=2)
    compensated, nearest = fitted_error(normal(groups, 8, 96, seed=3), inputs, inputs, grid)
    assert compensated < nearest / 2


def test_compensation_undoes_inherited_error():
    exact = normal(1, 3000, 32)
    compensated, nearest = fitted_error(
        normal(1, 8, 32, seed=1), exact, 0.8 * exact + 1, Grid(WeightFormat(8))
    )
    assert compensated < nearest / 20


def test_inputs_that_never_vary_round_to_nearest():
    weights, inputs = normal(1, 4, 8), np.ones((1, 50, 8), np.float32)
    moments = Moments(weights)
    moments.add(inputs, inputs)
    assert np.abs(round_compensating(moments, Grid(WeightFormat(8))).real() - weights).max() < 0.03


def test_least_error_beats_min_max_on_a_long_tail():
    values = np.random.default_rng(0).laplace(size=200_000).astype(np.float32)
    counts, edges = np.histogram(values, 2000)

    def error(interval):
        parameters = numerics.activation_parameters(interval, "int8")
        return np.mean((numerics.round_trip(values, *parameters, "int8") - values) ** 2)

    assert error(least_error(edges, counts, 255)) < 0.95 * error((values.min(), values.max()))


def test_percentile_leaves_out_its_share_at_8_bits_only():
    counts, edges = np.ones(10_000), np.linspace(0, 1, 10_001)
    assert percentile(edges, counts, 255, tail=0.01) == pytest.approx((0.01, 0.99))
    assert percentile(edges, counts, 65535, tail=0.01) == (0, 1)


def test_gains_even_out_channels_within_their_bounds():
    reach, index = np.geomspace(1, 1000, 8), np.arange(8)
    reader = Reader(index, reach**2, reach**-2, None, 1, 0)
    ceiling = np.where(index == 1, 20.0, np.inf)
    gains = choose_gains([Activation(index, -reach, reach, 255)], [reader], index == 6, ceiling)
    assert gains.values[[0, 1, 6, 7]] == pytest.approx([1000, 20, 1, 1])
    assert gains.noise < gains.plain_noise / 1000


@pytest.mark.parametrize("seed", range(12))
def test_patches_match_the_runtime(seed):
    generator = np.random.default_rng(seed)
    size, stride, dilation = (tuple(generator.integers(1, 4, 2).tolist()) for _ in range(3))
    window = Window(size, stride, dilation, same_padding=bool(seed % 2))
    image, weights = normal(1, 9, 10, 3), normal(4, *size, 3, seed=1)
    expected = np.einsum("nhwijc,oijc->nhwo", window.patches(image), weights)
    b = GraphBuilder()
    options = dict(zip(("stride_h", "stride_w"), stride, strict=True))
    options |= zip(("dilation_h_factor", "dilation_w_factor"), dilation, strict=True)
    inputs = [b.input("x", image.shape), weights, np.zeros(4, np.float32)]
    y = b.add(
        "CONV_2D",
        inputs,
        expected.shape,
        name="y",
        padding="SAME" if seed % 2 else "VALID",
        **options,
    )
    found = LiteRTSession(export(Model.of(b.finish(y))).to_bytes()).run(
        "serving_default", {"x": image}
    )
    np.testing.assert_allclose(found["y"], expected, atol=1e-4)
