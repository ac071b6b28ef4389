"""Arithmetic on complex numbers, and the ops that move them about."""

from collections.abc import Sequence

from quantkit.importer.flex.table import Complex, FlexCall, sizes_of, translates
from quantkit.importer.values.arithmetic import add, cast, div, elementwise, mul, sub
from quantkit.importer.values.broadcasting import broadcast_shape, expand, unexpanded
from quantkit.importer.values.formulas import exp, sqrt
from quantkit.importer.values.indexing import full, of_sizes
from quantkit.importer.values.layout import arrange
from quantkit.importer.values.scope import current
from quantkit.importer.values.value import Unsupported, Value
from quantkit.ir import schema

# The ops that treat both parts alike: TensorFlow's name, and TFLite's.
_LINEAR = {
    "BroadcastTo": "BROADCAST_TO",
    "ConcatV2": "CONCATENATION",
    "ExpandDims": "EXPAND_DIMS",
    "GatherV2": "GATHER",
    "Mean": "MEAN",
    "Neg": "NEG",
    "Pack": "PACK",
    "Pad": "PAD",
    "Reshape": "RESHAPE",
    "ReverseV2": "REVERSE_V2",
    "SelectV2": "SELECT_V2",
    "Slice": "SLICE",
    "Split": "SPLIT",
    "SplitV": "SPLIT_V",
    "Squeeze": "SQUEEZE",
    "StridedSlice": "STRIDED_SLICE",
    "Sum": "SUM",
    "Tile": "TILE",
    "Transpose": "TRANSPOSE",
    "Unpack": "UNPACK",
}
_RENAMED_ATTRIBUTES = {"N": "values_count", "num_split": "num_splits"}


def is_zero(x: Value) -> bool:
    return bool(unexpanded([x])[0].scalar == 0)


def _times(a: Value, b: Value) -> Value:
    return full(broadcast_shape([a.shape, b.shape]), 0) if is_zero(a) or is_zero(b) else mul(a, b)


def _product(a: Complex, b: Complex) -> Complex:
    return Complex(
        sub(_times(a.real, b.real), _times(a.imag, b.imag)),
        add(_times(a.real, b.imag), _times(a.imag, b.real)),
    )


def _conjugate(z: Complex) -> Complex:
    return Complex(z.real, mul(z.imag, -1))


def _power(z: Complex) -> Value:
    return add(_times(z.real, z.real), _times(z.imag, z.imag))


def _require_complex(call: FlexCall) -> None:
    """Such an op is left to TensorFlow for other types too, and for many axes."""
    if any(tensor.dtype != "complex64" for tensor in call.node.outputs):
        source = call.node.input(0)
        raise Unsupported(f"with {source.dtype} of shape {list(source.shape or ())}")


@translates("Complex")
def _join(call: FlexCall) -> Complex:
    return Complex(expand(call[0], call[1].shape), expand(call[1], call[0].shape))


@translates("Real", "REAL", "Imag", "IMAG")
def _part(call: FlexCall) -> Value:
    z = call.complex(0)
    return z.real if call.op.upper() == "REAL" else z.imag


@translates("CAST")
def _cast(call: FlexCall) -> Value | Complex:
    z, dtype = call.complex(0), call.node.outputs[0].dtype
    return z if dtype == "complex64" else cast(z.real, dtype)


@translates("SHAPE")
def _shape(call: FlexCall) -> Value:
    return of_sizes(call.complex(0).real.shape, call.node.outputs[0].dtype)


@translates("ComplexAbs", "COMPLEX_ABS")
def _magnitude(call: FlexCall) -> Value:
    return sqrt(_power(call.complex(0)))


@translates("Angle")
def _angle(call: FlexCall) -> Value:
    z = call.complex(0)
    return elementwise("ATAN2", z.imag, z.real)


@translates("Conj")
def _conj(call: FlexCall) -> Complex:
    return _conjugate(call.complex(0))


@translates("Exp", "EXP")
def _exp(call: FlexCall) -> Complex:
    _require_complex(call)
    z = call.complex(0)
    return Complex(*(mul(elementwise(op, z.imag), exp(z.real)) for op in ("COS", "SIN")))


@translates("AddV2", "ADD", "Sub", "SUB", "Mul", "MUL", "RealDiv", "DIV")
def _arithmetic(call: FlexCall) -> Complex:
    _require_complex(call)
    a, b = call.complex(0), call.complex(1)
    if call.op in ("Mul", "MUL"):
        return _product(a, b)
    if call.op in ("RealDiv", "DIV"):
        return _product(a, _conjugate(b)).each(lambda part: div(part, _power(b)))
    combine = sub if call.op.upper() == "SUB" else add
    return Complex(combine(a.real, b.real), combine(a.imag, b.imag))


@translates(*_LINEAR, *_LINEAR.values())
def _linear(call: FlexCall) -> Sequence[Complex]:
    _require_complex(call)
    op, inputs = _LINEAR.get(call.op, call.op), call.node.operands
    given = {_RENAMED_ATTRIBUTES.get(name, name): x for name, x in call.attributes.items()}
    if call.op in ("ConcatV2", "GatherV2"):
        given["axis"] = call.constant(len(inputs) - 1, "axis").item()
        inputs = inputs[:-1]
    if given.get("ellipsis_mask") or given.get("new_axis_mask"):
        raise Unsupported("a slice of complex numbers cannot add axes or hold '...'")
    table = schema.options_table(op)
    options = {n: x for n, x in given.items() if table and n in schema.option_fields(table)}
    shapes = list(map(sizes_of, call.node.outputs))

    def apply(part: str) -> list[Value]:
        operands = [
            arrange(getattr(call.complex(index), part)) if x.dtype == "complex64" else x
            for index, x in enumerate(inputs)
        ]
        tensors = current().add(op, operands, [("float32", shape) for shape in shapes], **options)
        return list(map(current().value, tensors, shapes))

    return list(map(Complex, apply("real"), apply("imag")))
