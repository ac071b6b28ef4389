"""load_model on .tflite files, and the passes that it runs."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb

from quantkit.errors import QuantkitError
from quantkit.exporter import export
from quantkit.importer import load_model
from quantkit.ir import GraphBuilder, Model, Node, Quantization, Signature
from tests.formats.graphs import (
    dense_model,
    ints,
    loop_model,
    normal,
    pack,
    run,
    sparse_model,
    unpack,
)


@pytest.fixture
def load(tmp_path):
    def write_and_load(model: Model | bytes, **options) -> Model:
        path = tmp_path / f"model{len(list(tmp_path.iterdir()))}.TFLITE"
        path.write_bytes(model if isinstance(model, bytes) else export(model).to_bytes())
        return load_model(path, **options)

    return write_and_load


def ops(model: Model) -> list[str]:
    return [node.op for node in model.nodes()]


def test_fp16_constants_become_float32(load):
    b, weights = GraphBuilder(), normal(4, 8).astype(np.float16)
    wide = b.add("DEQUANTIZE", [weights], (4, 8), name="w")
    y = b.add("FULLY_CONNECTED", [b.input("x", (1, 8)), wide, None], (1, 4))
    (node,) = load(Model.of(b.finish(y))).nodes()
    assert (node.input(1).name, node.input(1).data.dtype) == ("w", np.float32)
    np.testing.assert_array_equal(node.input(1).data, weights)


def test_no_signature_and_repeated_names(load):
    b = GraphBuilder()
    y = b.add("SUB", [b.input("a", (2,)), b.input("b", (2,))], (2,))
    file = unpack(Model.of(b.finish(y)))
    file.signatureDefs = None
    for tensor in file.subgraphs[0].tensors:
        tensor.name = "t"
    model = load(pack(file))
    assert len({tensor.name for tensor in model.tensors()}) == 3
    feed = {"t": normal(2), "t#1": normal(2, seed=1)}
    np.testing.assert_array_equal(run(model, **feed)["t"], feed["t"] - feed["t#1"])


def test_signatures_are_chosen_and_the_rest_pruned(load):
    b = GraphBuilder()
    x = b.input("x", (2,))
    graph = b.finish(b.add("NEG", [x], (2,)), b.add("ABS", [x], (2,)))
    other = dense_model().signatures[0]
    source = Model([other, Signature("abs", graph, {"x": 0}, {"y": 1})])
    model = load(source, signatures=["abs"])
    assert ops(model) == ["ABS"]
    np.testing.assert_array_equal(run(model, "abs", x=normal(2))["y"], np.abs(normal(2)))
    with pytest.raises(
        QuantkitError, match=r"no signature 'z'\. Choose from 'serving_default', 'abs'"
    ):
        load(source, signatures=["z"])


def test_constants_are_folded_unless_they_grow(load):
    b = GraphBuilder()
    weights = b.add("TRANSPOSE", [b.add("EXP", [normal(8, 4)], (8, 4)), ints(1, 0)], (4, 8))
    y = b.add("FULLY_CONNECTED", [b.input("x", (1, 8)), weights, None], (1, 4))
    ones = b.add("FILL", [ints(100_000, 4), np.float32(1)], (100_000, 4))
    source = Model.of(b.finish(b.add("ADD", [y, ones], (100_000, 4), name="y")))
    model = load(source)
    assert ops(model) == ["FULLY_CONNECTED", "FILL", "ADD"]
    x = normal(1, 8)
    np.testing.assert_allclose(run(model, x=x)["y"], run(source, x=x)["y"], atol=1e-5)


def test_sparse_weights_become_dense(load):
    content, weights = sparse_model()
    (node,) = load(content).nodes()
    np.testing.assert_array_equal(node.input(1).data, weights)


def test_block_sparse_weights_match_the_runtimes_reading(load):
    file = unpack(sparse_model()[0])
    tensor, kind = file.subgraphs[0].tensors[1], fb.SparseIndexVector.Int32Vector
    # Four blocks of 1x4 values, none of them in row 1.
    file.buffers[tensor.buffer].data = normal(16).view(np.uint8)
    segments, indices = fb.Int32VectorT([0, 2, 2, 3, 4]), fb.Int32VectorT([0, 1, 1, 0])
    rows = fb.DimensionMetadataT(fb.DimensionType.DENSE, 4)
    blocks = fb.DimensionMetadataT(fb.DimensionType.SPARSE_CSR, 0, kind, segments, kind, indices)
    tensor.sparsity = fb.SparsityParametersT([0, 1, 2], [1], [rows, blocks, rows])
    file.operatorCodes[0].version = 8
    expected = run(pack(file), x=normal(1, 8))["y"]
    np.testing.assert_allclose(run(load(pack(file)), x=normal(1, 8))["y"], expected, atol=1e-5)


def variable_model() -> Model:
    """Signature `read` multiplies by a variable, and `write` assigns it."""
    init = GraphBuilder("init")
    read, write = GraphBuilder("read", init.names), GraphBuilder("write", init.names)
    for b in (read, write):
        b.graph.append(Node("CALL_ONCE", [], [], subgraphs=[init.graph]))
    first, reader, writer = (
        b.add("VAR_HANDLE", [], (), "resource", shared_name="v", container="")
        for b in (init, read, write)
    )
    init.graph.append(Node("ASSIGN_VARIABLE", [first, init.constant(normal(3))], []))
    value = read.add("READ_VARIABLE", [reader], (3,))
    read.finish(read.add("MUL", [read.input("x", (3,)), value], (3,), name="y"))
    new = write.input("new", (3,))
    write.graph.append(Node("ASSIGN_VARIABLE", [writer, new], []))
    write.finish(write.add("NEG", [new], (3,)))
    return Model([Signature.from_tensor_names(b.graph, b.graph.name) for b in (read, write)])


def test_a_variable_becomes_a_constant_only_if_nothing_writes_it(load):
    assert "READ_VARIABLE" in ops(load(variable_model()))
    model = load(variable_model(), signatures=["read"])
    assert ops(model) == ["MUL"]
    np.testing.assert_array_equal(run(model, x=normal(3))["y"], normal(3) ** 2)


def test_input_shape_reaches_through_shape_arithmetic(load):
    b = GraphBuilder()
    x = b.input("x", (-1, -1, 2))
    shape = b.add("SHAPE", [x], (3,), "int32", out_type=2)
    batch = b.add("SLICE", [shape, ints(0), ints(1)], (1,), "int32")
    target = b.add("CONCATENATION", [batch, ints(-1)], (2,), "int32")
    flat = b.add("RESHAPE", [x, target], (-1, -1), name="flat")
    found = b.add("WHERE", [flat], (-1, 2), "int64", name="found")
    model = load(Model.of(b.finish(flat, found)), input_shapes={"x": (3, 5, 2)})
    assert ops(model) == ["RESHAPE", "WHERE"]
    # How many WHERE finds depends on the values.
    assert [t.shape for t in model.signatures[0].graph.outputs] == [(3, 10), (-1, 2)]
    assert run(model, x=normal(3, 5, 2))["found"].shape == (30, 2)


def test_input_shape_enters_a_loop_unless_its_values_grow(load):
    steady = load(loop_model(lambda b, v: b.add("TANH", [v], (-1,))), input_shapes={"x": [5]})
    assert {t.shape for t in steady.tensors() if t.is_float} == {(5,)}
    doubling = loop_model(lambda b, v: b.add("CONCATENATION", [v, v], (-1,)))
    growing = load(doubling, input_shapes={"x": [5]})
    assert [t.name for t in growing.tensors() if t.shape == (5,)] == ["x"]
    assert run(growing, x=normal(5))["y"].shape == (40,)


def test_static_makes_the_batch_one_and_says_so(load):
    assert {t.shape[0] for t in load(dense_model(-1)).tensors() if t.data is None} == {-1}
    model = load(dense_model(-1), static=True)
    assert {t.shape[0] for t in model.tensors() if t.data is None} == {1}
    assert "batch size of 'x' became 1" in model.notes[0]
    assert load(dense_model(1), static=True).notes == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"static": True}, "--input-shape x=1,N,3"),
        ({"input_shapes": {"z": [1]}}, "names 'z', but .* has inputs 'x'"),
        ({"input_shapes": {"x": [1, 2]}}, r"is \[1, 2\], but the model declares \[\?, \?, 3\]"),
        ({"input_shapes": {"x": [1, 2, 4]}}, "Only the sizes shown as"),
        ({"input_shapes": {"x": [0, 2, 3]}}, "must be positive"),
        ({"input_shapes": {"x": [10**6, 10**6, 3]}}, "past the limit"),
        ({"input_shapes": {"serving_default/x": [1, 3, 3]}}, "does not run at these input shapes"),
    ],
)
def test_bad_shapes(load, options, message):
    b = GraphBuilder()
    y = b.add("RESHAPE", [b.input("x", (-1, -1, 3)), ints(-1, 6)], (-1, 6))
    with pytest.raises(QuantkitError, match=message):
        load(Model.of(b.finish(y)), **options)


def test_already_quantized(load):
    model = dense_model()
    weights = next(model.nodes()).input(1)
    weights.dtype, weights.data = "int8", weights.data.astype(np.int8)
    weights.quantization = Quantization.per_tensor(0.1)
    with pytest.raises(QuantkitError, match="already quantized: tensor 'h/const' is int8"):
        load(model)


def test_tensorflow_ops_are_named_and_other_custom_ops_pass(load):
    model = dense_model()
    for node, code in zip(model.nodes(), ("FlexSvd", "FlexQr"), strict=True):
        node.op, node.custom_code, node.options = "CUSTOM", code, {}
    with pytest.raises(QuantkitError, match=r"lacks: 'Svd' \(in 'h'\), 'Qr' \(in 'y'\)"):
        load(model)
    for node in model.nodes():
        node.custom_code = "Mine"
    assert ops(load(model)) == ["CUSTOM", "CUSTOM"]


def test_a_graph_that_reads_what_nothing_writes(load):
    model = dense_model()
    model.signatures[0].graph.nodes.reverse()
    with pytest.raises(QuantkitError, match=r"is corrupt: .* before anything writes it"):
        load(model)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gone.tflite", None, "There is no model at"),
        ("empty.h5", b"", "is empty"),
        ("text.tflite", b"hello, world", "not a .tflite file"),
        ("model.pt", b"PK\x03\x04 and more", "not in a model format"),
        ("lfs.onnx", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_paths_that_hold_no_model(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(QuantkitError, match=message) as caught:
        load_model(tmp_path / name)
    assert name in str(caught.value)


def test_the_folder_above_a_saved_model(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "saved_model.pb").touch()
    with pytest.raises(QuantkitError, match=r"Did you mean .*/1\?"):
        load_model(tmp_path)


def test_a_variable_with_no_value_is_refused(tmp_path):
    b = GraphBuilder()
    handle = b.add("VAR_HANDLE", [], (), "resource", shared_name="dense/kernel")
    y = b.add("ADD", [b.input("x", (4,)), b.add("READ_VARIABLE", [handle], (4,))], (4,))
    export(Model.of(b.finish(y))).write(tmp_path / "lost.tflite")
    with pytest.raises(QuantkitError, match="'dense/kernel', which nothing gives a value"):
        load_model(tmp_path / "lost.tflite")
