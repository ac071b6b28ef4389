"""Compensated rounding: which layers get it, and how it fares on few samples."""

import numpy as np
import pytest

from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.mathematics import moments
from quantkit.mathematics.variation import sides, varied
from quantkit.planner.search import effort
from quantkit.planner.weights import fitting, replay
from quantkit.planner.widths.harm import Harm
from quantkit.working.observed import Observed
from quantkit.working.weight_layers import WeightLayer
from tests.planner.kit import Net, f32, i32, noise, quantized, quantized_with, small_cnn

ROUNDING = "compensated-rounding"


def upsampler(size, stride, padding, side, length=5, channels=16):
    net = Net()
    x, shape = net.input("x", (1, length, length, channels)), (1, side, side, 8)
    inputs = [i32(*shape), net.normal(8, size, size, channels), x, net.normal(8)]
    options = {"stride_h": stride, "stride_w": stride, "padding": padding}
    return net.model(net.add("TRANSPOSE_CONV", inputs, shape, name="up", **options))


def correlated(count, *shape, seed):
    """Each position's channels lie near four directions."""
    mixing, net = Net(seed=7).normal(4, shape[-1]), Net(seed=seed)
    return {"x": net.normal(count, *shape[:-1], 4) @ mixing + net.normal(count, *shape, std=0.05)}


@pytest.mark.parametrize(
    "geometry",
    [
        (3, 2, "SAME", 10),
        (3, 2, "SAME", 9),
        (4, 2, "SAME", 10),
        (2, 2, "VALID", 10),
        (3, 2, "VALID", 11),
        (3, 2, "VALID", 12),
        (2, 3, "SAME", 15),
        (3, 1, "SAME", 5),
    ],
)
def test_transposed_patches_give_what_the_kernel_does(geometry):
    model = upsampler(*geometry)
    layer, x = WeightLayer.of(next(iter(model.nodes()))), Net(seed=1).normal(1, 5, 5, 16)
    (signature,) = model.signatures
    (expected,) = LiteRTSession(export(model).to_bytes()).run(signature.key, {"x": x}).values()
    rows = layer.patches(x, layer.node.input(0).data).reshape(-1, layer.matrix.shape[1])
    found = rows @ layer.matrix.T + layer.bias
    np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-4)


def gain_db(model, recipe, data, test):
    fitted, nearest = (
        quantized_with(method, model, data, recipe=recipe) for method in (ROUNDING, "scale-search")
    )
    assert ROUNDING in fitted.methods
    return fitted, fitted.sqnr(test) - nearest.sqnr(test)


def test_a_transposed_convolution_is_rounded_for_its_inputs():
    data, test = (correlated(64, 5, 5, 16, seed=seed) for seed in (1, 2))
    result, gain = gain_db(upsampler(3, 2, "SAME", 10), "weights-int8", data, test)
    assert result.nodes("DEQUANTIZE")[0].input(0).dtype == "int8"
    assert gain > 5


@pytest.mark.parametrize("recipe", ["w4a8", "dynamic-int4"])
def test_a_layer_of_any_width_is_rounded_in_spans(monkeypatch, recipe):
    monkeypatch.setattr(fitting, "LONGEST_SPAN", 100)
    net = Net()
    model = net.model(net.dense(net.input("x", (1, 16, 288)), 16))
    data, test = (correlated(96, 16, 288, seed=seed) for seed in (1, 2))
    result, gain = gain_db(model, recipe, data, test)
    assert {weights for _, weights in result.matrix_types} == {"int4"}
    assert gain > 5


def test_a_layer_of_over_8192_inputs():
    net = Net()
    model = net.model(net.dense(net.input("x", (1, 8, 8256)), 4))
    data, test = (correlated(32, 8, 8256, seed=seed) for seed in (1, 2))
    assert gain_db(model, "w4a8", data, test)[1] > 5


@pytest.mark.parametrize("columns", [24_576, 150_000])
def test_the_moments_of_a_wide_layer_do_not_grow_with_its_square(columns):
    sums = moments.Moments(np.zeros((1, 10, columns), np.float32))
    assert sum(len(span) ** 2 for span in sums._spans) <= 11_000_000
    assert sorted(np.concatenate(sums._spans)) == list(range(columns))


def test_moments_merge_whatever_the_rows_were_centred_on():
    net = Net()
    weights, exact = net.normal(2, 3, 12), net.normal(2, 90, 12) + 5
    exact[:, 30:] *= 2
    noisy = exact + net.normal(2, 90, 12, std=0.1) + 0.2
    whole, first, second = (moments.Moments(weights, taps=3, span=8) for _ in range(3))
    for sums, rows in (whole, slice(None)), (first, slice(30)), (second, slice(30, None)):
        sums.add(exact[:, rows], noisy[:, rows])
    first.merge(second)
    assert first.count == 90
    for span in range(2):
        for found, expected in zip(first.covariances(span), whole.covariances(span), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)


def test_few_samples_of_white_noise_are_not_overfitted():
    net = Net()
    x = net.dense(net.input("x", (1, 256)), 256, "hidden", "RELU")
    model = net.model(net.dense(x, 256, "head"))
    assert gain_db(model, "w4a8", noise(model, 200), noise(model, 200, seed=2))[1] > -0.5


def test_calls_with_no_room_join_at_the_later_layers(monkeypatch):
    model, counts, rows = small_cnn(), [], replay.Replay.rows

    def counted(played, sampler):
        counts.append(played.calls)
        return rows(played, sampler)

    roomy = quantized_with(ROUNDING, model, noise(model), recipe="w4a8")
    monkeypatch.setattr(replay.Replay, "rows", counted)
    monkeypatch.setattr(fitting, "_MEMORY_BYTES", 1 << 20)
    cramped = quantized_with(ROUNDING, model, noise(model), recipe="w4a8")
    assert counts[0] < 96 // 3
    assert counts[-1] == 96
    assert cramped.sqnr() > roomy.sqnr() - 1.5


@pytest.mark.parametrize("shape, axes", [((1, 12, 16, 3), [1, 2]), ((1, 3, 12, 16), [2, 3])])
def test_pictures_are_varied_within_their_values(shape, axes):
    picture, generator = Net().normal(*shape), np.random.default_rng(0)
    other = varied(picture, generator)
    assert sides(shape) == axes
    assert (other.shape, other.dtype) == (shape, np.float32)
    assert picture.min() <= other.min() < other.max() <= picture.max()
    assert not np.allclose(other, picture)
    for unchanged in picture.astype(np.int32), f32(picture[0]):
        assert varied(unchanged, generator) is unchanged


def uneven_model():
    """Two small layers of one size. The outputs hardly depend on the first."""
    net = Net()
    x = net.input("x", (1, 256))
    wide = net.dense(net.dense(x, 256, "first", "RELU"), 64, "second", "RELU")
    quiet = net.dense(wide, 48, "quiet", weights=net.normal(48, 64, std=1e-3))
    return net.model(net.op("ADD", quiet, net.dense(wide, 48, "loud")))


def test_the_layer_that_harms_the_outputs_keeps_8_bits():
    model = uneven_model()
    fast, searched = (quantized(model, "w4a8", effort=effort) for effort in ("fast", "standard"))
    types = {x.name: x.precision.weights.dtype for x in searched.plan.layers.values()}
    assert [types[name] for name in ("first", "quiet", "loud")] == ["int4", "int4", "int8"]
    assert "harm the outputs" in searched.layer("loud").reason
    assert searched.matrix_types == {("int8", "int4"), ("int8", "int8")}
    assert len(searched.content) < 1.05 * len(fast.content)
    assert searched.sqnr() > fast.sqnr() + 0.5


@pytest.mark.parametrize("inner_harm, spared", [(1.5, "last"), (2.5, "inner")])
def test_harm_that_no_later_layer_can_undo_counts_double(inner_harm, spared, monkeypatch):
    monkeypatch.setattr(Harm, "of", lambda _, nodes: inner_harm if nodes[0].name == "inner" else 1)
    net = Net()
    x = net.dense(net.dense(net.input("x", (1, 256)), 256, "first", "RELU"), 64, "second", "RELU")
    result = quantized(net.model(net.dense(net.dense(x, 48, "inner"), 64, "last")), "w4a8")
    wide = [x.name for x in result.plan.layers.values() if x.precision.weights.dtype == "int8"]
    assert wide == [spared]


@pytest.mark.parametrize(
    ("recipe", "weights"), [("int16x8", "int8"), ("dynamic-int8", "int8"), ("w4a8", "int4")]
)
def test_a_large_model_fits_8_bit_layers_alone_and_to_fewer_samples(monkeypatch, recipe, weights):
    monkeypatch.setattr(effort, "_WORK_OF_A_LIGHT_MODEL", 0)
    monkeypatch.setattr(effort, "_WORK_OF_A_FIT", 0)
    seen, start = [], replay.Replay.__init__

    def watched(made, *arguments):
        start(made, *arguments)
        seen.append((made.calls, made._float_only))

    monkeypatch.setattr(replay.Replay, "__init__", watched)
    net = Net()
    x = net.depthwise(net.conv(net.input("x", (1, 6, 6, 32)), 32))
    data, test = (correlated(96, 6, 6, 32, seed=seed) for seed in (1, 2))
    result, gain = gain_db(net.model(net.conv(x, 32)), recipe, data, test)
    assert seen == [(48, True) if recipe == "int16x8" else (96, False)]
    assert weights in {found for _, found in result.matrix_types}
    assert gain > 0.3


def test_rows_with_no_inherited_error_give_the_moments_of_equal_ones():
    net = Net()
    weights, rows = net.normal(1, 3, 12), net.normal(1, 50, 12) + 2
    alone, paired = moments.Moments(weights), moments.Moments(weights)
    alone.add(rows, rows)
    paired.add(rows, rows.copy())
    (_, aim, hessian), (_, paired_aim, paired_hessian) = alone.objective(0), paired.objective(0)
    np.testing.assert_array_equal(aim(), paired_aim())
    np.testing.assert_array_equal(hessian, paired_hessian)
    np.testing.assert_allclose(alone.mean_error(0 * weights), rows[0].mean(0) @ weights[0].T, 1e-4)


def test_a_histogram_of_some_samples_is_stretched_to_the_range_of_all():
    part = Observed((0.0, 2.0), None, lambda: (np.array([0.0, 1.0, 2.0]), np.array([900, 100])))
    edges, counts = Observed((-1.0, 5.0)).spread_as(part, 3).histogram()
    assert edges.tolist() == [-1, -1, 0, 1, 2, 5, 5]
    assert counts.tolist() == [1, 0, 2700, 300, 0, 1]
