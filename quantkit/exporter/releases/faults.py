"""What a release gets wrong or fails on, though it loads the op's version."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from quantkit.exporter.releases.history import KNOWN, OLDEST, Release
from quantkit.exporter.usage import Usage, scale_count
from quantkit.ir import Tensor


class Fault(NamedTuple):
    ops: str
    # Completes "LiteRT 1.2 ...".
    what: str
    # Asked of a node as it is written.
    applies: Callable[[Usage], object]
    # The names of the first release without it, and of the first with it.
    mended: str
    since: str = OLDEST.name

    def is_in(self, release: Release) -> bool:
        return KNOWN[self.since] <= release < KNOWN[self.mended]


def _stored_type(tensor: Tensor) -> str:
    """A constant's, before any DEQUANTIZE."""
    writer = tensor.producer
    source = writer.optional_input(0) if writer and writer.op == "DEQUANTIZE" else tensor
    return source.dtype if source and source.data is not None else ""


def _has_equal_scales(tensor: Tensor) -> bool:
    scale = tensor.quantization.scale if tensor.quantization else None
    return scale is not None and scale.size > 1 and scale.min() == scale.max()


def _is_blockwise(n: Usage) -> bool:
    return bool(n[1].quantization and n[1].quantization.block_size)


def _rows(n: Usage) -> int:
    return (n[1].shape or (0,))[0]


def _rank(tensor: Tensor) -> int:
    return len(tensor.shape or ())


def _lacks(ops: str, dtype: str, mended: str) -> Fault:
    return Fault(ops, f"has no {dtype} kernel for it", lambda n: n[0].dtype == dtype, mended)


def _broadcasts(ops: str, most: int, mended: str, dtype: str | None = None) -> Fault:
    def applies(n: Usage) -> bool:
        shapes = {tensor.shape for tensor in n.node.operands}
        return n.rank > most and len(shapes) > 1 and dtype in (None, n[0].dtype)

    return Fault(ops, f"crashes when it broadcasts over more than {most} axes", applies, mended)


_COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"
FAULTS = (
    Fault(
        "CONV_2D DEPTHWISE_CONV_2D",
        "misreads a float32 bias beside float16 weights",
        lambda n: (_stored_type(n[1]), _stored_type(n[2])) == ("float16", "float32"),
        "litert-1.4",
        since="litert-1.1",
    ),
    Fault(
        "CONV_2D",
        "gives zeros for dynamic weights whose channels have equal scales",
        lambda n: n.hybrid() and _has_equal_scales(n[1]),
        "litert-1.1",
    ),
    Fault(
        "CONV_2D",
        "fails on grouped dynamic weights whose channels have equal scales, without XNNPACK",
        lambda n: n.hybrid() and n.grouped() and _has_equal_scales(n[1]),
        "litert-2.4",
    ),
    Fault(
        "FULLY_CONNECTED",
        "crashes on int4 weights in blocks, or gets them wrong",
        _is_blockwise,
        "litert-1.3",
    ),
    Fault(
        "FULLY_CONNECTED",
        "ignores the fused activation of int4 weights in blocks, without XNNPACK",
        lambda n: _is_blockwise(n) and n.node.activation != "NONE",
        "litert-2.4",
        since="litert-1.3",
    ),
    Fault(
        "FULLY_CONNECTED",
        "gets fewer than 4 rows of int4 blocks wrong, without XNNPACK",
        lambda n: _is_blockwise(n) and _rows(n) < 4,
        "litert-2.4",
        since="litert-1.3",
    ),
    Fault(
        "FULLY_CONNECTED",
        "can get dynamic int4 weights wrong that are not in blocks",
        lambda n: n.hybrid() and n[1].dtype == "int4" and not _is_blockwise(n),
        "litert-2.4",
    ),
    Fault(
        "FULLY_CONNECTED",
        "does not load int4 weights with a scale for each channel",
        lambda n: n[0].dtype == "int8" and n[1].dtype == "int4" and scale_count(n[1]) > 1,
        "litert-1.1",
    ),
    Fault(
        "FULLY_CONNECTED",
        "does not load a single row of int4 weights",
        lambda n: n[0].dtype == "int8" and n[1].dtype == "int4" and _rows(n) == 1,
        "litert-2.2",
        since="litert-1.3",
    ),
    Fault(
        "FULLY_CONNECTED",
        "gets int16 wrong unless the result has two axes",
        lambda n: n[0].dtype == "int16" and scale_count(n[1]) > 1 and _rank(n.output) != 2,
        "litert-1.1",
    ),
    Fault(
        "FULLY_CONNECTED",
        "gets a dynamic layer wrong that flattens its input",
        lambda n: n.hybrid() and (n[0].shape or ())[-1:] != (n[1].shape or ())[-1:],
        "litert-1.4",
        since="litert-1.1",
    ),
    Fault("EMBEDDING_LOOKUP", "gets int4 weights in blocks wrong", _is_blockwise, "litert-1.4"),
    Fault(
        "TRANSPOSE_CONV",
        "has no dynamic kernel for it",
        lambda n: n[2].is_float and n[1].dtype == "int8",
        "litert-1.0",
    ),
    Fault(
        "TRANSPOSE_CONV",
        "has no dynamic kernel for weights with one scale",
        lambda n: n[2].is_float and n[1].dtype == "int8" and scale_count(n[1]) == 1,
        "litert-1.1",
    ),
    Fault(
        "BATCH_MATMUL",
        "gets int8 wrong unless the right operand is constant",
        lambda n: n[0].dtype == "int8" and n[1].data is None,
        "litert-2.2",
        since="litert-2.0",
    ),
    Fault(
        "QUANTIZE",
        "does not convert 8 bits to int16",
        lambda n: n[0].dtype in ("int8", "uint8") and n.output.dtype == "int16",
        "litert-2.2",
    ),
    _lacks("DIV", "int8", "litert-1.4"),
    _lacks("DIV", "int16", "litert-2.0"),
    _lacks("GELU NEG SUM", "int16", "litert-1.3"),
    _lacks("TILE", "int16", "litert-2.2"),
    Fault(
        "SOFTMAX",
        "takes at most 4 axes in int16",
        lambda n: n[0].dtype == "int16" and n.rank > 4,
        "litert-2.2",
    ),
    Fault("SLICE STRIDED_SLICE", "takes at most 5 axes", lambda n: n.rank > 5, "litert-2.2"),
    Fault(
        "MAXIMUM MINIMUM",
        "takes at most 6 axes",
        lambda n: n.rank > 6,
        "litert-1.3",
        since="litert-1.0",
    ),
    _broadcasts("MUL", 4, "litert-1.0"),
    _broadcasts("SUB", 5, "litert-1.0"),
    _broadcasts("ADD SQUARED_DIFFERENCE", 6, "litert-1.0"),
    _broadcasts(f"FLOOR_DIV FLOOR_MOD POW PRELU {_COMPARISONS}", 4, "litert-2.2"),
    _broadcasts("SQUARED_DIFFERENCE", 4, "litert-2.2", "float32"),
    _broadcasts("DIV MAXIMUM MINIMUM SELECT_V2", 5, "litert-2.2"),
    _broadcasts("MUL", 6, "litert-2.2"),
)

# These get a static int4 FULLY_CONNECTED right, in several times an int4 convolution's time.
SLOW_INT4_DENSE = KNOWN["litert-1.3"], KNOWN["litert-1.4"]

FAULTS_BY_OP: defaultdict[str, list[Fault]] = defaultdict(list)
for _fault in FAULTS:
    for _op in _fault.ops.split():
        FAULTS_BY_OP[_op].append(_fault)
