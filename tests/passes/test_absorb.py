"""Pads, scales and shifts that go into a layer further on, or further back."""

import numpy as np
import pytest

from tests.formats.graphs import normal
from tests.passes.graphs import Builder, fused, ops

GAIN, SHIFT = normal(4), normal(4, seed=1)


def conv(b, x, size=3, stride=1, padding="VALID", op="CONV_2D", dilation=1, act="NONE"):
    reach = (size - 1) * dilation + 1 if padding == "VALID" else 1
    sizes = [(n - reach) // stride + 1 for n in x.shape[1:3]]
    options = {"stride_h": stride, "stride_w": stride, "fused_activation_function": act}
    options |= {"dilation_h_factor": dilation, "dilation_w_factor": dilation, "padding": padding}
    options |= {} if op == "CONV_2D" else {"depth_multiplier": 1}
    weights = normal(4 if op == "CONV_2D" else 1, size, size, 4, seed=len(b.graph.nodes))
    return b.add(op, [x, weights, normal(4)], (1, *sizes, 4), **options)


def pad(b, x, before, after):
    amounts = np.int32([[0, 0], [before, after], [before, after], [0, 0]])
    return b.add("PAD", [x, amounts], np.add(x.shape, amounts.sum(1)).tolist())


def fused_ops(body, shape=(1, 8, 8, 4)):
    b = Builder()
    return ops(fused(b.model(body(b, b.input("x", shape)))))


@pytest.mark.parametrize("op", ["CONV_2D", "DEPTHWISE_CONV_2D"])
@pytest.mark.parametrize(
    ("size", "amounts", "options", "folds"),
    [
        (8, (1, 1), {}, True),
        (8, (0, 1), {"stride": 2}, True),
        (7, (1, 1), {"stride": 2}, True),
        (8, (2, 2), {"dilation": 2}, True),
        (8, (1, 1), {"stride": 2}, False),
        (8, (2, 0), {}, False),
        (8, (1, 1), {"padding": "SAME"}, False),
    ],
)
def test_a_pad_is_folded_where_it_is_what_same_adds(op, size, amounts, options, folds):
    found = fused_ops(
        lambda b, x: conv(b, pad(b, x, *amounts), op=op, **options), (1, size, size, 4)
    )
    assert found == ["PAD"] * (not folds) + [op]


def batch_norm(b, x):
    return b.op("SUB", b.op("MUL", x, GAIN), SHIFT)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (conv, ["CONV_2D"]),
        (lambda b, x: conv(b, x, op="DEPTHWISE_CONV_2D", act="RELU"), ["DEPTHWISE_CONV_2D+RELU"]),
        (lambda b, x: conv(b, x, size=1, padding="SAME"), ["CONV_2D"]),
        (lambda b, x: b.dense(x, normal(3, 4)), ["FULLY_CONNECTED"]),
        (lambda b, x: conv(b, x, padding="SAME"), ["MUL", "SUB", "CONV_2D"]),
    ],
)
def test_a_batch_norm_after_an_activation_goes_into_the_next_layer(layer, expected):
    found = fused_ops(lambda b, x: layer(b, batch_norm(b, conv(b, x, act="RELU"))))
    assert found == ["CONV_2D+RELU", *expected]


def test_an_input_stays_standardized_but_loses_a_plain_factor():
    assert fused_ops(lambda b, x: conv(b, batch_norm(b, x))) == ["MUL", "SUB", "CONV_2D"]
    assert fused_ops(lambda b, x: conv(b, b.op("MUL", x, 1 / 255), padding="SAME")) == ["CONV_2D"]


@pytest.mark.parametrize("own_keys", [True, False])
def test_the_factor_on_attention_scores_goes_into_the_queries(own_keys):
    def attention(b, x):
        def heads(seed):
            projected = b.dense(x, normal(8, 4, seed=seed), normal(8))
            return b.transpose(b.reshape(projected, 1, 5, 2, 4), 0, 2, 1, 3)

        queries = heads(1)
        keys = heads(2) if own_keys else queries
        return b.op("MUL", b.add("BATCH_MATMUL", [queries, keys], (1, 2, 5, 5), adj_y=True), 0.5)

    assert ("MUL" in fused_ops(attention, (1, 5, 4))) != own_keys
