"""The ops with which TensorFlow and TFLite simulate quantization."""

import numpy as np

from quantkit.importer.flex.table import FlexCall, translates, value_of
from quantkit.importer.values.rounding import Levels, rounded
from quantkit.importer.values.value import Unsupported, Value
from quantkit.ir import Array
from quantkit.numerics import LIMITS, SMALLEST_SCALE

_LIMITS = LIMITS | {"uint4": (0, 15), "uint16": (0, 2**16 - 1)}
_SMALLEST = np.float32(SMALLEST_SCALE)


@translates(
    "FAKE_QUANT",
    "FakeQuantWithMinMaxArgs",
    "FakeQuantWithMinMaxVars",
    "FakeQuantWithMinMaxVarsPerChannel",
)
def _fake_quant(call: FlexCall) -> Value:
    """The range moves until zero is a level: in float32, so that ties fall as in TensorFlow."""
    setting = call.attributes.get
    if "Vars" in call.op:
        low, high = _range(call)
    else:
        default = 6 if call.node.tensorflow_op else 0
        low, high = np.array([[setting("min", -default)], [setting("max", default)]], np.float32)
    first, last = int(setting("narrow_range", False)), 2 ** _bits(setting("num_bits", 8)) - 1
    # A channel of zeros has an empty range.
    scale = np.where(low == high, _SMALLEST, (high - low) / np.float32(last - first))
    zero_point = np.clip(np.floor((first - low / scale).astype(float) + 0.5), first, last)
    return rounded(call[0], Levels(scale, zero_point.astype(int), (first, last), ties_up=True))


@translates("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV3", "QuantizeAndDequantizeV4")
def _quantize_and_dequantize(call: FlexCall) -> Value:
    setting, is_third = call.attributes.get, call.op.endswith("3")
    x, axis = call[0], setting("axis", -1)
    if setting("range_given", is_third):
        low, high = _range(call)
    elif x.data is not None:
        rows = x.data.reshape(1, -1) if axis < 0 else np.moveaxis(x.data, axis, 0)
        low, high = (end(rows.reshape(len(rows), -1), 1) for end in (np.min, np.max))
    else:
        raise Unsupported("it finds a new range on each call; train with range_given=True")
    bits = _bits(call.constant(3, "num_bits").item() if is_third else setting("num_bits", 8))
    first, last = 0, 2**bits - 1
    if setting("signed_input", True):
        first, last = setting("narrow_range", False) - 2 ** (bits - 1), 2 ** (bits - 1) - 1
    scale = np.maximum(high / np.float32(last), low / np.float32(first) if first else 0)
    scale, ties_up = np.maximum(scale, _SMALLEST), setting("round_mode") == "HALF_UP"
    return rounded(x, Levels(scale, np.zeros(1, int), (first, last), axis, ties_up=ties_up))


@translates("DEQUANTIZE")
def _dequantize(call: FlexCall) -> Value:
    """TensorFlow's converter writes FakeQuant as a QUANTIZE that only this op reads."""
    integers = call.node.input(0)
    found = integers.quantization
    assert integers.producer and found
    levels = Levels(
        found.scale, found.zero_point, _LIMITS[integers.dtype], found.axis, ties_up=True
    )
    return rounded(value_of(integers.producer.input(0)), levels)


def _range(call: FlexCall) -> tuple[Array, Array]:
    low, high = call.node.input(1).data, call.node.input(2).data
    if low is None or high is None:
        raise Unsupported("its range changes as it runs; export the model for inference")
    return low.reshape(-1), high.reshape(-1)


def _bits(count: int) -> int:
    if not 2 <= count <= 16:
        raise Unsupported(f"it has num_bits={count}, and TFLite holds from 2 to 16")
    return count
