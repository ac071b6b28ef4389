"""One-op float models: an ordinary one for each op, and variants at the edges of its kernels."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.ir import Array, GraphBuilder, Model, Node, Tensor
from quantkit.ops import op_names


@dataclass(frozen=True)
class In:
    """An input of the model, and the interval that its values are drawn from."""

    shape: tuple[int, ...]
    low: float = -2.0
    high: float = 3.0
    dtype: str = "float32"

    def draw(self, rng: np.random.Generator) -> Array:
        values = rng.uniform(self.low, self.high, self.shape)
        return np.asarray(values > 0.5 if self.dtype == "bool" else values, self.dtype)


@dataclass(frozen=True)
class State:
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Case:
    op: str
    variant: str
    # An `In`, a `State`, a constant, or None for an operand that is left out.
    inputs: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    outputs: tuple[str, ...] = ("float32",)

    def __str__(self) -> str:
        return f"{self.op} {self.variant}".strip()

    def feeds(self, count: int) -> list[dict[str, Array]]:
        rng = np.random.default_rng(0)
        given = {f"x{i}": x for i, x in enumerate(self.inputs) if isinstance(x, In)}
        return [{name: x.draw(rng) for name, x in given.items()} for _ in range(count)]

    def model(self) -> Model:
        builder = GraphBuilder()
        operands = [_operand(builder, f"x{i}", x) for i, x in enumerate(self.inputs)]
        outputs = [builder.tensor(f"y{i}", None, dtype) for i, dtype in enumerate(self.outputs)]
        builder.graph.append(Node(self.op, operands, outputs, dict(self.options)))
        model = Model.of(builder.finish(*outputs))
        results = LiteRTSession(export(model).to_bytes()).run("serving_default", self.feeds(1)[0])
        for tensor in outputs:
            tensor.shape = results[tensor.name].shape
        return model


def _operand(builder: GraphBuilder, name: str, given: Any) -> Tensor | None:
    if isinstance(given, In):
        return builder.input(name, given.shape, given.dtype)
    if isinstance(given, State):
        return Tensor(name, "float32", given.shape, is_variable=True)
    return None if given is None else builder.constant(given, name)


CASES: list[Case] = []
# Only LiteRT's float kernel runs these. With each are words of the reason that a plan gives.
FLOAT_ONLY = {
    "SIGN": "no int8 kernel",
    "SCATTER_ND": "no int8 kernel",
    "UNIDIRECTIONAL_SEQUENCE_LSTM peepholes": "has peepholes",
}


def _case(name: str, *inputs: Any, outputs: tuple[str, ...] = ("float32",), **options: Any) -> None:
    op, _, variant = name.partition(" ")
    CASES.append(Case(op, variant, inputs, options, outputs))


def _floats(*shape: int) -> Array:
    return np.random.default_rng(len(CASES)).uniform(-1, 1, shape).astype(np.float32)


def _ints(*values: Any) -> Array:
    return np.array(values, np.int32)


def _fused(name: str) -> dict[str, str]:
    return {"fused_activation_function": name}


IMAGE, MATRIX, RANK5 = In((1, 6, 6, 4)), In((3, 8)), In((2, 2, 3, 2, 3))
RANK6, RANK7 = In((2, 2, 2, 2, 2, 3)), In((2, 2, 2, 2, 2, 2, 3))
POSITIVE, WIDE = In((3, 8), 0.5, 4), In((3, 8), -600, 900)
ONE, STEPS = np.int32(1), {"stride_w": 1, "stride_h": 1}
STRIDED = {"stride_w": 2, "stride_h": 2}
DILATED = {**STEPS, "dilation_w_factor": 2, "dilation_h_factor": 2}

_case("CONV_2D", IMAGE, _floats(6, 3, 3, 4), _floats(6), **STEPS, **_fused("RELU"))
_case("CONV_2D pointwise", IMAGE, _floats(5, 1, 1, 4), _floats(5), **STRIDED)
_case("CONV_2D odd size", In((1, 6, 6, 3)), _floats(5, 3, 3, 3), _floats(5), **STEPS)
_case("CONV_2D one filter", IMAGE, _floats(1, 3, 3, 4), _floats(1), **STEPS)
_case("CONV_2D dilated", IMAGE, _floats(6, 3, 3, 4), _floats(6), **DILATED)
_case("CONV_2D grouped", IMAGE, _floats(6, 3, 3, 2), _floats(6), **STEPS)
_case("CONV_2D computed weights", IMAGE, In((6, 3, 3, 4)), _floats(6), **STEPS)
_case("CONV_2D computed bias", IMAGE, _floats(6, 3, 3, 4), In((6,)), **STEPS)

_DEPTHWISE = {**STEPS, "depth_multiplier": 1}
_case("DEPTHWISE_CONV_2D", IMAGE, _floats(1, 3, 3, 4), _floats(4), **_DEPTHWISE, **_fused("RELU6"))
_case("DEPTHWISE_CONV_2D odd size", In((1, 6, 6, 3)), _floats(1, 3, 3, 3), _floats(3), **_DEPTHWISE)
_case("DEPTHWISE_CONV_2D 3x3x8", In((1, 8, 8, 8)), _floats(1, 3, 3, 8), _floats(8), **_DEPTHWISE)
_case("DEPTHWISE_CONV_2D x2", IMAGE, _floats(1, 3, 3, 8), _floats(8), **STEPS, depth_multiplier=2)
_case("DEPTHWISE_CONV_2D dilated", IMAGE, _floats(1, 3, 3, 4), _floats(4), **_DEPTHWISE | DILATED)
_case("DEPTHWISE_CONV_2D computed weights", IMAGE, In((1, 3, 3, 4)), _floats(4), **_DEPTHWISE)

_case("FULLY_CONNECTED", In((2, 64)), _floats(6, 64), _floats(6), **_fused("RELU"))
_case("FULLY_CONNECTED no bias", In((2, 32)), _floats(6, 32), None)
_case("FULLY_CONNECTED rank 3", In((2, 3, 32)), _floats(6, 32), _floats(6), keep_num_dims=True)
_case("FULLY_CONNECTED flattens", In((2, 4, 8)), _floats(6, 32), _floats(6))
_case("FULLY_CONNECTED odd size", In((2, 7)), _floats(5, 7), _floats(5))
_case("FULLY_CONNECTED odd rows", In((2, 32)), _floats(5, 32), _floats(5))
_case("FULLY_CONNECTED one row", In((8, 32)), _floats(1, 32), _floats(1))
_case("FULLY_CONNECTED long sum", In((4, 2048), 0.9, 1), np.ones((2, 2048), np.float32), None)
_case("FULLY_CONNECTED computed weights", MATRIX, In((6, 8)), _floats(6))
_case("FULLY_CONNECTED computed bias", In((2, 32)), _floats(6, 32), In((6,)))
_case("FULLY_CONNECTED constant input", _floats(2, 8), In((6, 8)), None)

_UPSAMPLES = _ints(1, 12, 12, 3), _floats(3, 3, 3, 4), IMAGE
_case("TRANSPOSE_CONV", *_UPSAMPLES, _floats(3), **STRIDED)
_case("TRANSPOSE_CONV no bias", *_UPSAMPLES, **STRIDED)
_case("TRANSPOSE_CONV relu", *_UPSAMPLES, _floats(3), **STRIDED, **_fused("RELU"))

_ROWS = In((5,), 0, 10, "int32")
_case("EMBEDDING_LOOKUP", _ROWS, _floats(10, 64))
_case("EMBEDDING_LOOKUP odd size", _ROWS, _floats(10, 7))
_case("EMBEDDING_LOOKUP rank 3", _ROWS, _floats(10, 2, 32))
_case("EMBEDDING_LOOKUP computed table", _ROWS, In((10, 32)))

_GATES = [In((1, 3, 8)), *(_floats(4, 4, 8) / 2), *(_floats(4, 4, 4) / 2)]
_REST = [*_floats(4, 4), None, None, State((1, 4)), State((1, 4)), *[None] * 4]
_case("UNIDIRECTIONAL_SEQUENCE_LSTM", *_GATES, None, None, None, *_REST, **_fused("TANH"))
_case("UNIDIRECTIONAL_SEQUENCE_LSTM peepholes", *_GATES, *_floats(3, 4), *_REST, **_fused("TANH"))
_case("LSTM", In((1, 8), -1, 1), *_GATES[1:], None, None, None, *_REST, **_fused("TANH"))
_FILTERS = [In((1, 8)), _floats(8, 8), _floats(8, 5), _floats(4), State((1, 40))]
_case("SVDF", *_FILTERS, rank=2, **_fused("RELU"))
_case("SVDF linear", *_FILTERS, rank=2)

_case("BATCH_MATMUL", In((2, 3, 8)), In((2, 8, 4)))
_case("BATCH_MATMUL constant right", In((2, 3, 8)), _floats(2, 8, 4))
_case("BATCH_MATMUL constant matrix", In((2, 3, 8)), _floats(8, 4))
_case("BATCH_MATMUL constant left", _floats(2, 3, 8), In((2, 8, 4)))
_case("BATCH_MATMUL adjoint right", In((2, 3, 8)), In((2, 4, 8)), adj_y=True)
_case("BATCH_MATMUL adjoint left", In((2, 8, 3)), In((2, 8, 4)), adj_x=True)
_case("BATCH_MATMUL broadcast", In((2, 2, 3, 8)), In((1, 2, 8, 4)))
_case("BATCH_MATMUL rank 5", In((2, 2, 2, 3, 8)), In((2, 2, 2, 8, 4)))

for _op in op_names("ADD SUB MUL SQUARED_DIFFERENCE MAXIMUM MINIMUM"):
    _case(_op, MATRIX, In((3, 8), -1, 1))
    _case(f"{_op} constant", IMAGE, _floats(4))
    _case(f"{_op} scalar first", np.float32(0.7), MATRIX)
    _case(f"{_op} wide", WIDE, WIDE)
    for _x in RANK5, RANK6, RANK7:
        _case(f"{_op} broadcast rank {len(_x.shape)}", _x, In((1, *_x.shape[1:-2], 1, 3)))
_case("ADD relu", MATRIX, MATRIX, **_fused("RELU"))
_case("SUB relu6", MATRIX, MATRIX, **_fused("RELU6"))
_case("MUL relu", MATRIX, MATRIX, **_fused("RELU"))
_case("DIV", MATRIX, In((3, 8), 1, 4))
_case("DIV by a constant", MATRIX, np.abs(_floats(8)) + 1)
_case("DIV by a negative scalar", MATRIX, np.float32(-3))
_case("DIV by a constant near zero", MATRIX, np.array([1e-6, *[1] * 7], np.float32))
_case("DIV broadcast rank 5", RANK5, np.abs(_floats(3, 1, 3)) + 1)
_case("ADD_N", MATRIX, MATRIX, MATRIX)
_case("PRELU", IMAGE, _floats(1, 1, 4))
_case("PRELU same shape", MATRIX, _floats(3, 8))
_case("PRELU vector", MATRIX, _floats(8))
_case("PRELU rank 5", RANK5, _floats(3))

for _op in op_names("EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL"):
    _case(_op, MATRIX, In((3, 8), -1, 1), outputs=("bool",))
    _case(f"{_op} scalar", MATRIX, np.float32(0.5), outputs=("bool",))
    _case(f"{_op} wide", WIDE, In((3, 8), -300, 100), outputs=("bool",))
_case("LESS broadcast rank 5", RANK5, In((3,)), outputs=("bool",))

for _op in op_names(
    """ABS CEIL COS ELU EXP FLOOR GELU HARD_SWISH LOGISTIC LOG_SOFTMAX L2_NORMALIZATION
    NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 ROUND SIGN SIN SQUARE TANH ZEROS_LIKE"""
):
    _case(_op, MATRIX)
for _op in op_names("LOG RSQRT SQRT"):
    _case(_op, POSITIVE)
    _case(f"{_op} wide", In((3, 8), 200, 900))
    _case(f"{_op} narrow", In((3, 8), 0.002, 0.01))
for _op in op_names("ABS ELU GELU HARD_SWISH RELU L2_NORMALIZATION"):
    _case(f"{_op} wide", WIDE)
for _op in op_names("ELU HARD_SWISH RELU6 RELU_0_TO_1 RELU_N1_TO_1"):
    _case(f"{_op} narrow", In((3, 8), -0.2, 0.1))
_case("RELU6 saturated", In((3, 8), -4, 12))
_case("GELU approximate", MATRIX, approximate=True)
_case("LEAKY_RELU", MATRIX, alpha=0.2)
_case("LEAKY_RELU steep", MATRIX, alpha=1.5)
_case("LEAKY_RELU negative", MATRIX, alpha=-0.5)
_case("SOFTMAX", MATRIX, beta=1.0)
_case("SOFTMAX beta", MATRIX, beta=0.5)
_case("SOFTMAX rank 5", RANK5, beta=1.0)

_POOL = {"filter_width": 2, "filter_height": 2, "padding": "VALID", **STRIDED}
for _op in "AVERAGE_POOL_2D", "MAX_POOL_2D":
    _case(_op, IMAGE, **_POOL)
    _case(f"{_op} padded relu", IMAGE, filter_width=3, filter_height=3, **STEPS, **_fused("RELU"))
_case("L2_POOL_2D", IMAGE, **_POOL)

for _op in op_names("MEAN SUM REDUCE_MAX REDUCE_MIN"):
    _case(_op, IMAGE, _ints(1, 2))
    _case(f"{_op} keeps axes", IMAGE, _ints(1, 2), keep_dims=True)
    _case(f"{_op} last axis", MATRIX, _ints(-1), keep_dims=True)
    _case(f"{_op} three axes", IMAGE, _ints(0, 1, 2))
    _case(f"{_op} rank 5", RANK5, _ints(1, 3))
    _case(f"{_op} rank 6", RANK6, _ints(1))
_case("MEAN long", In((2, 150_000), 1, 3), _ints(1))
_case("SUM long", In((2, 150_000), 1, 3), _ints(1))
_case("REDUCE_PROD", In((8, 3), 0.5, 2), _ints(1))
_case("CUMSUM", MATRIX, ONE)
for _op in "ARG_MAX", "ARG_MIN":
    _case(_op, MATRIX, ONE, outputs=("int32",), output_type=2)
    _case(f"{_op} int64", MATRIX, ONE, outputs=("int64",), output_type=4)
_case("TOPK_V2", MATRIX, np.int32(2), outputs=("float32", "int32"))
_case("SHAPE", IMAGE, outputs=("int32",), out_type=2)
_case("RANK", IMAGE, outputs=("int32",))

_TWO = ("float32", "float32")
_MARGINS = _ints((0, 0), (1, 2), (2, 1), (0, 0))
_case("RESHAPE", IMAGE, _ints(36, 4))
_case("EXPAND_DIMS", MATRIX, ONE)
_case("SQUEEZE", IMAGE, squeeze_dims=[0])
_case("TRANSPOSE", IMAGE, _ints(0, 3, 1, 2))
_case("TRANSPOSE rank 5", RANK5, _ints(0, 4, 3, 1, 2))
_case("TRANSPOSE rank 6", RANK6, _ints(0, 4, 3, 5, 1, 2))
_case("CONCATENATION", MATRIX, In((3, 2), -1, 1), _floats(3, 1), axis=1)
_case("CONCATENATION many", *[MATRIX] * 12, axis=1)
_case("PACK", MATRIX, MATRIX, values_count=2, axis=1)
_case("UNPACK", In((3, 2, 4)), outputs=_TWO, num=2, axis=1)
_case("SPLIT", ONE, MATRIX, outputs=_TWO, num_splits=2)
_case("SPLIT_V", MATRIX, _ints(3, 5), ONE, outputs=_TWO, num_splits=2)
_case("SLICE", MATRIX, _ints(1, 2), _ints(2, 4))
_case("SLICE computed start", MATRIX, In((2,), 0, 2, "int32"), _ints(2, 4))
_case("STRIDED_SLICE", MATRIX, _ints(0, 1), _ints(3, 8), _ints(1, 2))
_case("STRIDED_SLICE rank 5", RANK5, _ints(*[0] * 5), _ints(*[2] * 5), _ints(*[1] * 5))
_case(
    "STRIDED_SLICE new axis",
    MATRIX,
    _ints(0, 0, 1),
    _ints(3, 0, 8),
    _ints(1, 1, 1),
    new_axis_mask=2,
)
_case("STRIDED_SLICE ellipsis", IMAGE, _ints(0, 1), _ints(0, 3), _ints(1, 1), ellipsis_mask=1)
_case("PAD", IMAGE, _MARGINS)
_case("PAD rank 5", RANK5, _ints(*[(1, 0)] * 5))
_case("PAD int64", IMAGE, _MARGINS.astype(np.int64))
_case("PADV2", IMAGE, _MARGINS, np.float32(-1.5))
_case("MIRROR_PAD", IMAGE, _MARGINS)
_case("TILE", MATRIX, _ints(2, 3))
_case("BROADCAST_TO", MATRIX, _ints(2, 3, 8))
_case("FILL", _ints(2, 3), In(()))
_case("REVERSE_V2", MATRIX, _ints(1))
_case("REVERSE_SEQUENCE", MATRIX, _ints(3, 8, 5), seq_dim=1)
_case("GATHER", MATRIX, In((5,), 0, 8, "int32"), axis=1)
_case("GATHER int64", MATRIX, In((5,), 0, 8, "int64"), axis=1)
_case("GATHER from a table", _floats(10, 32), _ROWS)
_case("GATHER_ND", MATRIX, _ints((0, 1), (2, 7), (1, 3)))
_case("GATHER_ND int64", MATRIX, np.array([(0, 1), (2, 7)], np.int64))
_case("SCATTER_ND", _ints((3,), (0,), (1,)), MATRIX, _ints(5, 8))
_case("ONE_HOT", _ROWS, np.int32(10), np.float32(0.9), np.float32(-0.1), axis=-1)
_case("SPARSE_TO_DENSE", _ints(0, 2, 5), _ints(7), In((3,)), np.float32(0.5))
_case("DILATE", MATRIX, _ints(2, 1), np.float32(0.5))
_case("MATRIX_DIAG", MATRIX)
_case("MATRIX_SET_DIAG", MATRIX, In((3,)))
_case("DYNAMIC_UPDATE_SLICE", MATRIX, In((1, 8)), In((2,), 0, 3, "int32"))
_case("SELECT", In((3, 8), dtype="bool"), MATRIX, MATRIX)
_case("SELECT_V2", In((3, 8), dtype="bool"), MATRIX, MATRIX)
_case("SELECT_V2 broadcast", In((3, 1), dtype="bool"), MATRIX, np.float32(-1))
_case("SPACE_TO_DEPTH", IMAGE, block_size=2)
_case("DEPTH_TO_SPACE", IMAGE, block_size=2)
_case("SPACE_TO_BATCH_ND", IMAGE, _ints(2, 2), _ints((1, 1), (0, 2)))
_case("SPACE_TO_BATCH_ND unpadded", IMAGE, _ints(2, 2), _ints((0, 0), (0, 0)))
_case("BATCH_TO_SPACE_ND", In((4, 3, 3, 2)), _ints(2, 2), _ints((0, 1), (0, 0)))
for _op in "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR":
    _case(_op, IMAGE, _ints(12, 12), half_pixel_centers=True)
    _case(f"{_op} aligned", IMAGE, _ints(11, 9), align_corners=True)
