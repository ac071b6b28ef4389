"""Every method works on weights that several layers share, and they stay stored once."""

import numpy as np
import pytest

from quantkit.ir import Model, Names, Signature
from quantkit.mathematics.moments import Moments
from quantkit.precision import W4A8
from quantkit.working.request import Budget, LayerRule
from tests.planner.kit import MATRIX_OPS, Net, f32, i32, quantized, quantized_with

GAINS = np.geomspace(1, 1000, 16, dtype=np.float32)


def signatures(build, **shapes):
    """Each signature draws the same weights, into tensors of its own."""
    names, found = Names(), []
    for key, shape in shapes.items():
        net = Net(key, names)
        found.append(
            Signature(key, net.finish(build(net, net.input("x", shape))), {"x": 0}, {"y": 0})
        )
    return Model(found)


def samples(model, count=96, seed=1, shaped=lambda x: x):
    generator = np.random.default_rng(seed)
    return {
        f"{s.key}/x": f32(shaped(generator.normal(size=(count, *s.graph.inputs[0].shape[1:]))))
        for s in model.signatures
    }


def stored_weights(result):
    weights = (node.input(1) for node in result.nodes(*MATRIX_OPS))
    return len({tensor.data.tobytes() for tensor in weights if tensor.dtype.startswith("int")})


def assert_as_good_as_alone(build, shapes, method, shaped=lambda x: x, **options):
    alone, shared = signatures(build, a=shapes[0]), signatures(build, a=shapes[0], b=shapes[1])
    results = [quantized(m, data=samples(m, shaped=shaped), **options) for m in (alone, shared)]
    one, two = (r.sqnr(samples(r.original, 64, 2, shaped)) for r in results)
    assert two > one - 1.5
    credited = [sum(method in x.methods for x in r.plan.layers.values()) for r in results]
    assert credited[1] == 2 * credited[0] > 0
    assert stored_weights(results[1]) == stored_weights(results[0])
    assert results[1].unspared_types == results[0].unspared_types
    return two


def uneven(net, x):
    hidden = net.dense(x, 16, "first", "RELU", weights=net.normal(16, 16) * GAINS[:, None])
    return net.dense(hidden, 8, "second", weights=net.normal(8, 16) / GAINS)


def test_equalization():
    assert assert_as_good_as_alone(uneven, [(1, 2, 16), (1, 4, 16)], "equalization") > 28


@pytest.mark.parametrize("swish", ["hard", "smooth"])
def test_gate_splitting(swish):
    def build(net, x):
        gains = np.geomspace(1, 100, 16, dtype=np.float32)
        x = net.depthwise(net.conv(x, 16), gain=gains)
        x = net.op("HARD_SWISH", x) if swish == "hard" else net.op("MUL", x, net.op("LOGISTIC", x))
        pooled = net.add("MEAN", [x, i32(1, 2)], (1, 1, 1, 16), keep_dims=True)
        gate = net.op("LOGISTIC", net.conv(pooled, 16, gain=1 / gains))
        return net.conv(net.op("MUL", x, gate), 8, gain=1 / gains)

    shapes = [(1, 8, 8, 4), (1, 6, 8, 4)]
    assert assert_as_good_as_alone(build, shapes, "gate-splitting") > 24


def test_smoothing():
    def build(net, x):
        x = net.op("ADD", net.op("MUL", x, GAINS), 3 * GAINS)
        return net.dense(x, 8, weights=net.normal(8, 16) / GAINS)

    shapes = [(1, 2, 16), (1, 4, 16)]
    assert assert_as_good_as_alone(build, shapes, "smoothing", recipe="dynamic-int8") > 35


def one_layer(weights, bias=None):
    """Signatures `a` and `b`, each of which is only this layer."""

    def build(net, x):
        return net.dense(x, len(weights), weights=weights, bias=bias)

    return signatures(build, a=(1, 8, 16), b=(1, 8, 16))


def edges(model, side, keys="ab"):
    """The names of the "inputs" or "outputs" of these signatures."""
    return [getattr(model.signature(key).graph, side)[0].name for key in keys]


def worst_sqnr(result, data):
    """Each signature by itself, so that a loud one cannot hide a quiet one's error."""
    return min(result.sqnr({name: values}) for name, values in data.items())


def test_smoothing_gives_each_input_its_own_shift():
    model = one_layer(Net().normal(8, 16) / GAINS)
    data = samples(model)
    data = {"a/x": (data["a/x"] + 10) * GAINS, "b/x": (data["b/x"] - 10) * GAINS}
    result = quantized_with("smoothing", model, data, edges(model, "inputs"))
    assert result.float_ops == ["MUL", "ADD"] * 2
    assert result.matrix_types == {("int8", "int8")}
    assert stored_weights(result) == 1
    assert worst_sqnr(result, data) > 35


def test_smoothing_adds_no_float_op_to_a_signature_that_has_none():
    model = one_layer(Net().normal(8, 16) / GAINS)
    data = samples(model, shaped=lambda x: x * GAINS)
    result = quantized_with("smoothing", model, data, edges(model, "inputs", "a"))
    assert result.float_ops == []
    assert stored_weights(result) == 1
    assert any("a layer that borders no wider op" in note for note in result.plan.notes)


def test_smoothed_outputs_have_room_for_the_louder_signature():
    model = one_layer(Net().normal(16, 16) * GAINS[:, None])
    data = samples(model)
    data["b/x"] *= 2
    result = quantized_with("smoothing", model, data, edges(model, "outputs"))
    assert result.float_ops == ["MUL", "ADD"] * 2
    assert result.matrix_types == {("int8", "int8")}
    assert stored_weights(result) == 1
    assert worst_sqnr(result, data) > 28


def test_smoothing_one_output_leaves_the_weights_of_the_other_alone():
    model = one_layer(Net().normal(16, 16) * GAINS[:, None], bias=np.full(16, 1e5))
    data = samples(model)
    result = quantized_with("smoothing", model, data, edges(model, "outputs", "a"))
    assert result.float_ops == ["ADD"]
    assert result.matrix_types == {("int8", "int8")}
    assert stored_weights(result) == 1
    assert worst_sqnr(result, data) > 35


def test_a_common_row_is_split_off_in_every_signature():
    net = Net()
    model = one_layer(net.normal(32, 16) + net.normal(16, std=10))
    data = samples(model)
    result = quantized_with("smoothing", model, data, edges(model, "outputs"))
    assert [node.input(1).shape for node in result.nodes(*MATRIX_OPS)] == [(32, 16), (1, 16)] * 2
    assert result.matrix_types == {("int8", "int8")}
    assert stored_weights(result) == 2
    assert worst_sqnr(result, data) > 30


def test_a_dead_channel_keeps_its_bias_beside_the_finer_input_scale():
    weights = Net().normal(8, 16, std=0.25) * f32([1e-9] + [1] * 7)[:, None]
    model = one_layer(weights, bias=np.full(8, 2))
    data = samples(model)
    data["b/x"] /= 100
    result = quantized(model, data=data, effort="fast")
    assert {node.input(2).dtype for node in result.nodes(*MATRIX_OPS)} == {"int32"}
    assert stored_weights(result) == 1
    assert worst_sqnr(result, data) > 35


@pytest.mark.parametrize("late", ["a", "b"])
def test_a_signature_waits_for_shared_weights_and_then_makes_up_for_their_error(late):
    shared = Net(seed=1).normal(32, 8, std=0.35)

    def build(net, x):
        if net.graph.name == late:
            x = net.dense(x, 8, weights=np.eye(8))
        return net.dense(net.dense(x, 32, f"{net.graph.name}/shared", weights=shared), 8)

    model = signatures(build, a=(1, 16, 8), b=(1, 16, 8))
    rules = {f"{key}/shared": LayerRule("rule 1", W4A8) for key in "ab"}
    result = quantized_with("compensated-rounding", model, samples(model), rules=rules)
    assert result.matrix_types == {("int8", "int4"), ("int8", "int8")}
    assert stored_weights(result) == 4
    assert worst_sqnr(result, samples(model, seed=2)) > 28


@pytest.mark.parametrize("recipe", ["w4a8", "dynamic-int4"])
def test_compensated_rounding(recipe):
    mixing = Net(seed=3).normal(8, 64) / 3

    def build(net, x):
        return net.dense(net.dense(x, 64, activation="RELU"), 8)

    shapes, correlated = [(1, 4, 64), (1, 2, 64)], lambda x: x[..., :8] @ mixing
    sqnr = assert_as_good_as_alone(build, shapes, "compensated-rounding", correlated, recipe=recipe)
    assert sqnr > 24


def test_one_weight_used_again_in_one_graph():
    def unrolled(net, x):
        cell = net.normal(16, 16, std=0.25) * GAINS[:, None] / GAINS
        x = net.dense(x, 16, "in", "RELU", weights=net.normal(16, 16) * GAINS[:, None])
        for _ in range(3):
            x = net.dense(x, 16, "cell", "RELU", weights=cell, bias=np.zeros(16))
        return net.dense(x, 8, "out", weights=net.normal(8, 16) / GAINS)

    model = signatures(unrolled, a=(1, 4, 16))
    result = quantized_with("compensated-rounding", model, samples(model), beside=["equalization"])
    assert {"equalization", "compensated-rounding"} <= set(result.layer("cell#2").methods)
    assert stored_weights(result) == 3
    assert result.sqnr(samples(model, seed=2)) > 22


def test_a_signature_with_no_samples_shares_the_weights_fitted_to_the_other():
    model = signatures(uneven, a=(1, 2, 16), b=(1, 4, 16))
    result = quantized(model, "dynamic-int8", {"a/x": samples(model)["a/x"]})
    assert stored_weights(result) == 2
    assert result.sqnr(samples(model, seed=2)) > 25


def test_a_budget_moves_all_the_uses_of_a_weight_together():
    def build(net, x):
        for _ in range(3):
            x = net.dense(x, 64, activation="RELU")
        return x

    model = signatures(build, a=(1, 2, 64), b=(1, 4, 64))
    whole = len(quantized(model, data=samples(model), effort="fast").content)
    result = quantized(model, data=samples(model), budget=Budget(max_size=whole - 1500))
    assert stored_weights(result) == 3
    assert result.matrix_types == {("int8", "int4"), ("int8", "int8")}


def test_moments_pool_the_spread_of_their_uses_and_keep_the_means_apart():
    net = Net()
    weights, first, second = net.normal(1, 3, 4), net.normal(1, 50, 4), net.normal(1, 150, 4) + 9
    moments = Moments(weights)
    moments.add(first, first, "first")
    moments.add(second + 1, second, "second")
    expected = sum(np.cov(x[0].T, bias=True) * x.shape[1] for x in (first, second)) / 200
    np.testing.assert_allclose(moments.covariances()[0][0], expected, atol=1e-4)
    np.testing.assert_allclose(moments.mean_error(weights, "first"), 0, atol=1e-4)
    np.testing.assert_allclose(moments.mean_error(weights, "second"), weights.sum(-1)[0], atol=1e-4)


def test_a_signature_with_no_samples_gets_the_bias_that_the_fit_relies_on():
    def build(net, x):
        return net.dense(x, 32)

    model, mixing = signatures(build, a=(1, 4, 64), b=(1, 2, 64)), Net(seed=3).normal(8, 64) / 3
    data, test = (samples(model, 96, n, lambda x: x[..., :8] @ mixing + 2) for n in (1, 2))
    without = quantized(model, "dynamic-int4", None)
    result = quantized(model, "dynamic-int4", {"a/x": data["a/x"]})
    assert result.matrix_types == {("float32", "int4")}
    assert result.sqnr(test) > without.sqnr(test) + 10


@pytest.mark.parametrize("count", [8, 40])
def test_samples_that_never_vary_are_no_error(count):
    model = signatures(uneven, a=(1, 2, 16), b=(1, 4, 16))
    zeros = samples(model, count, shaped=np.zeros_like)
    result = quantized(model, data=zeros)
    assert result.matrix_types == {("int8", "int8")}
    assert result.sqnr(zeros) > 20
