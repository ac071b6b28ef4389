"""Table-coded weights, on TFLite Micro's own decode op."""

import math

import numpy as np
import pytest

from quantkit.execution import MICRO, Program
from quantkit.exporter import export
from quantkit.importer.tflite import read_tflite
from quantkit.ir import GraphBuilder, Model, Quantization, Tensor
from quantkit.ir.tables import DECODE, with_tables_looked_up
from quantkit.ops import WEIGHTS
from quantkit.precision import W2A8, W3A8, W4A8
from quantkit.rewriter import add_decode_ops, rewrite
from quantkit.targets import target_named
from quantkit.working.request import LayerRule
from tests.calibrator.models import branch, loop
from tests.execution.models import KEY
from tests.planner.kit import Net, f32, i32, noise, quantized
from tests.planner.test_state import inside


@pytest.fixture(scope="module")
def micro():
    with Program(MICRO) as program:
        yield program


def decodes(model):
    return [node for node in model.nodes() if node.custom_code == DECODE]


def returning(values, bits, axis, channels):
    """A model whose output is its weights."""
    scales = Quantization.of_rows(np.ones(channels, np.float32), axis=axis)
    weights = Tensor("weights", "int8", values.shape, values, scales, index_bits=bits)
    b = GraphBuilder()
    b.input("x", (1,))
    return Model.of(b.finish(b.add("RESHAPE", [weights, i32(-1)], (values.size,), "int8", "y")))


def drawn(shape, axis, tables, length):
    """Integers that take `length` values in each of so many tables."""
    random, channels = np.random.default_rng(0), shape[axis]
    levels = np.int8([random.choice(255, length, replace=False) - 127 for _ in range(tables)])
    picks = random.integers(length, size=(channels, math.prod(shape) // channels))
    rows = np.take_along_axis(np.broadcast_to(levels, (channels, length)), picks, 1)
    others = [size for at, size in enumerate(shape) if at != axis]
    return np.ascontiguousarray(np.moveaxis(rows.reshape(channels, *others), 0, axis))


@pytest.mark.parametrize("bits", [2, 3])
@pytest.mark.parametrize("sharing", ["own tables", "one table", "one scale"])
@pytest.mark.parametrize(
    "shape, axis",
    [
        ((8, 64), 0),
        # The kernel takes 16 or 32 indices at once, from wherever they are aligned.
        ((5, 3, 3, 13), 0),
        ((7, 33), 0),
        ((1, 100), 0),
        ((1, 5, 5, 7), 3),
        ((1, 9, 9, 1), 3),
    ],
)
def test_the_op_gives_back_the_integers(shape, axis, sharing, bits, micro):
    tables = shape[axis] if sharing == "own tables" else 1
    values = drawn(shape, axis, tables, 1 << bits)
    model = returning(values, bits, axis, 1 if sharing == "one scale" else shape[axis])
    file = read_tflite(export(add_decode_ops(model)).to_bytes())
    (indices, header), (decoded,) = decodes(file)[0].inputs, decodes(file)[0].outputs
    assert indices.data.nbytes == math.ceil(values.size * bits / 8)
    assert header.data.nbytes == 16 + (tables << bits)
    assert decoded.dtype == "int8"
    micro.load(file)
    np.testing.assert_array_equal(micro.run(KEY, {"x": f32([0])})["y"], values.ravel())
    np.testing.assert_array_equal(next(with_tables_looked_up(file).nodes()).input(0).data, values)


@pytest.mark.parametrize("length, bits", [(1, 2), (3, 2), (5, 3), (16, 4), (100, 7), (200, None)])
def test_indices_are_as_wide_as_the_integers_need(length, bits, micro):
    values = drawn((2, 2000), 0, 2, length)
    model = add_decode_ops(returning(values, 2, 0, 2))
    assert [node.input(1).data[5] for node in decodes(model)] == ([bits] if bits else [])
    micro.load(model)
    np.testing.assert_array_equal(micro.run(KEY, {"x": f32([0])})["y"], values.ravel())


@pytest.mark.parametrize("damage", ["coding", "no bits", "stride", "indices", "header", "input"])
def test_an_op_that_cannot_be_read_stays(damage):
    model = add_decode_ops(returning(drawn((4, 64), 0, 4, 8), 3, 0, 4))
    (node,) = decodes(model)
    indices, header = node.operands
    if change := {"coding": (0, 1), "no bits": (5, 0), "stride": (6, 99)}.get(damage):
        header.data[change[0]] = change[1]
    elif damage == "input":
        node.inputs = [indices]
    else:
        short = indices if damage == "indices" else header
        short.data = short.data[:10]
    assert len(decodes(with_tables_looked_up(model))) == 1


def every_layer():
    net = Net()
    x = net.conv(net.input("x", (1, 6, 6, 32)), 48, 3, "conv", "RELU")
    # Large enough that a table pays, and that it is no layer to spare.
    weights, options = net.normal(1, 9, 9, 48, std=1 / 6), {"stride_h": 1, "stride_w": 1}
    inputs = [x, weights, net.normal(48)]
    x = net.add("DEPTHWISE_CONV_2D", inputs, x.shape, name="depth", depth_multiplier=1, **options)
    inputs = [i32(1, 6, 6, 8), net.normal(8, 3, 3, 48, std=0.05), x, net.normal(8)]
    x = net.add("TRANSPOSE_CONV", inputs, (1, 6, 6, 8), name="up", **options)
    return net.model(net.dense(net.reshape(x, 1, 288), 16, "head"))


def on_micro(model, recipe, micro, **options):
    """The plan and its file, which must give what the same integers give as int8 constants."""
    plan = quantized(model, recipe, target="micro", **{"effort": "fast", **options}).plan
    file = read_tflite(export(add_decode_ops(rewrite(plan))).to_bytes())
    feeds, outputs = [{"x": x[None]} for x in noise(model, 8, seed=2)["x"]], []
    for form in model, rewrite(plan), file:
        micro.load(form)
        outputs.append(np.array([list(micro.run(KEY, feed).values()) for feed in feeds]))
    expected, plain, found = outputs
    np.testing.assert_array_equal(found, plain)
    return plan, file, 10 * np.log10(np.sum(expected**2) / np.sum((found - expected) ** 2))


@pytest.mark.parametrize("per_tensor", [False, True])
@pytest.mark.parametrize("effort", ["fast", "standard"])
@pytest.mark.parametrize("precision, least_db", [(W3A8, 8), (W2A8, 2)], ids=["w3a8", "w2a8"])
def test_each_kind_of_layer_reads_decoded_weights(precision, least_db, effort, per_tensor, micro):
    rules = {"depth": LayerRule("the test", precision)}
    options = {"rules": rules, "effort": effort, "per_tensor": per_tensor}
    _, file, sqnr = on_micro(every_layer(), precision.name, micro, **options)
    assert sqnr > least_db
    nodes = list(file.nodes())
    assert len(decodes(file)) == 4
    for decode in decodes(file):
        layer, (weights,) = nodes[nodes.index(decode) + 1], decode.outputs
        assert layer.input(1) is weights
        assert (weights.dtype, layer.input(WEIGHTS[layer.op].source).dtype) == ("int8", "int8")
        assert (weights.quantization.scale.size == 1) == per_tensor
        bits = precision.weights.bits
        assert decode.input(0).data.nbytes == math.prod(weights.shape) * bits // 8


def stack(depth, tied=False):
    net = Net()
    x, shared = net.input("x", (1, 96)), net.constant(net.normal(96, 96, std=0.1))
    for index in range(depth):
        x = net.dense(x, 96, f"layer{index}", weights=shared if tied else None)
    return net.model(x)


def test_the_arena_holds_one_layers_weights_at_a_time(micro):
    arenas = []
    for depth in 1, 4:
        on_micro(stack(depth), "w3a8", micro)
        arenas.append(micro.arena_bytes())
    assert 96 * 96 < arenas[0] < arenas[1] < 2 * 96 * 96


def test_shared_weights_are_stored_once_and_decoded_for_each_reader(micro):
    _, file, _ = on_micro(stack(3, tied=True), "w3a8", micro)
    assert len(decodes(file)) == 3
    assert len({node.input(0).data.ctypes.data for node in decodes(file)}) == 1


def test_loops_and_branches_decode_their_own_weights(micro):
    def layer(seed):
        return lambda b, x: inside(b, seed).op("TANH", inside(b, seed).dense(x, 96))

    net = Net()
    x = loop(net, net.input("x", (1, 96)), 3, layer(1), "loop")
    _, file, _ = on_micro(net.model(branch(net, x, 0, layer(2), layer(3))), "w3a8", micro)
    assert len({node.graph for node in decodes(file)}) == 3
    assert file.graphs[0] not in {node.graph for node in decodes(file)}


@pytest.mark.parametrize("precision", [W3A8, W2A8], ids=lambda precision: precision.name)
@pytest.mark.parametrize("rows, columns", [(8, 64), (16, 48), (16, 64), (32, 64), (64, 64)])
def test_a_layer_gets_a_table_only_if_the_file_is_smaller_for_it(rows, columns, precision, micro):
    net = Net()
    model = net.model(net.conv(net.input("x", (1, 2, 2, columns)), rows))
    plan, file, _ = on_micro(model, precision.name, micro)
    (layer,), in_int4 = plan.layers.values(), quantized(model, "w4a8", target="micro").content
    if decodes(file):
        assert export(file).size < len(in_int4)
    else:
        assert (layer.precision, rows * columns < 4096) == (W4A8, True)
        assert "a table would save nothing" in layer.reason


@pytest.mark.parametrize("rows, columns", [(256, 32), (64, 64), (32, 512)])
def test_the_scales_that_come_with_a_dense_layers_tables_are_counted(rows, columns, micro):
    net = Net()
    model = net.model(net.dense(net.input("x", (1, columns)), rows))
    _, file, _ = on_micro(model, "w3a8", micro)
    is_smaller = export(file).size < len(quantized(model, "w4a8", target="micro").content)
    assert bool(decodes(file)) == is_smaller == (columns == 512)


def test_a_table_is_no_way_around_what_the_int8_kernel_lacks():
    net = Net()
    inputs = [i32(1, 8, 8, 32), net.normal(32, 4, 4, 16), net.input("x", (1, 4, 4, 16))]
    y = net.add("TRANSPOSE_CONV", inputs, (1, 8, 8, 32), stride_h=2, stride_w=2)
    assert "CMSIS-NN" in target_named("micro").refusal(y.producer, W3A8)
