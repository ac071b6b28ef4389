"""Small seeded models for the tests of the front door."""

from pathlib import Path

import numpy as np

from quantkit.exporter import export
from quantkit.ir import Array, GraphBuilder, Model, Signature, Tensor


def dense(builder: GraphBuilder, x: Tensor, units: int, name: str, activation="NONE") -> Tensor:
    width = x.shape[-1]
    rng = np.random.default_rng([units, width, len(name)])
    weights = builder.constant(
        (rng.normal(size=(units, width)) / width**0.5).astype(np.float32), f"{name}/kernel"
    )
    bias = rng.normal(scale=0.1, size=units).astype(np.float32)
    return builder.add(
        "FULLY_CONNECTED",
        [x, weights, bias],
        (x.shape[0], units),
        name=name,
        fused_activation_function=activation,
    )


def classifier(batch: int = 1) -> Model:
    """x [batch, 32] to y [batch, 8], with names as lowering writes them."""
    builder = GraphBuilder()
    x = builder.input("serving_default_x:0", (batch, 32))
    x = dense(builder, x, 64, "net/relu/Relu;net/stem/MatMul;net/stem/BiasAdd", "RELU")
    x = dense(builder, x, 64, "net/stem_2/MatMul", "RELU")
    x = builder.add("TANH", [x], x.shape, name="net/squash/Tanh")
    y = dense(builder, x, 8, "net/head/MatMul")
    y.name = "StatefulPartitionedCall:0"
    return Model([Signature("serving_default", builder.finish(y), {"x": 0}, {"y": 0})])


def recurrent() -> Model:
    """Passes its state in and out: (frame, state) to (score, next_state)."""
    builder = GraphBuilder()
    frame, state = builder.input("frame", (1, 8)), builder.input("state", (1, 16))
    terms = [dense(builder, frame, 16, "from_frame"), dense(builder, state, 16, "from_state")]
    next_state = builder.add(
        "TANH", [builder.add("ADD", terms, (1, 16), name="sum")], (1, 16), name="next_state"
    )
    return Model.of(builder.finish(dense(builder, next_state, 4, "score"), next_state))


def samples(count: int, width: int = 32, seed: int = 0) -> Array:
    return np.random.default_rng(seed).uniform(-1, 1, (count, width)).astype(np.float32)


def write(model: Model, path: Path) -> Path:
    export(model).write(path)
    return path
