"""The lowest version of an op that covers a node, and the oldest TFLite release that has it.

Each version added one ability, so a node needs the highest version among the abilities it uses.
"""

from collections.abc import Callable, Iterable

from quantkit.exporter.usage import Usage, scale_count
from quantkit.ir import Node

# Ops, and the version that added each type of their data input.
_TYPE_ROWS = {
    "ABS": "int8=2 uint8=2 int16=3 int32=5",
    "ADD": "int8=2 int16=3 int64=4 float16=6",
    "ARG_MAX ARG_MIN": "int8=2 bool=3",
    "AVERAGE_POOL_2D MAX_POOL_2D BATCH_MATMUL GREATER_EQUAL LESS LOGISTIC TANH": "int8=2 int16=3",
    "MEAN MIRROR_PAD REDUCE_MAX REDUCE_MIN RELU6 RSQRT TOPK_V2": "int8=2 int16=3",
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND MAXIMUM MINIMUM": "int8=2 int16=4",
    "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR": "int8=2 int16=4",
    "BROADCAST_TO": "int8=3 int16=3 float8=4",
    "CAST": "uint32=2 int8=3 uint16=4 float16=5 float64=5 int4=6 bfloat16=7 int2=8 uint4=8 "
    "float8=9",
    "CONCATENATION": "int8=2 int16=3 uint32=4 int4=5 float16=6 float8=7",
    "CONV_2D": "int8=3 int16=4",
    "COS SIN": "float16=2",
    "DEPTHWISE_CONV_2D": "int8=3 int16=5",
    "DEPTH_TO_SPACE SPACE_TO_DEPTH GREATER LESS_EQUAL LOG_SOFTMAX": "int8=2",
    "L2_NORMALIZATION SQUARED_DIFFERENCE SUM": "int8=2",
    "DEQUANTIZE": "int8=2 int16=3 float16=3 int4=6 int2=7 uint4=8 float8=9",
    "DYNAMIC_UPDATE_SLICE": "float16=3 int16=4 int4=5 bfloat16=6",
    "EMBEDDING_LOOKUP": "int4=4 int2=5",
    "EQUAL": "int8=2 string=3 int16=5",
    "EXP LOG REDUCE_PROD SQRT": "int8=2 int16=2",
    "FILL": "bool=2 string=2 int8=3 int16=3 float16=4 float8=5",
    "FLOOR_DIV": "float32=2 int8=3 int16=3",
    "FLOOR_MOD": "int8=2 int16=2",
    "FULLY_CONNECTED": "int8=4 int16=7",
    "GATHER": "int8=2 bool=3 int16=4 int4=7 float8=8",
    "GATHER_ND": "string=2 int16=3 bool=5 float8=6",
    "GELU": "int8=2 uint8=2 float16=3",
    "LEAKY_RELU": "int16=2",
    "MUL": "int8=2 int16=4 int64=5 complex64=6 uint32=7 float16=8",
    "NOT_EQUAL": "int8=2 string=3 int16=4",
    "PACK": "int8=2 int16=3 uint32=4 float8=5",
    "PAD PADV2": "int8=2 int16=3 bool=5 float8=6",
    "QUANTIZE": "int16=2 int4=4 uint4=5",
    "RANGE": "int64=2",
    "RELU": "int8=2 uint8=2 int16=3",
    "REVERSE_V2": "bool=2 int8=3 float8=4",
    "SELECT": "int8=2 uint32=4",
    "SELECT_V2": "uint32=2",
    "SIGN": "int32=2",
    "SLICE": "int8=2 string=3 int16=4 uint32=6 int4=7 float16=8",
    "SOFTMAX": "int8=2 int16=3 float16=4",
    "SPARSE_TO_DENSE": "int64=2 int8=3 uint8=3",
    "SPLIT": "int8=2 int32=3 int16=4 float8=5",
    "SPLIT_V": "int8=2 float8=3",
    "SQUEEZE": "string=2",
    "STRIDED_SLICE": "int8=2 bool=3 string=5 uint32=7",
    "SUB": "int8=2 int64=4",
    "SVDF": "int8=3",
    "TILE": "string=2 int8=3",
    "TRANSPOSE": "int8=2 bool=3 int16=5 int4=7 bfloat16=8 float16=9",
    "TRANSPOSE_CONV": "int8=2",
    "UNPACK": "int8=2 uint8=2 bool=3 int16=4 float16=5 bfloat16=5 float8=6",
}
_BY_TYPE = {
    op: {dtype: int(version) for dtype, version in (entry.split("=") for entry in row.split())}
    for ops, row in _TYPE_ROWS.items()
    for op in ops.split()
}
# Where the data is not input 0.
_DATA_INPUT = dict.fromkeys(
    ("EMBEDDING_LOOKUP", "FILL", "SELECT", "SELECT_V2", "SPLIT", "TRANSPOSE_CONV"), 1
) | {"SPARSE_TO_DENSE": 2}
_OUTPUT_TYPE_COUNTS = ("CAST", "QUANTIZE")
# Each op, then the release that added its version 1, its version 2, and so on.
_RELEASE_ROWS = """
ABS 1.13 2.4 2.5 2.6 2.12; ADD 1.5 1.14 2.4 2.6 2.13 2.23; ADD_N 1.14; ARG_MAX 1.9 1.14 2.9;
ARG_MIN 1.9 1.14 2.9; ASSIGN_VARIABLE 2.6; ATAN2 2.10; AVERAGE_POOL_2D 1.5 1.14 2.3;
BATCH_MATMUL 2.3 2.3 2.4 2.5; BATCH_TO_SPACE_ND 1.6 1.14 2.3 2.12;
BIDIRECTIONAL_SEQUENCE_LSTM 1.14 1.14 1.14; BIDIRECTIONAL_SEQUENCE_RNN 1.14 1.14 2.3;
BITCAST 2.13; BITWISE_XOR 2.13; BROADCAST_ARGS 2.6; BROADCAST_TO 2.5 2.5 2.5 2.23;
BUCKETIZE 2.8; CALL_ONCE 2.5; CAST 1.5 2.7 2.8 2.9 2.12 2.15 2.17 2.21 2.23; CEIL 1.14;
COMPLEX_ABS 2.5; CONCATENATION 1.5 1.14 2.3 2.14 2.21 2.23 2.23;
CONV_2D 1.5 1.14 1.14 2.3 2.4 2.9 2.11 2.15; CONV_3D 2.5; CONV_3D_TRANSPOSE 2.6; COS 1.14 2.23;
CUMSUM 2.4; DENSIFY 2.2; DEPTHWISE_CONV_2D 1.5 1.12 1.14 2.2 2.3 2.3 2.11;
DEPTH_TO_SPACE 2.1 2.5; DEQUANTIZE 1.13.1 1.14 1.15 2.2 2.7 2.18 2.21 2.22 2.23; DILATE 2.15;
DIV 1.6 2.3; DYNAMIC_UPDATE_SLICE 2.9 2.17 2.19 2.20 2.21 2.22; ELU 1.14;
EMBEDDING_LOOKUP 1.13 1.14 1.14 2.18 2.21; EMBEDDING_LOOKUP_SPARSE 1.5;
EQUAL 1.14 1.14 2.3 2.13 2.21; EXP 1.7 2.12; EXPAND_DIMS 1.10; FAKE_QUANT 1.5 1.10;
FILL 1.13 2.3 2.5 2.12 2.23; FLOOR 1.9; FLOOR_DIV 1.14 1.14 2.13; FLOOR_MOD 1.13 2.13;
FULLY_CONNECTED 1.5 1.10 1.14 1.14 2.0 2.1 2.3 2.3 2.3 2.11 2.15 2.17 2.18 2.21;
GATHER 1.6 1.14 1.15 2.4 2.5 2.13 2.15 2.23; GATHER_ND 1.14 2.3 2.5 2.13 2.16 2.23;
GELU 2.9 2.9 2.23; GREATER 1.14 1.14; GREATER_EQUAL 1.14 1.14 2.13; HARD_SWISH 1.15;
HASHTABLE 2.5; HASHTABLE_FIND 2.5; HASHTABLE_IMPORT 2.5; HASHTABLE_LOOKUP 1.5;
HASHTABLE_SIZE 2.5; IF 1.15; IMAG 2.5; L2_NORMALIZATION 1.5 1.14; L2_POOL_2D 1.5;
LEAKY_RELU 1.13.1 2.3; LESS 1.14 1.14 2.13; LESS_EQUAL 1.14 1.14;
LOCAL_RESPONSE_NORMALIZATION 1.5; LOG 1.14 2.15; LOGICAL_AND 1.11; LOGICAL_NOT 1.11;
LOGICAL_OR 1.11; LOGISTIC 1.14 1.14 2.3; LOG_SOFTMAX 1.14 1.14; LSH_PROJECTION 1.5;
LSTM 1.7 1.10 1.14 2.3; MATRIX_DIAG 1.14; MATRIX_SET_DIAG 1.14; MAXIMUM 1.14 1.14 2.3 2.3;
MAX_POOL_2D 1.5 1.14 2.3; MEAN 1.6 1.14 2.4; MINIMUM 1.14 1.14 2.3 2.3;
MIRROR_PAD 1.13.1 2.3 2.12; MUL 1.5 1.14 1.15 2.3 2.6 2.11 2.13 2.23; MULTINOMIAL 2.8; NEG 1.9;
NON_MAX_SUPPRESSION_V4 2.1; NON_MAX_SUPPRESSION_V5 2.1; NOT_EQUAL 1.14 1.14 2.3 2.21;
ONE_HOT 1.11; PACK 1.11 1.14 2.3 2.13 2.23; PAD 1.5 1.14 2.4 2.6 2.20 2.23;
PADV2 1.9 1.14 2.4 2.6 2.20 2.23; POW 1.10; PRELU 1.8; QUANTIZE 1.14 1.15 2.7 2.21 2.21 2.21;
RANDOM_STANDARD_NORMAL 2.8; RANDOM_UNIFORM 2.8; RANGE 1.13 2.14; RANK 1.14; READ_VARIABLE 2.6;
REAL 2.5; REDUCE_ALL 2.6; REDUCE_ANY 1.11; REDUCE_MAX 1.11 1.14 2.5; REDUCE_MIN 1.11 1.14 2.5;
REDUCE_PROD 1.11 2.6; REDUCE_WINDOW 2.15; RELU 1.5 2.1 2.5; RELU6 1.5 1.14 2.5;
RELU_0_TO_1 2.10; RELU_N1_TO_1 1.5; RESHAPE 1.5; RESIZE_BILINEAR 1.7 1.14 2.2 2.5;
RESIZE_NEAREST_NEIGHBOR 1.13.1 1.14 2.3 2.4; REVERSE_SEQUENCE 1.14;
REVERSE_V2 1.14 2.2 2.5 2.23; RFFT2D 2.5; RIGHT_SHIFT 2.13; RNN 1.5 1.14 2.3; ROUND 1.14;
RSQRT 1.10 2.5 2.15; SCATTER_ND 2.1; SEGMENT_SUM 2.2; SELECT 1.14 1.14 2.12 2.12;
SELECT_V2 2.2 2.12; SHAPE 1.10; SIGN 2.11 2.12; SIN 1.9 2.23; SKIP_GRAM 1.5;
SLICE 1.14 1.14 1.14 2.4 2.5 2.14 2.21 2.23; SOFTMAX 1.5 1.14 2.3 2.23;
SPACE_TO_BATCH_ND 1.6 1.14 2.3 2.12; SPACE_TO_DEPTH 1.5 1.14; SPARSE_TO_DENSE 1.9 1.14 1.15;
SPLIT 1.5 1.14 1.14 2.3 2.23; SPLIT_V 1.13.1 2.3 2.23; SQRT 1.10 2.21; SQUARE 1.12;
SQUARED_DIFFERENCE 1.13.1 2.5; SQUEEZE 1.6 2.5; STABLEHLO_ADD 2.16; STABLEHLO_AND 2.17;
STABLEHLO_CASE 2.17; STABLEHLO_CBRT 2.17; STABLEHLO_COMPOSITE 2.17; STABLEHLO_GATHER 2.16;
STABLEHLO_MAXIMUM 2.16; STABLEHLO_MINIMUM 2.16; STABLEHLO_MULTIPLY 2.16; STABLEHLO_PAD 2.16;
STABLEHLO_REDUCE_WINDOW 2.16; STABLEHLO_RNG_BIT_GENERATOR 2.15; STABLEHLO_SCATTER 2.15;
STABLEHLO_SHIFT_LEFT 2.17; STRIDED_SLICE 1.6 1.14 2.1 2.2 2.5 2.6 2.14 2.14;
SUB 1.6 1.14 2.3 2.4 2.4; SUM 1.10 1.15; SVDF 1.5 1.14 2.2 2.3; TANH 1.14 1.14 2.3;
TILE 1.10.1 2.2 2.8; TOPK_V2 1.7 1.14 2.13;
TRANSPOSE 1.6 1.14 1.15 2.3 2.4 2.12 2.14.4 2.22 2.23; TRANSPOSE_CONV 1.9 2.2 2.3 2.13 2.15;
UNIDIRECTIONAL_SEQUENCE_LSTM 1.13.1 1.14 2.3 2.12; UNIDIRECTIONAL_SEQUENCE_RNN 1.14 1.14 2.3;
UNIQUE 1.14; UNPACK 1.11 1.14 2.2 2.3 2.22 2.23; UNSORTED_SEGMENT_MAX 2.10;
UNSORTED_SEGMENT_MIN 2.11; UNSORTED_SEGMENT_PROD 2.10; UNSORTED_SEGMENT_SUM 2.10;
VAR_HANDLE 2.6; WHERE 1.14 2.8; WHILE 1.15; ZEROS_LIKE 1.12
"""
RELEASES = {op: releases for op, *releases in map(str.split, _RELEASE_ROWS.split(";"))}
_FIRST_RELEASE = (1, 5, 0)


def _fully_connected(n: Usage) -> dict[int, object]:
    # XNNPACK recognises sparse weights by version 8, so that outranks 9 and 10.
    sparse = "sparsity" in n[1].carried
    return {
        2: n.option("weights_format"),
        3: n.hybrid(),
        5: n.option("keep_num_dims"),
        6: len(n.node.inputs) == 2,
        8: sparse,
        9: n.asymmetric() and not sparse,
        10: n[1].dtype == "int4" and not sparse,
        11: n.names_bias_type(),
        12: n.hybrid() and scale_count(n[1]) > 1,
        13: n[0].dtype == "int16" and n[1].dtype == "int4",
        14: n[1].dtype == "int2",
    }


# For each op, the versions that something other than the data's type can call for.
_FEATURE_ROWS: dict[str, Callable[[Usage], dict[int, object]]] = {
    "ABS": lambda n: {4: n.plain_int16()},
    "ADD": lambda n: {5: n.plain_int16()},
    "BATCH_MATMUL": lambda n: {4: n.asymmetric()},
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND": lambda n: {3: len(n[0].shape or ()) != 4},
    # Version 1 was withdrawn.
    "BROADCAST_TO": lambda n: {2: True},
    "CONV_2D": lambda n: {
        2: n.hybrid(),
        5: n.hybrid() and scale_count(n[1]) > 1,
        6: n.grouped(),
        7: n[1].dtype == "int4",
        8: n.names_bias_type(),
    },
    "DEPTHWISE_CONV_2D": lambda n: {
        2: n.dilated(),
        4: n.hybrid(),
        6: n.hybrid() and scale_count(n[1]) > 1,
        7: n[1].dtype == "int4",
    },
    "DEQUANTIZE": lambda n: {5: scale_count(n[0]) > 1},
    "DIV": lambda n: {2: n.broadcasts_past_4d()},
    "DYNAMIC_UPDATE_SLICE": lambda n: {2: n[2].dtype == "int64"},
    "EMBEDDING_LOOKUP": lambda n: {
        2: n.output.is_float and n[1].dtype == "uint8",
        3: n.output.is_float and n[1].dtype == "int8",
        4: scale_count(n[1]) > 1,
    },
    "FAKE_QUANT": lambda n: {2: n.option("narrow_range")},
    "FULLY_CONNECTED": _fully_connected,
    "GATHER": lambda n: {5: n.option("batch_dims"), 6: n[1].dtype == "int16"},
    "GATHER_ND": lambda n: {4: n[1].dtype == "int16"},
    "LSTM": lambda n: {2: n.option("kernel_type"), 3: n.hybrid(2), 4: n.asymmetric(2)},
    "BIDIRECTIONAL_SEQUENCE_LSTM": lambda n: {2: n.hybrid(2), 3: n.asymmetric(2)},
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lambda n: {
        2: n.hybrid(2),
        3: n.asymmetric(2),
        4: n.option("diagonal_recurrent_tensors"),
    },
    "MAXIMUM MINIMUM": lambda n: {3: n.broadcasts_past_4d()},
    "MUL": lambda n: {3: n.amplifies(), 7: n.plain_int16()},
    "PAD PADV2": lambda n: {4: n.rank > 4},
    "QUANTIZE": lambda n: {3: scale_count(n.output) > 1},
    "RESIZE_BILINEAR": lambda n: {3: n.option("half_pixel_centers")},
    "RESIZE_NEAREST_NEIGHBOR": lambda n: {
        3: n.option("half_pixel_centers") or n.option("align_corners")
    },
    "RNN UNIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_RNN": lambda n: {
        2: n.hybrid(),
        3: n.asymmetric(),
    },
    "SELECT": lambda n: {3: n.rank > 4},
    "SLICE": lambda n: {5: n.rank > 4},
    "STRIDED_SLICE": lambda n: {
        4: n.rank > 4,
        6: n.option("ellipsis_mask") or n.option("new_axis_mask"),
        8: n.option("offset"),
    },
    "SUB": lambda n: {
        3: n.broadcasts_past_4d(),
        5: n[0].dtype == "int16" and not n.option("pot_scale_int16", True),
    },
    "SVDF": lambda n: {2: n.hybrid(), 4: n.asymmetric()},
    "TOPK_V2": lambda n: {3: any(t.dtype == "int16" for t in (n[1], *n.node.outputs))},
    "TRANSPOSE": lambda n: {4: n.rank > 4, 6: n.rank > 5, 8: n.rank > 6},
    "TRANSPOSE_CONV": lambda n: {
        3: n.node.optional_input(3),
        4: n.node.activation != "NONE",
        5: n.names_bias_type(),
    },
    "WHERE": lambda n: {2: n[0].dtype != "bool"},
}
_BY_FEATURE = {op: rule for ops, rule in _FEATURE_ROWS.items() for op in ops.split()}


def op_version(node: Node) -> int:
    """A custom op keeps the version that it was read with, as does one newer than we know."""
    op_read, version_read = node.carried.get("version", (node.op, 1))
    if op_read == node.op and version_read > len(RELEASES.get(node.op, ())):
        return int(version_read)
    usage, by_type = Usage(node), _BY_TYPE.get(node.op, {})
    typed = [usage[_DATA_INPUT.get(node.op, 0)]]
    if node.op in _OUTPUT_TYPE_COUNTS:
        typed.append(usage.output)
    # float8_e4m3fn and float8_e5m2 arrived together.
    needed = [by_type.get(tensor.dtype.partition("_")[0], 1) for tensor in typed]
    if node.op in _BY_FEATURE:
        needed += [version for version, used in _BY_FEATURE[node.op](usage).items() if used]
    return max(needed)


def min_runtime_version(ops: Iterable[tuple[str, int]], at_least: str | None = None) -> str:
    """For (op, version) pairs. Custom ops, and those that no release lists, do not count."""
    releases = [RELEASES[op][:version][-1] for op, version in ops if op in RELEASES]
    releases += [at_least] if at_least else []
    numbers = (tuple(map(int, f"{release}.0".split(".")[:3])) for release in releases)
    return ".".join(map(str, max(numbers, default=_FIRST_RELEASE)))
