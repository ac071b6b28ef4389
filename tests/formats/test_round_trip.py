"""Reading and then writing a file loses nothing."""

import inspect
import io
import re
import struct
import zipfile

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb
from ai_edge_litert.interpreter import Interpreter

from quantkit.errors import QuantkitError
from quantkit.exporter import export
from quantkit.importer.tflite import read_tflite
from quantkit.ir import GraphBuilder, Model, Quantization, Signature, Tensor, schema
from tests.formats.graphs import dense_model, loop_model, normal, pack, run, sparse_model, unpack

SAMPLE_VALUES = {"int": 1, "float": 0.25, "bool": True, "str": b"name"}


def rewritten(content: bytes) -> bytes:
    return export(read_tflite(content)).to_bytes()


def filled_options(table: str):
    """Every field away from its default, by the type that the generated code declares."""
    options = schema.new_options(table)
    source = inspect.getsource(type(options).__init__)
    for field, kind in re.findall(r"self\.(\w+) = \w+  # type: (.*)", source):
        value = SAMPLE_VALUES[re.search(r"int|float|bool|str", kind)[0]]
        if "List" in kind:
            value = [value, value]
        elif value == getattr(options, field) and "ubgraph" not in field:
            value = False if kind == "bool" else 2
        setattr(options, field, value)
    return options


def plain(options) -> dict:
    return {name: np.asarray(value).tolist() for name, value in vars(options).items()}


@pytest.mark.parametrize("op", schema.OP_CODES)
def test_every_op_keeps_its_code_operands_and_options(op):
    file, table = unpack(dense_model()), schema.options_table(op)
    file.subgraphs.append(unpack(dense_model()).subgraphs[0])
    code = schema.OP_CODES[op]
    file.operatorCodes.append(fb.OperatorCodeT(min(code, 127), None, 1, code))
    operator = fb.OperatorT(len(file.operatorCodes) - 1, [0, 1, 2], [3])
    file.subgraphs[0].operators[0] = operator
    options = filled_options(table) if table else None
    if table in schema.OPTION_TABLES:
        operator.builtinOptionsType, operator.builtinOptions = schema.OPTION_TABLES[table], options
    elif table:
        operator.builtinOptions2Type = schema.OPTION_TABLES_2[table]
        operator.builtinOptions2 = options

    written = unpack(rewritten(pack(file)))

    found = written.subgraphs[0].operators[0]
    assert written.operatorCodes[found.opcodeIndex].builtinCode == code
    assert (list(found.inputs), list(found.outputs)) == ([0, 1, 2], [3])
    kept = found.builtinOptions or found.builtinOptions2
    if options and vars(options):
        assert type(kept) is type(options)
        assert plain(kept) == plain(options)
    else:
        assert kept is None


def test_every_options_table_belongs_to_an_op():
    tables = {*schema.OPTION_TABLES, *schema.OPTION_TABLES_2} - {"NONE"}
    assert tables == set(map(schema.options_table, schema.OP_CODES)) - {None}


def test_outputs_and_bytes_are_unchanged():
    model = loop_model(lambda b, v: b.add("TANH", [v], (-1,)))
    content = pack(unpack(model))
    once = rewritten(content)
    assert run(once, x=normal(5))["y"].tobytes() == run(content, x=normal(5))["y"].tobytes()
    assert rewritten(once) == once == export(model).to_bytes()


def test_an_absent_options_table_stays_absent():
    """With no table ADD's pot_scale_int16 is false, and with an empty one it is true."""
    b = GraphBuilder()
    x = b.input("x", (2,))
    file = unpack(Model.of(b.finish(b.add("ADD", [x, x], (2,)))))
    operator = file.subgraphs[0].operators[0]
    assert operator.builtinOptions is not None
    operator.builtinOptionsType, operator.builtinOptions = 0, None
    assert unpack(rewritten(pack(file))).subgraphs[0].operators[0].builtinOptions is None


@pytest.mark.parametrize("large", [False, True])
def test_custom_op(large):
    file, payload = unpack(dense_model()), bytes(range(200))
    file.operatorCodes.append(fb.OperatorCodeT(32, "Mine", 7, 32))
    operator = fb.OperatorT(len(file.operatorCodes) - 1, [0, -1, 2], [3], intermediates=[1])
    operator.mutatingVariableInputs = [True, False, False]
    file.subgraphs[0].operators[0] = operator
    if large:
        operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize = 8192, len(payload)
        content = pack(file).ljust(8192, b"\0") + payload
    else:
        operator.customOptions = list(payload)
        content = pack(file)

    written = unpack(rewritten(content))

    found = written.subgraphs[0].operators[0]
    code = written.operatorCodes[found.opcodeIndex]
    assert (code.customCode, code.version) == (b"Mine", 7)
    assert found.customOptions.tobytes() == payload
    assert list(found.mutatingVariableInputs) == [True, False, False]
    assert found.inputs[1] == -1 and len(found.intermediates) == 1


def test_unknown_options_table_is_refused_by_name():
    file = unpack(dense_model())
    file.subgraphs[0].operators[0].builtinOptionsType = 250
    with pytest.raises(QuantkitError, match=r"FULLY_CONNECTED 'h' has options that are not in"):
        read_tflite(pack(file))


def test_unknown_field_in_a_known_table_is_refused_by_name():
    class FromTheFuture:
        def Pack(self, builder):
            builder.StartObject(12)
            builder.PrependInt32Slot(11, 5, 0)
            return builder.EndObject()

    file = unpack(dense_model())
    file.subgraphs[0].operators[1].builtinOptions = FromTheFuture()
    with pytest.raises(QuantkitError, match=r"FULLY_CONNECTED 'y' has options that are not in"):
        read_tflite(pack(file))


def test_unknown_op_and_unknown_quantization_are_refused():
    file = unpack(dense_model())
    file.operatorCodes[0].builtinCode = 5000
    with pytest.raises(QuantkitError, match="builtin op 5000"):
        read_tflite(pack(file))
    file = unpack(dense_model())
    file.subgraphs[0].tensors[0].quantization = fb.QuantizationParametersT(
        detailsType=fb.QuantizationDetails.CustomQuantization, details=fb.CustomQuantizationT([1])
    )
    with pytest.raises(QuantkitError, match="tensor 'x' has custom"):
        read_tflite(pack(file))


def test_sparse_weights_stay_sparse():
    content, _ = sparse_model()
    written = rewritten(content)
    assert unpack(written).subgraphs[0].tensors[1].sparsity is not None
    assert unpack(written).operatorCodes[0].version == 8
    np.testing.assert_array_equal(
        run(written, x=normal(1, 8))["y"], run(content, x=normal(1, 8))["y"]
    )


def test_blockwise_scales_follow_their_tensor():
    values = np.random.default_rng(0).integers(-8, 8, (4, 64)).astype(np.int8)
    scale = np.abs(normal(4, 2)).astype(np.float16)
    weights = Tensor("w", "int4", (4, 64), values, Quantization(scale, np.zeros(1, int), 0, 32))
    b = GraphBuilder()
    y = b.add("FULLY_CONNECTED", [b.input("x", (1, 64)), weights, None], (1, 4), name="y")
    model = read_tflite(export(Model.of(b.finish(y))).to_bytes())
    # An extra tensor moves every index after it.
    model.signatures[0].graph.inputs.append(Tensor("unused", "float32", (1,)))

    found = read_tflite(export(model).to_bytes()).signatures[0].graph.nodes[0].input(1)

    np.testing.assert_array_equal(found.data, values)
    np.testing.assert_array_equal(found.quantization.scale, scale)
    expected = normal(1, 64) @ (values * np.repeat(scale.astype(np.float32), 32, 1)).T
    np.testing.assert_allclose(run(model, x=normal(1, 64))["y"], expected, atol=1.0)


@pytest.mark.parametrize("dtype", ["int4", "bool", "int16", "uint64", "float16", "complex64"])
@pytest.mark.parametrize("shape", [(), (3,), (3, 5), (0, 2)])
def test_constants_of_any_type_and_shape(dtype, shape):
    values = np.random.default_rng(1).integers(-8, 8, shape)
    data = np.asarray(values).astype("int8" if dtype == "int4" else dtype)
    b = GraphBuilder()
    model = Model.of(b.finish(b.add("CAST", [Tensor("c", dtype, shape, data.T.copy().T)], shape)))
    found = next(read_tflite(export(model).to_bytes()).tensors())
    assert (found.dtype, found.shape, found.data.dtype) == (dtype, shape, data.dtype)
    np.testing.assert_array_equal(found.data, data)


def test_string_constants():
    raw = np.frombuffer(struct.pack("<4i", 2, 16, 19, 22) + b"catdog", np.uint8)
    b = GraphBuilder()
    operands = [Tensor("labels", "string", (2,), raw), b.input("i", (1,), "int32")]
    content = export(Model.of(b.finish(b.add("GATHER", operands, (1,), "string", "y")))).to_bytes()
    assert run(rewritten(content), i=np.array([1], np.int32))["y"].tolist() == [b"dog"]


def test_unknown_rank_unknown_sizes_and_variable_tensors():
    b = GraphBuilder()
    tensors = [b.input("any", None), b.input("scalar", ()), b.input("some", (-1, 3))]
    tensors[2].default_shape = (7, 3)
    state = Tensor("state", "float32", (2,), is_variable=True)
    model = read_tflite(export(Model.of(b.finish(*tensors, state))).to_bytes())
    found = model.signatures[0].graph.outputs
    assert [t.shape for t in found] == [None, (), (-1, 3), (2,)]
    assert found[2].allocated_shape == (7, 3)
    assert [t.is_variable for t in found] == [False, False, False, True]


def test_a_file_from_before_has_rank_has_scalars():
    b = GraphBuilder()
    file = unpack(Model.of(b.finish(b.input("x", ()))))
    file.subgraphs[0].tensors[0].hasRank = False
    assert next(read_tflite(pack(file)).tensors()).shape == ()


def test_order_of_inputs_outputs_and_names():
    b = GraphBuilder()
    z, a = b.input("z", (1,)), b.input("a", (2,))
    y = b.add("NEG", [a], (2,))
    signature = Signature("go", b.finish(y, z, y), {"m": 1, "b": 0}, {"t": 2, "s": 0, "r": 1})
    (found,) = read_tflite(export(Model([signature])).to_bytes()).signatures
    assert [t.name for t in found.graph.inputs] == ["z", "a"]
    assert list(found.inputs.items()) == [("m", 1), ("b", 0)]
    assert [(k, t.name) for k, t in found.output_tensors().items()] == [
        ("t", "neg"),
        ("s", "neg"),
        ("r", "z"),
    ]


def test_a_primary_subgraph_without_a_signature_stays_first():
    first, second = dense_model(width=3).signatures[0], dense_model(width=5).signatures[0]
    first.key = "other"
    file = unpack(Model([first, second]))
    del file.signatureDefs[0]
    interpreter = Interpreter(model_content=rewritten(pack(file)))
    assert interpreter.get_input_details()[0]["shape"].tolist() == [1, 3]
    runner = interpreter.get_signature_runner("serving_default")
    assert runner.get_input_details()["x"]["shape"].tolist() == [1, 5]


def test_user_metadata_is_kept_and_stale_metadata_dropped():
    model = dense_model()
    model.metadata = {
        "TFLITE_METADATA": b"mine",
        "empty": b"",
        "OfflineMemoryAllocation": b"plan",
        "min_runtime_version": b"9.9.9",
    }
    assert read_tflite(export(model).to_bytes()).metadata == {
        "TFLITE_METADATA": b"mine",
        "empty": b"",
        "min_runtime_version": b"1.5.0".ljust(16, b"\0"),
    }


@pytest.mark.parametrize("placement", ["inline", "appended"])
def test_label_zip_survives_with_absolute_offsets(placement):
    file = io.BytesIO(pack(unpack(dense_model())))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
        archive.writestr("vocab.txt", "a" * 100, zipfile.ZIP_DEFLATED)

    written = export(read_tflite(rewritten(file.getvalue())), placement).to_bytes()

    with zipfile.ZipFile(io.BytesIO(written)) as archive:
        assert [archive.read(name) for name in archive.namelist()] == [b"cat\ndog\n", b"a" * 100]
    (directory,) = struct.unpack("<I", written[-6:-2])
    (first,) = struct.unpack_from("<I", written, directory + 42)
    assert (written[directory:][:4], written[first:][:4]) == (b"PK\x01\x02", b"PK\x03\x04")
    assert run(written, x=normal(1, 8))["y"].shape == (1, 4)
