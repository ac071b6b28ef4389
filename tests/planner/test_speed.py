"""Layers that leave their recipe because a CPU runs them faster so."""

import pytest

from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.plan import FOR_SPEED
from quantkit.precision import INT8
from quantkit.working.request import LayerRule
from tests.planner.kit import Net, i32, noise, quantized


def division(result):
    return LiteRTSession(result.content).division()


def between_convolutions(op="PRELU", size=16):
    net = Net()
    x = net.conv(net.input("x", (1, size, size, 8)), 16, 3, "first")
    slopes = [net.normal(16, std=0.2)] * (op == "PRELU")
    skip = net.op(op, x, *slopes, name="curve")
    return net.model(net.conv(skip, 8, 3, "second"), net.conv(x, 8, name="beside"))


@pytest.mark.parametrize("op", ["PRELU", "HARD_SWISH", "RELU", "ABS"])
def test_an_op_that_would_split_an_int8_model_stays_float(op):
    result = quantized(between_convolutions(op), effort="fast")
    assert division(result) == (1, {})
    assert (result.float_ops, result.matrix_types) == ([op], {("int8", "int8")})
    assert result.layer("curve").reason == FOR_SPEED
    assert any("--integer-only" in note for note in result.plan.notes)
    assert result.sqnr() > 25


def test_a_residual_sum_follows_its_activation_into_float():
    net = Net()
    x = net.input("x", (1, 16, 16, 8))
    for _ in range(2):
        x = net.op("PRELU", net.op("ADD", x, net.conv(x, 8, 3)), net.normal(8, std=0.2))
    result = quantized(net.model(x), effort="fast")
    assert (result.float_ops, result.matrix_types) == (["ADD", "PRELU"] * 2, {("int8", "int8")})


@pytest.mark.parametrize(("size", "dtype"), [(8, "int8"), (64, "float32")])
def test_a_large_depthwise_layer_after_a_float_op_computes_in_float(size, dtype):
    net = Net()
    x = net.op("PRELU", net.conv(net.input("x", (1, size, size, 32)), 32, 3), net.normal(32))
    model = net.model(net.conv(net.depthwise(x), 32, 3, "last"))
    result = quantized(model, data=noise(model, 4), effort="fast")
    assert [node.input(0).dtype for node in result.nodes("DEPTHWISE_CONV_2D")] == [dtype]
    assert {node.input(0).dtype for node in result.nodes("CONV_2D")} == {"int8"}
    assert division(result) == (1, {})


@pytest.mark.parametrize(
    "options",
    [
        {"integer_only": True},
        {"input_type": "int8", "output_type": "int8"},
        {"target": "micro"},
        {"rules": {"curve": LayerRule("rule 1", INT8)}},
    ],
)
def test_it_stays_int8_for_whoever_wants_integers(options):
    result = quantized(between_convolutions(), effort="fast", **options)
    assert not result.float_ops
    assert division(result) == (2, {"curve": "PRELU"})


def test_a_declined_op_on_few_values_stays_int8():
    assert not quantized(between_convolutions(size=2), effort="fast").float_ops


@pytest.mark.parametrize(("rows", "dtype"), [(4, "int8"), (64, "float32")])
def test_a_large_product_of_activations_is_float(rows, dtype):
    net = Net()
    x = net.input("x", (1, rows, 32))
    pair = net.dense(x, 32, "queries"), net.dense(x, 32, "keys")
    scores = net.add("BATCH_MATMUL", pair, (1, rows, rows), adj_y=True)
    result = quantized(net.model(net.dense(scores, 4)), effort="fast")
    assert [node.input(0).dtype for node in result.nodes("BATCH_MATMUL")] == [dtype]
    assert {node.input(0).dtype for node in result.nodes("FULLY_CONNECTED")} == {"int8"}


def test_dynamic_int8_computes_in_float_where_that_is_faster():
    net = Net()
    x = net.conv(net.input("x", (1, 16, 16, 8)), 16, name="narrow", activation="RELU")
    model = net.model(net.conv(net.depthwise(x), 32, 3, "wide"))
    result = quantized(model, "dynamic-int8", noise(model, 16), effort="fast")
    assert {x.name: x.precision.name for x in result.plan.layers.values()} == {
        "narrow": "weights-int8",
        "depthwise": "weights-int8",
        "wide": "dynamic-int8",
    }
    assert [node.input(1).dtype for node in result.nodes("CONV_2D")] == ["float32", "int8"]
    assert division(result) == (1, {})
    assert result.sqnr() > 30


def padded_convolution(net, x, units):
    """With a border that SAME padding would not give."""
    _, size, _, channels = x.shape
    border = i32([0, 0], [1, 1], [1, 1], [0, 0])
    x = net.add("PAD", [x, border], (1, size + 2, size + 2, channels), name="pad")
    inputs = [x, net.normal(units, 3, 3, channels, std=0.1), net.normal(units)]
    shape, options = (1, size // 2, size // 2, units), {"stride_h": 2, "stride_w": 2}
    return net.add("CONV_2D", inputs, shape, name="padded", padding="VALID", **options)


def test_no_conversion_comes_between_a_pad_and_its_convolution():
    net = Net()
    x = padded_convolution(net, net.input("x", (1, 96, 96, 3)), 24)
    model = net.model(net.conv(net.op("PRELU", x, net.normal(24)), 32, 3))
    result = quantized(model, data=noise(model, 4), effort="fast")
    first, second = result.nodes("CONV_2D")
    assert (first.input(0).producer.op, first.input(0).dtype) == ("PAD", "float32")
    assert second.input(0).dtype == "int8"


@pytest.mark.parametrize(("channels", "dtype"), [(16, "float32"), (64, "int8")])
def test_a_dynamic_convolution_must_make_up_for_losing_its_pad(channels, dtype):
    net = Net()
    model = net.model(padded_convolution(net, net.input("x", (1, 32, 32, channels)), 16))
    result = quantized(model, "dynamic-int8", noise(model, 4), effort="fast")
    assert [node.input(1).dtype for node in result.nodes("CONV_2D")] == [dtype]
