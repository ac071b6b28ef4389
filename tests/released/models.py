"""The models that the stored files belong to. Changing one orphans its files: add another.

A fingerprint covers every bit of every weight. So weights are small multiples of a power of two,
and batch norms have gains that are powers of two: folding them rounds nothing, on any CPU.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.released.flatbuffer import Writer

_EPSILON = 2.0**-10


class Draws:
    """NumPy promises that RandomState's streams never change, which it does not for Generator's."""

    def __init__(self, seed):
        self._random = np.random.RandomState(seed)

    def integers(self, stop, *shape):
        return self._random.randint(0, stop, shape, np.int32)

    def __call__(self, *shape):
        """Bell-shaped, between -1 and 1."""
        return ((self.integers(1024, *shape) - self.integers(1024, *shape)) / 1024).astype("f4")

    def batch_norm(self, channels):
        """Gamma, beta, mean and variance."""
        gamma = np.float32([0.5, 1, 2])[self.integers(3, channels)]
        return [gamma, self(channels), self(channels), np.full(channels, 1 - _EPSILON, "f4")]


def two_signatures(folder: Path) -> Path:
    """A SavedModel whose signatures share two layers."""
    import tensorflow as tf

    draw, module = Draws(1), tf.Module()
    shapes = {"hidden": (8, 12), "embed": (12, 6), "head": (6, 4)}
    module.layers = {
        name: (tf.Variable(draw(*shape), name=name), tf.Variable(draw(shape[1]), name=f"{name}_b"))
        for name, shape in shapes.items()
    }

    def dense(name, x, activation=tf.identity):
        with tf.name_scope(name):
            weights, bias = module.layers[name]
            return activation(tf.nn.bias_add(x @ weights, bias))

    @tf.function(input_signature=[tf.TensorSpec((1, 8), name="x")], autograph=False)
    def encode(x):
        return {"embedding": dense("embed", dense("hidden", x, tf.nn.relu))}

    @tf.function(input_signature=[tf.TensorSpec((1, 8), name="x")], autograph=False)
    def score(x):
        return {"scores": dense("head", dense("embed", dense("hidden", x, tf.nn.relu), tf.tanh))}

    tf.saved_model.save(module, str(folder / "model"), {"encode": encode, "score": score})
    return folder / "model"


def keras_file(folder: Path) -> Path:
    """A batch norm and a ReLU that lowering fuses, and a loop."""
    import keras

    draw, layers = Draws(2), keras.layers
    x = image = keras.Input((4, 4, 2), batch_size=1, name="x")
    for layer in (
        layers.Conv2D(4, 3, padding="same", name="conv"),
        layers.BatchNormalization(epsilon=_EPSILON, name="norm"),
        layers.ReLU(name="relu"),
        layers.Reshape((4, 16), name="rows"),
        layers.SimpleRNN(6, name="rnn"),
        layers.Dense(5, name="head"),
    ):
        x = layer(x)
        weights = [draw(*weight.shape) / 2 for weight in layer.weights]
        layer.set_weights(draw.batch_norm(4) if layer.name == "norm" else weights)
    keras.Model(image, {"y": x}, name="net").save(folder / "model.keras")
    return folder / "model.keras"


def onnx_file(folder: Path) -> Path:
    """A batch norm, a ReLU, a flattening, a bias, a layer norm and a GELU for import to fuse."""
    import onnx
    from onnx import helper, numpy_helper

    draw, nodes, constants = Draws(3), [], []

    def add(op, name, *inputs, **attributes):
        names = [x if isinstance(x, str) else f"{name}.{i}" for i, x in enumerate(inputs)]
        for constant, values in zip(names, inputs, strict=True):
            if not isinstance(values, str):
                constants.append(numpy_helper.from_array(np.asarray(values, "f4"), constant))
        nodes.append(helper.make_node(op, names, [name], f"/{name}/{op}", **attributes))

    add("Conv", "conv", "x", draw(4, 2, 3, 3), draw(4))
    add("BatchNormalization", "bn", "conv", *draw.batch_norm(4), epsilon=_EPSILON)
    add("Relu", "relu", "bn")
    add("Flatten", "flatten", "relu")
    add("MatMul", "hidden", "flatten", draw(16, 12))
    add("Add", "bias", "hidden", draw(12))
    add("LayerNormalization", "norm", "bias", 1 + draw(12) / 2, draw(12), epsilon=_EPSILON)
    add("Div", "gelu/scaled", "norm", 1.4142135)
    add("Erf", "gelu/erf", "gelu/scaled")
    add("Add", "gelu/shifted", "gelu/erf", 1)
    add("Mul", "gelu/gated", "norm", "gelu/shifted")
    add("Mul", "gelu/halved", "gelu/gated", 0.5)
    add("Gemm", "y", "gelu/halved", draw(5, 12), draw(5), transB=1)
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in (("x", (1, 2, 4, 4)), ("y", (1, 5)))
    )
    graph = helper.make_graph(nodes, "net", [x], [y], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def unfused(folder: Path) -> Path:
    """Activations, a gain and a bias that stand alone, where a converter would have fused them."""
    draw, net = Draws(4), Writer()
    net.input("x", (1, 4, 4, 2))
    valid = schema.Conv2DOptionsT(padding=schema.Padding.VALID, strideW=1, strideH=1)
    net.op("CONV_2D", ["x", draw(6, 3, 3, 2), draw(6)], "conv", (1, 2, 2, 6), valid)
    net.op("MUL", ["conv", 1 + draw(6) / 2], "conv_gain", (1, 2, 2, 6), schema.MulOptionsT())
    net.op("RELU", ["conv_gain"], "conv_relu", (1, 2, 2, 6))
    net.op("RESHAPE", ["conv_relu", np.int32([1, 24])], "flat", (1, 24))
    net.dense("hidden", "flat", draw(32, 24))
    net.op("ADD", ["hidden", draw(32)], "hidden_bias", (1, 32), schema.AddOptionsT())
    net.op("RELU6", ["hidden_bias"], "hidden_relu", (1, 32))
    net.dense("neck", "hidden_relu", draw(16, 32), draw(16))
    net.op("RELU", ["neck"], "neck_relu", (1, 16))
    net.dense("y", "neck_relu", draw(5, 16), draw(5))
    net.signature("y")
    return net.save(folder / "model.tflite")


def _cell(net: Writer, draw: Draws, state: str) -> None:
    net.dense("drive", "x", draw(6, 8), draw(6))
    net.dense("recur", state, draw(6, 6) / 2)
    net.op("ADD", ["drive", "recur"], "sum", (1, 6), schema.AddOptionsT())
    net.op("TANH", ["sum"], "next_state", (1, 6))
    net.dense("y", "next_state", draw(4, 6), draw(4))


def variables(folder: Path) -> Path:
    """A recurrent cell whose state is a resource variable, which does not start at zero."""
    draw, net = Draws(5), Writer()
    handle = schema.VarHandleOptionsT(container="", sharedName="memory")
    net.input("x", (1, 8))
    net.op("CALL_ONCE", [], options=schema.CallOnceOptionsT(initSubgraphIndex=1))
    net.op("VAR_HANDLE", [], "handle", (), handle, "resource")
    net.op("READ_VARIABLE", ["handle"], "state", (1, 6))
    _cell(net, draw, "state")
    net.op("ASSIGN_VARIABLE", ["handle", "next_state"])
    net.signature("y")
    net.begin("initialize")
    net.op("VAR_HANDLE", [], "first_handle", (), handle, "resource")
    net.constant("first_state", draw(1, 6))
    net.op("ASSIGN_VARIABLE", ["first_handle", "first_state"])
    return net.save(folder / "model.tflite")


def fed_back(folder: Path) -> Path:
    """The same cell, with state that the app feeds back."""
    net = Writer()
    net.input("x", (1, 8))
    net.input("state", (1, 6))
    _cell(net, Draws(6), "state")
    net.signature("y", "next_state")
    return net.save(folder / "model.tflite")


def outliers(folder: Path) -> Path:
    """A residual stream far from zero, which takes wide islands and smoothing."""
    draw, net = Draws(7), Writer()
    offsets = 512 * draw(8)

    def reader(name, source, rows):
        weights = draw(rows, 8)
        # These sums are exact in float64.
        net.dense(name, source, weights, np.float32(-weights.astype("f8") @ offsets))

    net.input("x", (1, 8))
    net.dense("stem", "x", draw(8, 8), offsets)
    net.op("ADD", ["stem", "x"], "skip", (1, 8), schema.AddOptionsT())
    reader("up", "skip", 12)
    net.op("TANH", ["up"], "curve", (1, 12))
    net.dense("down", "curve", draw(8, 12), draw(8))
    net.op("ADD", ["skip", "down"], "stream", (1, 8), schema.AddOptionsT())
    reader("y", "stream", 5)
    net.signature("y")
    return net.save(folder / "model.tflite")


def tied(folder: Path, outlier: float = 1) -> Path:
    """An embedding table that is also the output head. An `outlier` in its input is smoothed."""
    draw, net = Draws(8), Writer()
    gains = np.float32([outlier, *[1] * 31])
    net.input("x", (4,), "int32")
    net.constant("table", draw(24, 32) / gains)
    net.op("GATHER", ["table", "x"], "embed", (4, 32), schema.GatherOptionsT())
    net.dense("mix", "embed", draw(32, 32), draw(32), rows=4)
    net.op("TANH", ["mix"], "curve", (4, 32))
    net.op("MUL", ["curve", gains], "gain", (4, 32), schema.MulOptionsT())
    options = schema.FullyConnectedOptionsT()
    net.op("FULLY_CONNECTED", ["gain", "table", None], "y", (4, 24), options)
    net.signature("y")
    return net.save(folder / "model.tflite")


@dataclass(frozen=True)
class Example:
    build: Callable[[Path], Path]
    # Of the input `x` in one call.
    shape: tuple[int, ...]
    # The options that each of its plans is made with.
    plans: Mapping[str, dict] = field(default_factory=lambda: {"int8": {}})
    state_pairs: Mapping[str, str] = field(default_factory=dict)
    # The size of the vocabulary, if `x` holds tokens.
    tokens: int = 0
    # Of `quantize`, for every run: a plan does not record them.
    options: Mapping[str, object] = field(default_factory=dict)

    def samples(self, seed: int, count: int) -> list[dict[str, np.ndarray]]:
        draw, shape = Draws(seed), (count, *self.shape)
        values = draw.integers(self.tokens, *shape) if self.tokens else 2 * draw(*shape)
        return [{"x": x} for x in values]


_DYNAMIC = {"dynamic": {"recipe": "dynamic-int8"}}
EXAMPLES = {
    "two_signatures": Example(two_signatures, (1, 8)),
    "keras": Example(keras_file, (1, 4, 4, 2)),
    "onnx": Example(onnx_file, (1, 2, 4, 4)),
    "unfused": Example(
        unfused,
        (1, 4, 4, 2),
        plans={
            "int8": {},
            "w4a8": {"recipe": "w4a8"},
            "budget": {"min_sqnr": 40},
            "rules": {"recipe": "layers.toml"},
        },
    ),
    "variables": Example(variables, (1, 8)),
    "fed_back": Example(
        fed_back, (1, 8), state_pairs={"next_state": "state"}, options={"io": "int8"}
    ),
    "outliers": Example(outliers, (1, 8), plans={"wide": {}, "int16": {"integer_only": True}}),
    "tied": Example(tied, (4,), _DYNAMIC, tokens=24),
    "tied_smoothed": Example(partial(tied, outlier=64), (4,), _DYNAMIC, tokens=24),
}
