"""What float16 cannot hold is rescaled, or named."""

import numpy as np
import pytest

from quantkit.calibrator import calibrate
from quantkit.data import open_dataset
from quantkit.execution import RuntimeFailure
from quantkit.exporter import export
from quantkit.planner.builder import PlanBuilder
from quantkit.planner.choices import Choices
from tests.gpu.kit import built, for_gpu, on_gpu
from tests.planner.kit import Net, Quantized, f32, i32, noise, quantized, request_for, small_cnn
from tests.planner.test_random_graphs import random_network

ROWS = (1, 4, 16)


def mean(net, x, op="MEAN"):
    return net.add(op, [x, i32(2)], (*x.shape[:2], 1), keep_dims=True)


def layer(net, x, gain, name="layer"):
    return net.dense(x, 16, name, weights=net.normal(16, 16, std=gain / 4), bias=np.zeros(16))


def rms_norm(gain, epsilon=1e-6):
    def build(net, x):
        h = layer(net, x, gain)
        variance = net.op("ADD", mean(net, net.op("MUL", h, h)), epsilon)
        return net.dense(net.op("MUL", h, net.op("RSQRT", variance)), 8, "head")

    return build


def layer_norm(net, x):
    h = layer(net, x, 3e5)
    centre = mean(net, h)
    variance = mean(net, net.op("SQUARED_DIFFERENCE", h, centre))
    return net.op("DIV", net.op("SUB", h, centre), net.op("SQRT", net.op("ADD", variance, 1e-5)))


def length(net, x):
    return net.op("SQRT", mean(net, net.op("SQUARE", layer(net, x, 300)), "SUM"))


def log_energy(net, x):
    return net.op("LOG", mean(net, net.op("POW", layer(net, x, 1000), 2)))


def attention(net, x):
    q, k = layer(net, x, 200), layer(net, x, 200)
    scores = net.op("DIV", net.add("BATCH_MATMUL", [q, k], (1, 4, 4), adj_y=True), 2e5)
    return net.op("SOFTMAX", scores, beta=1.0)


def chain(gain):
    return lambda net, x: layer(net, net.op("RELU", layer(net, x, gain)), 1 / gain)


def masked(huge):
    def build(net, x):
        hidden = net.op("RELU6", net.op("MUL", net.op("SIGN", x), -1 / 6))
        mask = net.op("MUL", net.op("CEIL", hidden), huge)
        return net.op("SOFTMAX", net.op("ADD", layer(net, x, 1), mask), beta=1.0)

    return build


def softplus(net, x):
    return net.op("LOG", net.op("ADD", net.op("EXP", layer(net, x, 10)), 1))


RESCUED = {
    "large squares": rms_norm(300),
    "small squares": rms_norm(1e-4, 1e-12),
    "layer norm": layer_norm,
    "large sums": length,
    "logarithm": log_energy,
    "large product": attention,
    "large layer": chain(1e6),
    "small layer": chain(1e-8),
    "mask": masked(-1e9),
    "least mask": masked(np.finfo(np.float32).min),
    "softplus": softplus,
}


@pytest.mark.parametrize("name", RESCUED)
def test_what_the_gpu_would_ruin_is_rescued(name, gpu):
    model = built(RESCUED[name], ROWS)
    assert on_gpu(gpu, quantized(model, "float", None)) < 20
    result = for_gpu(model)
    assert on_gpu(gpu, result) > 45
    assert gpu.declined() is None
    assert result.plan.warnings == []


@pytest.mark.parametrize("name", [name for name in RESCUED if name != "softplus"])
def test_rescaling_keeps_the_float_outputs(name):
    result = for_gpu(built(RESCUED[name], ROWS))
    assert (
        Quantized(result.original, result.plan, export(result.plan.model).to_bytes()).sqnr() > 100
    )


@pytest.mark.parametrize("recipe", ["weights-int8", "dynamic-int8", "int8"])
def test_integer_recipes_are_rescaled_too(recipe, gpu):
    result = for_gpu(built(rms_norm(300), ROWS), recipe)
    assert "int8" in {tensor.dtype for tensor in result.model.tensors()}
    assert on_gpu(gpu, result) > 25
    assert gpu.declined() is None


def test_a_model_that_fits_is_left_alone():
    model = built(rms_norm(1, 1e-3), ROWS)
    assert for_gpu(model).content == quantized(model, "fp16", None).content


@pytest.mark.parametrize("data", ["noise", None])
def test_a_row_of_zeros_gives_no_nan_though_the_epsilon_vanishes(data, gpu):
    model = built(rms_norm(1, 1e-12), ROWS)
    samples = noise(model, 2)
    samples["x"][:, 0] = 0
    assert on_gpu(gpu, quantized(model, "fp16", None), samples) < 0
    assert on_gpu(gpu, for_gpu(model, data=data), samples) > 45


def test_with_no_samples_masks_are_mended_and_the_rest_is_said_to_be_unchecked(gpu):
    result = for_gpu(built(masked(-1e9), ROWS), data=None)
    assert on_gpu(gpu, result) > 45
    (warning,) = result.plan.warnings
    assert "No activation was checked" in warning


def flags(net, x):
    return net.add("CAST", [net.add("GREATER", [x, f32(-1)], ROWS, "bool")], ROWS, "float32")


def given(net, dtype):
    return net.input("mask", ROWS, dtype)


def inverted(net, mask):
    return net.op("MUL", net.add("SUB", [f32(1), mask], ROWS), np.finfo(np.float32).min)


def lowered(net, x):
    less = net.add("SUB", [given(net, "int32"), np.int32(1)], ROWS, "int32")
    return net.op("MUL", net.add("CAST", [less], ROWS, "float32"), 1e9)


def chosen(net, x):
    return net.add("SELECT_V2", [given(net, "bool"), f32(0), f32(-1e9)], ROWS, "float32")


MASKS = {
    "of floats": lambda n, x: inverted(n, given(n, "float32")),
    "of a comparison": lambda n, x: inverted(n, flags(n, x)),
    "of integers": lowered,
    "chosen": chosen,
    "shifted": lambda n, x: n.op("SUB", n.op("MUL", flags(n, x), 1e9), 1e9),
    "with a bias": lambda n, x: n.op("ADD", inverted(n, flags(n, x)), n.normal(4, 16)),
    "causal": lambda n, x: np.triu(np.full((4, 16), -np.inf, np.float32), 1),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_softened(name):
    def build(net, x):
        return net.op("SOFTMAX", net.op("ADD", layer(net, x, 1), MASKS[name](net, x)), beta=1.0)

    result = for_gpu(built(build, ROWS), "float", data=None)
    constants = [t.data for t in result.model.tensors() if t.is_float and t.data is not None]
    assert max(np.abs(data).max() for data in constants) == 1e4


def gate(net, x):
    return net.op("LOGISTIC", layer(net, x, 1))


NO_MASKS = {
    "factor": lambda n, x: n.op("ADD", n.op("MUL", gate(n, x), 4e4), n.normal(4, 16)),
    "negative factor": lambda n, x: n.op("ADD", x, n.op("MUL", gate(n, x), -1e6)),
    "factor of an input": lambda n, x: n.op("ADD", n.op("MUL", x, -4e4), n.normal(4, 16)),
    "factor of a layer's input": lambda n, x: n.op("ADD", n.op("MUL", x, -4e4), gate(n, x)),
    "bonus": lambda n, x: n.op("ADD", n.op("MUL", flags(n, x), 4e4), x),
    "offset": lambda n, x: n.op("SUB", gate(n, x), 4e4),
}


@pytest.mark.parametrize("name", NO_MASKS)
def test_a_large_constant_ahead_of_a_maximum_is_no_mask(name, gpu):
    def build(net, x):
        return net.op("MUL", mean(net, NO_MASKS[name](net, x), "REDUCE_MAX"), 1e-3)

    result = for_gpu(built(build, ROWS), "float")
    assert result.sqnr() > 100
    assert on_gpu(gpu, result) > 40


@pytest.mark.parametrize("mish", [False, True])
def test_a_curve_is_respelled_whatever_its_rank(mish, gpu):
    def build(net, x):
        h = net.op("MUL", x, 10)
        soft = net.op("LOG", net.op("ADD", net.op("EXP", h), 1))
        return net.op("MUL", h, net.op("TANH", soft)) if mish else soft

    result = for_gpu(built(build, (1, 2, 3, 4, 4)))
    assert not result.nodes("EXP") and result.plan.warnings == []
    assert on_gpu(gpu, result) > 45


def test_a_large_constant_that_reaches_an_output_is_no_mask():
    net = Net()
    y = net.op("ADD", net.input("x", ROWS), f32([-1e9] + [0] * 15), name="y")
    result = for_gpu(net.model(y, net.op("SOFTMAX", y, beta=1.0)))
    assert result.sqnr() > 100
    assert "'y' would overflow" in result.plan.warnings[0]


@pytest.mark.parametrize(
    "build, std, said",
    [
        (lambda n, x: n.op("EXP", x, name="y"), 5, "'y' would overflow"),
        (lambda n, x: layer(n, x, 1e6, "y"), 1, "'y' would overflow"),
        (lambda n, x: layer(n, x, 1e-6), 1e6, "'x' would overflow"),
        (lambda n, x: layer(n, x, 1e7), 1e-7, "'x' would vanish"),
    ],
)
def test_what_cannot_be_rescaled_is_named(build, std, said):
    model = built(build, ROWS)
    result = for_gpu(model, data=noise(model, std=std))
    assert any(said in warning for warning in result.plan.warnings)
    assert result.sqnr(noise(model, 8, std)) > 50


def test_the_gpu_loads_int8_weights_only_without_a_dequantize(gpu):
    with pytest.raises(RuntimeFailure, match="Shape mismatch"):
        gpu.load(quantized(small_cnn(), "weights-int8", None).model)
    result = for_gpu(small_cnn(), "weights-int8")
    assert result.matrix_types == {("float32", "int8")}
    assert on_gpu(gpu, result) > 35


@pytest.mark.parametrize("seed", range(12))
def test_a_random_network_keeps_its_outputs_and_all_else_fits(seed):
    model = random_network(seed)
    arrays = noise(model, 8, std=[1e4, 1e-3][seed % 4 == 3])
    data, request = open_dataset(arrays, model), request_for("fp16", "gpu")
    work = PlanBuilder(model, request, calibrate(model, data), None).working_copy(Choices())
    assert Quantized(model, None, export(work.model).to_bytes()).sqnr(arrays) > 100
    for name, seen in calibrate(work.model, data).items():
        assert np.allclose(work.observed[name].interval, (seen.min, seen.max), rtol=1e-3)
        assert max(seen.max, -seen.min) <= 65504 or "would overflow" in work.warnings[0]
