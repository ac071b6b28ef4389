"""A method that steps aside says why."""

import numpy as np

from quantkit.methods import equalization
from quantkit.methods.method import Price
from quantkit.planner.search import methods
from tests.planner.kit import Net, i32, mlp, quantized
from tests.planner.test_accuracy import language_model, uneven_depthwise


def said(result, *words):
    return any(all(word in note for word in words) for note in result.plan.notes)


def test_a_model_too_large_to_equalize(monkeypatch):
    assert not said(quantized(uneven_depthwise()), "equalization")
    monkeypatch.setattr(equalization, "_LARGEST_MODEL", 100)
    result = quantized(uneven_depthwise())
    assert "equalization" not in result.methods
    assert said(result, "equalization left out 'conv' and 2 more", "GiB of weights")


def test_a_transposed_convolution():
    net = Net()
    x = net.conv(net.input("x", (1, 4, 4, 4)), 8)
    inputs = [i32(1, 8, 8, 4), net.normal(4, 2, 2, 8), x, np.zeros(4, np.float32)]
    options = {"stride_h": 2, "stride_w": 2, "padding": "SAME"}
    model = net.model(net.add("TRANSPOSE_CONV", inputs, (1, 8, 8, 4), name="up", **options))
    result = quantized(model, effort="fast")
    assert said(result, "bias-correction left out 'up'", "transposed convolution")


def test_a_head_that_is_also_a_table():
    model, data = language_model()
    assert said(
        quantized(model, "dynamic-int8", data), "rounding left out 'logits'", "lookup table"
    )


def test_what_was_not_tried_is_named():
    assert said(quantized(mlp(), effort="fast"), "fast skips", "equalization", "wider types")
    without_data = quantized(mlp(), "dynamic-int8", data=None)
    assert said(without_data, "lack of samples", "smoothing, rotation, compensated-rounding.")
    assert not said(quantized(mlp()), "skip")


def test_a_method_in_use_is_not_called_dropped(monkeypatch):
    # Compensated rounding corrects biases too, though the search has turned that method down.
    monkeypatch.setitem(methods._MARGINS_DB, Price.FREE, 100)
    result = quantized(mlp(), "w4a8")
    assert {"compensated-rounding", "bias-correction"} <= result.methods
    assert said(result, "Tried and dropped", "equalization")
    assert not said(result, "Tried and dropped", "bias-correction")
