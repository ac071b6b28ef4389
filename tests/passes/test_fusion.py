"""Fusions on graphs that TensorFlow's converter, or a person, could have written."""

import math

import numpy as np
import pytest

from quantkit.importer import load_model
from quantkit.ir import Model, Node, Quantization, Signature
from quantkit.passes import FUSIONS, fuse
from quantkit.passes.fusion import tied_weights
from tests.formats.graphs import ints, loop_model, normal
from tests.passes.graphs import Builder, feeds, fused, ops

W, GAMMA, BETA = normal(4, 4), normal(4), normal(4, seed=1)
LAYER_NORM = ["MEAN", "SQUARED_DIFFERENCE", "MEAN", "ADD", "RSQRT", "SUB", "MUL", "MUL", "ADD"]


def built(body, shape=(4, 4)):
    b = Builder()
    return b.model(body(b, b.input("x", shape)))


def gelu(b, x, half=0.5, act="NONE"):
    inner = b.op("ADD", x, b.op("MUL", 0.044715, b.op("MUL", b.op("SQUARE", x), x)))
    curve = b.op("TANH", b.op("MUL", inner, math.sqrt(2 / math.pi)))
    return b.op("MUL", b.op("MUL", half, x), b.op("ADD", 1, curve), act=act)


def hard_swish(b, x, act="RELU6"):
    return b.op("MUL", b.op("MUL", x, b.op("ADD", x, 3, act=act)), 1 / 6)


def softmax(b, x, axis=-1, keep_peak=True, keep_total=True, act="NONE"):
    power = b.op("EXP", b.op("SUB", x, b.reduce("REDUCE_MAX", x, axis, keep=keep_peak)))
    return b.op("DIV", power, b.reduce("SUM", power, axis, keep=keep_total), act=act)


def keras_norm(b, x, axis=-1, act="NONE"):
    mean = b.reduce("MEAN", x, axis)
    variance = b.reduce("MEAN", b.op("SQUARED_DIFFERENCE", x, mean), axis)
    gain = b.op("MUL", GAMMA, b.op("RSQRT", b.op("ADD", variance, 0.1)))
    offset = b.op("SUB", BETA, b.op("MUL", mean, gain))
    return b.op("ADD", b.op("MUL", x, gain), offset, act=act)


def flax_variance(b, x, keep=True, act="RELU"):
    mean = b.op("MUL", b.reduce("SUM", x, -1, keep=keep), 1 / x.shape[-1])
    power = b.reduce("MEAN", b.op("SQUARE", x), len(x.shape) - 1, keep=keep)
    return b.op("SUB", power, b.op("SQUARE", mean), act=act)


def over_root(b, x, numerator, act="NONE"):
    return b.op("DIV", numerator, b.op("SQRT", b.op("ADD", b.op("ABS", x), 0.1)), act=act)


def batch_norm(b, x, scale=GAMMA):
    layer = b.op("ADD", BETA, b.dense(x, W.copy(), name="dense"), name="bias")
    return b.op("RELU", b.op("MUL", scale, layer, name="norm"), name="relu")


FUSED = {
    "gelu": (gelu, ["GELU"]),
    "gelu with a fused RELU": (lambda b, x: gelu(b, x, act="RELU"), ["GELU", "RELU"]),
    "softmax with a fused RELU6": (lambda b, x: softmax(b, x, act="RELU6"), ["SOFTMAX"]),
    "hard-swish": (hard_swish, ["HARD_SWISH"]),
    "softmax": (softmax, ["SOFTMAX"]),
    "softmax after a shift by other rows' peaks": (
        lambda b, x: softmax(b, x, keep_peak=False),
        ["REDUCE_MAX", "SUB", "SOFTMAX"],
    ),
    "keras norm": (keras_norm, LAYER_NORM),
    "activated norm": (lambda b, x: keras_norm(b, x, act="RELU"), [*LAYER_NORM[:-1], "ADD+RELU"]),
    "flax variance": (flax_variance, ["MEAN", "SQUARED_DIFFERENCE", "MEAN"]),
    "variance without kept axes": (
        lambda b, x: flax_variance(b, x, keep=False),
        ["MEAN", "SQUARE", "MEAN", "SQUARE", "SUB+RELU"],
    ),
    "an axis listed twice": (lambda b, x: b.op("MUL", b.reduce("SUM", x, 1, -1), 0.25), ["MEAN"]),
    "inverse root": (lambda b, x: over_root(b, x, 1), ["ABS", "ADD", "RSQRT"]),
    "clipped inverse root": (
        lambda b, x: over_root(b, x, 1, "RELU_N1_TO_1"),
        ["ABS", "ADD", "RSQRT", "MUL+RELU_N1_TO_1"],
    ),
    "batch norm": (batch_norm, ["FULLY_CONNECTED+RELU"]),
    "steps up to an activation": (
        lambda b, x: b.op("MUL", b.op("SUB", b.dense(x, W), BETA, act="RELU"), GAMMA),
        ["FULLY_CONNECTED+RELU", "MUL"],
    ),
    "two offsets": (lambda b, x: b.op("ADD", 1, b.op("ADD", BETA, x), act="RELU"), ["ADD+RELU"]),
    "pooling": (lambda b, x: b.reshape(b.reduce("MEAN", x, -1), 4), ["MEAN"]),
    "reshapes": (lambda b, x: b.op("ABS", b.reshape(b.reshape(x, 16), 4, 4)), ["ABS"]),
    "reshapes to an output": (lambda b, x: b.reshape(b.reshape(x, 16), 4, 4), ["RESHAPE"]),
    "transposed rows": (
        lambda b, x: b.dense(b.reshape(b.transpose(b.reshape(x, 4, 2, 2), 0, -1, 1), 4, 4), W),
        ["RESHAPE", "RESHAPE", "FULLY_CONNECTED"],
    ),
}
LEFT_ALONE = {
    "gelu that adds an axis": lambda b, x: gelu(b, x, half=[[[0.5]]]),
    "hard-swish with no ceiling": lambda b, x: hard_swish(b, x, "RELU"),
    "softmax over rows": lambda b, x: softmax(b, x, axis=0),
    "division by other rows' sums": lambda b, x: softmax(b, x, keep_total=False),
    "sum by another count": lambda b, x: b.op("MUL", b.reduce("SUM", x, 1, -1), 1 / 16),
    "activated mean": lambda b, x: b.op("MUL", b.reduce("SUM", x, 1), 0.25, act="RELU"),
    "computed axis": lambda b, x: b.op(
        "MUL", b.add("SUM", [x, b.add("NEG", [ints(1)], (1,), "int32")], (4,)), 0.25
    ),
    "square of a clipped difference": lambda b, x: b.op("SQUARE", b.op("SUB", x, 1, act="RELU")),
    "subtraction from a constant": lambda b, x: b.op("SUB", BETA, b.dense(x, W)),
    "scale after an activation": lambda b, x: b.op("MUL", b.dense(x, W, act="RELU"), GAMMA),
    "scale for each row": lambda b, x: b.op("MUL", b.dense(x, W), GAMMA[:, None]),
    "scale that adds an axis": lambda b, x: b.op("MUL", b.dense(x, W), GAMMA[None, None]),
    "scale that adds channels": lambda b, x: b.op("MUL", b.dense(x, W[:1]), GAMMA),
    "computed bias": lambda b, x: b.op("ADD", b.dense(x, W, b.reduce("SUM", x, 0, keep=False)), 1),
    "factors that overflow": lambda b, x: b.op("MUL", b.op("MUL", b.op("SUB", x, x), 1e30), 1e30),
    "two activations": lambda b, x: b.op("RELU", b.dense(x, W, act="RELU_N1_TO_1")),
}


@pytest.mark.parametrize(("body", "expected"), FUSED.values(), ids=FUSED)
def test_a_pattern_is_fused(body, expected):
    assert ops(fused(built(body))) == expected


@pytest.mark.parametrize("body", LEFT_ALONE.values(), ids=LEFT_ALONE)
def test_what_only_looks_like_a_pattern_is_left_alone(body):
    assert fuse(built(body), FUSIONS) == []


@pytest.mark.parametrize("unknown", [None, ()], ids=["as written today", "as in old files"])
@pytest.mark.parametrize("name", FUSED | LEFT_ALONE)
def test_unknown_ranks_change_no_value(name, unknown):
    model = built(LEFT_ALONE.get(name) or FUSED[name][0])
    for node in model.nodes():
        node.outputs[0].shape = unknown
    fused(model)


@pytest.mark.parametrize("name", FUSED)
def test_any_node_can_be_pinned(name):
    for node in list(built(FUSED[name][0]).nodes()):
        fused(built(FUSED[name][0]), pinned=[node.name])


def test_a_pinned_node_stays_when_nothing_reads_it():
    b = Builder()
    x = b.input("x", (4, 4))
    flat = b.add("RESHAPE", [x, b.add("NEG", [ints(1)], (1,), "int32", "size")], (16,))
    assert ops(fused(b.model(b.reshape(flat, 2, 8)), pinned=["size"])) == ["NEG", "RESHAPE"]


def test_a_fused_node_answers_to_every_name():
    model = built(batch_norm)
    model.graphs[0].nodes[0].outputs[0].name = "net/MatMul;net/BiasAdd"
    (node,) = fused(model).nodes()
    assert node.name == "relu"
    assert {"net/MatMul;net/BiasAdd", "net/MatMul", "net/BiasAdd", "norm"} < set(node.sources)


def test_an_output_is_not_fused_away():
    b = Builder()
    layer = b.dense(b.input("x", (4, 4)), W)
    assert fuse(b.model(b.op("RELU", layer), layer), FUSIONS) == []


def test_a_loop_body_is_fused():
    def step(body, value):
        return body.add("RELU", [body.add("ADD", [value, BETA], (4,))], (4,))

    assert ops(fused(loop_model(step, 4))) == ["WHILE", "LESS", "ADD", "ADD+RELU"]


def test_quantized_ops_are_left_alone():
    b = Builder()
    x = b.input("x", (4, 4), "int8")
    model = b.model(b.add("RELU", [b.add("ADD", [x, x], (4, 4), "int8")], (4, 4), "int8"))
    for tensor in model.tensors():
        tensor.quantization = Quantization.per_tensor(0.1)
    assert fuse(model, FUSIONS) == []


def test_integer_steps_are_left_alone():
    b = Builder()
    total = b.add("SUM", [b.input("x", (4, 1), "int32"), ints(1)], (4,), "int32")
    once = b.add("MUL", [total, np.int32(1)], (4,), "int32")
    assert fuse(b.model(b.add("MUL", [once, np.int32(3)], (4,), "int32")), FUSIONS) == []


def test_a_read_of_a_variable_does_not_move_past_a_write():
    b = Builder()
    state = b.tensor("state", (1, 4))
    state.is_variable = True
    before = b.op("ADD", state, 1)
    after = b.tensor("after", (1, 4))
    b.graph.append(
        Node("RNN", [b.input("x", (1, 4)), *map(b.constant, (W, W, BETA)), state], [after])
    )
    assert fuse(b.model(b.op("RELU", before), after), FUSIONS) == []


def signatures(*bodies):
    builders = [Builder("first")]
    builders += [Builder(f"other{n}", builders[0].names) for n in range(1, len(bodies))]
    graphs = [
        b.finish(body(b, b.input("x", (4, 4)))) for b, body in zip(builders, bodies, strict=True)
    ]
    return Model([Signature.from_tensor_names(graph, graph.name) for graph in graphs])


def test_tied_weights_that_get_one_scale_stay_one_array():
    first, second = fused(signatures(batch_norm, batch_norm)).nodes()
    assert first.input(1).data is second.input(1).data


@pytest.mark.parametrize(
    "other",
    [
        lambda b, x: batch_norm(b, x, scale=BETA),
        lambda b, x: b.dense(x, W.copy()),
        lambda b, x: b.op("ADD", x, W.copy()),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_tied_weights_are_not_stored_twice(other, order):
    model = fused(signatures(*[batch_norm, other][::order]))
    assert [n.op for n in model.graphs[::order][0].nodes] == ["FULLY_CONNECTED", "MUL"]
    assert len({t.data.tobytes() for t in model.tensors() if np.size(t.data) == 16}) == 1


def test_only_so_many_weights_are_copied(monkeypatch):
    monkeypatch.setattr(tied_weights, "MAX_COPIED_BYTES", W.nbytes)
    model = built(lambda b, x: b.op("MUL", b.dense(b.op("MUL", b.dense(x, W), 2), -W), 3))
    assert ops(fused(model)) == ["FULLY_CONNECTED", "FULLY_CONNECTED", "MUL"]


def random_model(random):
    """Each step gives a tensor that broadcasts with any other."""
    b = Builder()

    def pick(*options):
        return options[random.integers(len(options))]

    def activation():
        return pick("NONE", "NONE", "NONE", "RELU", "RELU6", "RELU_N1_TO_1")

    def constant():
        return normal(*pick((1,), (4,), (4,), (4, 1), (1, 1, 1, 4)), seed=pick(0, 1))

    def binary(x):
        pair = [x, pick(constant(), constant(), x, pick(*tensors))][:: pick(1, -1)]
        return b.op(pick("ADD", "SUB", "MUL"), *pair, act=activation())

    def dense(x):
        weights = normal(4, x.shape[-1], seed=pick(0, 1, 2)) / 2
        return b.dense(x, weights, pick(None, BETA), activation())

    def reduced(x):
        result = b.reduce(
            pick("SUM", "MEAN", "REDUCE_MAX"),
            x,
            pick(-1, 0),
            keep=len(x.shape) < 2 or pick(True, False),
        )
        return pick(
            lambda: b.op("MUL", result, 0.25),
            lambda: b.reshape(result, *(n for n in result.shape if n > 1), *pick((), (1,))),
        )()

    steps = [
        *[binary] * 4,
        *[dense] * 3,
        reduced,
        lambda x: b.op(pick("RELU", "RELU6", "NEG"), x),
        lambda x: b.reshape(b.reshape(x, math.prod(x.shape)), *x.shape),
        lambda x: gelu(b, x, act=activation()),
        lambda x: hard_swish(b, x),
        lambda x: softmax(b, x, pick(0, -1), pick(True, False), pick(True, False), activation()),
        lambda x: keras_norm(b, x, pick(0, -1), activation()),
        lambda x: flax_variance(b, x, len(x.shape) < 2 or pick(True, False), activation()),
        lambda x: over_root(b, x, pick(1, x, constant()), activation()),
    ]
    tensors = [b.input("x", pick((4, 4), (4, 4, 4), (1, 4, 4, 4)))]
    for _ in range(6):
        result = pick(*steps)(pick(*[tensors[-1]] * 4, pick(*tensors)))
        tensors.append(result if result.shape else b.reshape(result, 1))
    return b.model(*dict.fromkeys([tensors[-1], pick(*b.graph.nodes).outputs[0]]))


@pytest.mark.parametrize("seed", range(150))
def test_a_random_graph_keeps_its_values(seed):
    random = np.random.default_rng(seed)
    model = random_model(random)
    feed = feeds(model)
    if seed % 3 == 0:
        for tensor in (t for t in model.tensors() if t.data is None and t.shape):
            tensor.shape, tensor.default_shape = (-1, *tensor.shape[1:]), tensor.shape
    needed = [tensor.producer for tensor in model.graphs[0].outputs]
    fused(model, [node.name for node in needed if random.random() < 0.2], feed)


def test_a_keras_layer_norm_gets_its_gamma_last(tmp_path):
    import keras

    keras.utils.set_random_seed(0)
    random = {"gamma_initializer": "random_normal", "beta_initializer": "random_normal"}
    layers = [keras.layers.LayerNormalization(name="norm", **random), keras.layers.Dense(4, "gelu")]
    keras.Sequential([keras.Input((5, 8), batch_size=2), *layers]).save(tmp_path / "model.keras")
    model = fused(load_model(tmp_path / "model.keras"))
    assert ops(model)[-5:] == ["MUL", "MUL", "ADD", "FULLY_CONNECTED", "GELU"]
    normalize, gamma = model.graphs[0].nodes[-5:-3]
    assert (normalize.input(1).producer.op, gamma.input(1).data.shape) == ("RSQRT", (8,))
    assert all(any("/norm/" in name for name in node.sources) for node in (normalize, gamma))
