"""Each op carries the lowest version that is right for it."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from quantkit.exporter import export
from quantkit.exporter.op_versions import RELEASES, min_runtime_version, op_version
from quantkit.importer.tflite import read_tflite
from quantkit.ir import GraphBuilder, Model, Node, Quantization, Tensor, schema
from tests.formats.graphs import dense_model, pack, unpack


def tensor(spec: str) -> Tensor | None:
    """A type; after it, `*` is per channel and `!` is not quantized. `-` is an absent operand."""
    if spec == "-":
        return None
    dtype, count = spec.rstrip("*!"), 4 if spec.endswith("*") else 1
    parameters = Quantization(np.full(count, 0.1, np.float32), np.zeros(count, np.int64))
    is_quantized = "int" in dtype and not spec.endswith("!")
    return Tensor("t", dtype, (4, 1, 1, 4), quantization=parameters if is_quantized else None)


def node(op: str, inputs: str, output: str, **options) -> Node:
    return Node(op, [tensor(spec) for spec in inputs.split()], [tensor(output)], options)


ASYMMETRIC = {"asymmetric_quantize_inputs": True}


@pytest.mark.parametrize(
    ("op", "inputs", "output", "options", "version"),
    [
        ("CONV_2D", "float32 float32", "float32", {}, 1),
        ("CONV_2D", "float32 int8", "float32", {}, 2),
        ("CONV_2D", "int8 int8*", "int8", {}, 3),
        ("CONV_2D", "int16 int8*", "int16", {}, 4),
        ("CONV_2D", "float32 int8*", "float32", {}, 5),
        ("CONV_2D", "int8 int4*", "int8", {}, 7),
        ("CONV_2D", "int16 int8*", "int16", {"quantized_bias_type": 2}, 8),
        ("DEPTHWISE_CONV_2D", "float32 float32", "float32", {"dilation_h_factor": 2}, 2),
        ("DEPTHWISE_CONV_2D", "int8 int8*", "int8", {"dilation_h_factor": 2}, 3),
        ("DEPTHWISE_CONV_2D", "float32 int8*", "float32", {}, 6),
        ("FULLY_CONNECTED", "float32 float32 -", "float32", {}, 1),
        ("FULLY_CONNECTED", "float32 int8 -", "float32", {}, 3),
        ("FULLY_CONNECTED", "int8 int8* int32", "int8", {}, 4),
        ("FULLY_CONNECTED", "int8 int8 -", "int8", {"keep_num_dims": True}, 5),
        ("FULLY_CONNECTED", "float32 float32", "float32", {}, 6),
        ("FULLY_CONNECTED", "int16 int8 -", "int16", {}, 7),
        ("FULLY_CONNECTED", "float32 int8 -", "float32", ASYMMETRIC, 9),
        ("FULLY_CONNECTED", "int8 int4* -", "int8", {"keep_num_dims": True}, 10),
        ("FULLY_CONNECTED", "float32 int8* -", "float32", ASYMMETRIC, 12),
        ("FULLY_CONNECTED", "int16 int4* -", "int16", {}, 13),
        ("TRANSPOSE_CONV", "int32! int8* int8 -", "int8", {}, 2),
        ("TRANSPOSE_CONV", "int32! float32 float32 float32", "float32", {}, 3),
        ("BATCH_MATMUL", "float32 int8", "float32", ASYMMETRIC, 4),
        ("EMBEDDING_LOOKUP", "int32! int8*", "float32", {}, 4),
        ("DEQUANTIZE", "float16", "float32", {}, 3),
        ("DEQUANTIZE", "int8*", "float32", {}, 5),
        ("QUANTIZE", "float32", "int8", {}, 1),
        ("QUANTIZE", "int8", "int16", {}, 2),
        ("ADD", "int16 int16", "int16", {"pot_scale_int16": False}, 3),
        ("ADD", "int16! int16!", "int16!", {}, 5),
        ("SUB", "int16 int16", "int16", {"pot_scale_int16": False}, 5),
        ("MUL", "int8 int8", "int8", {}, 2),
        ("SPLIT", "int32! float32", "float32", {}, 1),
        ("SPLIT", "int32! int16", "int16", {}, 4),
        ("CAST", "float32", "int8!", {}, 3),
        ("STRIDED_SLICE", "int8", "int8", {"new_axis_mask": 1}, 6),
        ("RESIZE_BILINEAR", "int8", "int8", {"half_pixel_centers": True}, 3),
        ("UNIDIRECTIONAL_SEQUENCE_LSTM", "int8 int8 int8", "int8", {}, 1),
        ("BROADCAST_TO", "float32 int32!", "float32", {}, 2),
    ],
)
def test_version(op, inputs, output, options, version):
    assert op_version(node(op, inputs, output, **options)) == version


def test_versions_that_depend_on_shapes_and_scales():
    grouped, transpose = node("CONV_2D", "int8 int8", "int8"), node("TRANSPOSE", "int8", "int8")
    grouped.inputs[0].shape = transpose.inputs[0].shape = (1, 1, 1, 1, 8)
    amplifying = node("MUL", "int8 int8", "int8")
    amplifying.outputs[0].quantization = Quantization.per_tensor(0.001)
    assert list(map(op_version, (grouped, transpose, amplifying))) == [6, 4, 3]


def test_the_runtime_has_every_version_that_we_can_write():
    """An interpreter resolves its ops when it is made, before it checks their operands."""
    b, types = GraphBuilder(), [t for t in schema.TYPE_CODES if t not in ("resource", "variant")]
    x = b.input("x", (1,))
    file = unpack(Model.of(b.finish(b.add("NEG", [x], (1,)))))
    file.subgraphs[0].operators = []
    wanted = {
        (op, op_version(node(op, f"{first} {other} {other} {other}", other, **ASYMMETRIC)))
        for op in RELEASES
        for first in types
        for other in ("float32", "int8*", "int4", first)
    }
    assert all(version <= len(RELEASES[op]) for op, version in wanted)
    code = file.operatorCodes[0]
    for op, version in sorted(pair for pair in wanted if pair[1] > 1):
        code.builtinCode, code.version = schema.OP_CODES[op], version
        code.deprecatedBuiltinCode = min(code.builtinCode, 127)
        Interpreter(model_content=pack(file))
    code.version = 99
    with pytest.raises(ValueError, match="version"):
        Interpreter(model_content=pack(file))


@pytest.mark.parametrize(("read", "written"), [(9, 1), (99, 99)])
def test_a_needlessly_high_version_is_lowered_but_an_unknown_one_is_kept(read, written):
    file = unpack(dense_model())
    file.operatorCodes[0].version = read
    content = export(read_tflite(pack(file))).to_bytes()
    assert [code.version for code in unpack(content).operatorCodes] == [written]


def test_min_runtime_version_compares_numbers():
    assert min_runtime_version([("CONV_2D", 6), ("CONV_2D", 7), ("CUSTOM", 1)]) == "2.11.0"
    assert min_runtime_version([("TILE", 1)]) == "1.10.1"
