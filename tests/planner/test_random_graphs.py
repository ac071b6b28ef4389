"""Seeded random networks: rescaling keeps the float outputs, and every plan runs."""

import numpy as np
import pytest

from quantkit.calibrator import calibrate
from quantkit.data import Splits, open_dataset
from quantkit.exporter import export
from quantkit.methods import METHODS
from quantkit.plan import Plan
from quantkit.planner.builder import PlanBuilder
from quantkit.planner.choices import Choices
from quantkit.planner.prepare import FUSION_NAMES, prepare
from quantkit.rewriter import rewrite
from tests.planner.kit import Net, Quantized, f32, i32, noise, request_for


def random_network(seed):
    net = Net(seed=seed)
    choose = net.random.choice
    values = [net.conv(net.input("x", (1, 6, 6, 4)), 8, 3)]

    def uneven(*shape):
        return f32(np.exp(net.random.normal(size=shape) * 0.8))

    def activation():
        return str(choose(["NONE", "RELU", "RELU6"]))

    def other():
        return values[net.random.integers(len(values))]

    def window(op, x):
        return net.op(op, x, filter_height=2, filter_width=2, stride_h=1, stride_w=1)

    def pooled(x):
        return net.add("MEAN", [x, i32(1, 2)], (1, 1, 1, 8), keep_dims=True)

    layers = [
        lambda x: net.conv(
            x, 8, int(choose([1, 3])), activation=activation(), gain=uneven(8, 1, 1, 1)
        ),
        lambda x: net.depthwise(x, activation=activation(), gain=uneven(8)),
        lambda x: net.dense(x, 8, activation=activation()),
        lambda x: net.op(str(choose(["ADD", "SUB", "MAXIMUM", "MINIMUM"])), x, other()),
        lambda x: net.op(
            "MUL", x, net.op("LOGISTIC", choose([x, other(), net.conv(pooled(x), 8)]))
        ),
        lambda x: net.op(str(choose(["ADD", "MUL", "MAXIMUM"])), x, uneven(8)),
        lambda x: net.op(str(choose(["RELU", "RELU6", "TANH", "HARD_SWISH", "GELU", "ABS"])), x),
        lambda x: net.op("PRELU", x, uneven(8) / 10),
        lambda x: net.conv(net.concat(x, other()), 8),
        lambda x: net.concat(*net.split(x, 2)[::-1]),
        lambda x: window(str(choose(["MAX_POOL_2D", "AVERAGE_POOL_2D"])), x),
        lambda x: net.reshape(net.reshape(x, 1, 18, 16), 1, 6, 6, 8),
        lambda x: net.add("TRANSPOSE", [x, i32(0, 2, 1, 3)], x.shape),
    ]
    for _ in range(9):
        values.append(layers[net.random.integers(len(layers))](values[-1]))
    return net.model(net.conv(values[-1], 8))


@pytest.mark.parametrize(
    "seed, per_tensor", [(seed, False) for seed in range(24)] + [(seed, True) for seed in range(9)]
)
def test_random_network(seed, per_tensor):
    model = random_network(seed)
    recipe, least_db = [("int8", 12), ("int16x8", 25), ("dynamic-int8", 22)][seed % 3]
    arrays = noise(model, 24)
    data = open_dataset(arrays, model)
    request = request_for(recipe, integer_only=seed % 12 == 9, per_tensor=per_tensor)
    fused = prepare(model, request, FUSION_NAMES).model
    builder = PlanBuilder(fused, request, calibrate(fused, data), Splits.of(data))
    widened = frozenset(name for name in builder.islands if seed % 2 and recipe == "int8")
    # Refinement starts TensorFlow, which takes far longer than all the rest.
    methods = (name for name, method in METHODS.items() if seed < 2 or not method.refine)
    choices = Choices(frozenset(methods), widened=widened)

    def sqnr(plan):
        return Quantized(model, plan, export(rewrite(plan)).to_bytes()).sqnr(arrays)

    assert sqnr(Plan(builder.working_copy(choices).model)) > 90
    assert sqnr(builder.plan(choices)) > least_db - 6 * per_tensor
