"""QuantizeLinear and DequantizeLinear."""

from dataclasses import replace

import numpy as np
from onnx import helper

from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.values.arithmetic import add, cast, div, elementwise, mul, sub
from quantkit.importer.values.rounding import Levels, dequantized, rounded
from quantkit.importer.values.value import Unsupported, Value
from quantkit.numerics import LIMITS

_LIMITS = {name: LIMITS[name] for name in ("int4", "int8", "uint8", "int16", "int32")}
_LIMITS |= {"int2": (-2, 1), "uint2": (0, 3), "uint4": (0, 15), "uint16": (0, 2**16 - 1)}
# Constants of these types reach the two ops, and no other.
PACKED_TYPES = ("int2", "uint2", "int4", "uint4", "uint16")


@translates("QuantizeLinear", limits="constant scales; one for an activation; no float8")
def _quantize(call: OnnxCall) -> Value:
    """Only ops that read the integers themselves keep the arithmetic that makes them."""
    call.ignore("saturate", "precision")
    x, zero_point, code = call[0], call.optional(2), call.attribute("output_dtype")
    declared = helper.tensor_dtype_to_np_dtype(code).name if code else "uint8"
    dtype = zero_point.dtype if zero_point else declared
    levels = _levels(call, dtype)
    if x.data is not None:
        return Value(dtype, x.shape, levels.integers(x.data).astype(_held_in(dtype)))
    real = rounded(x, levels)
    scale, zero = levels.scale.flat[0].item(), levels.zero_point.flat[0].item()
    integers = cast(add(elementwise("ROUND", div(real, scale)), zero), _held_in(dtype))
    return replace(integers, quantized_from=(real, scale, zero))


@translates("DequantizeLinear", limits="constant scales; one for an activation; no float8")
def _dequantize(call: OnnxCall) -> Value:
    call.ignore("output_dtype")
    x, zero_point = call[0], call.optional(2)
    levels = _levels(call, zero_point.dtype if zero_point else x.dtype)
    if x.data is not None:
        return dequantized(x.data, levels)
    scale, zero = levels.scale.flat[0].item(), levels.zero_point.flat[0].item()
    is_one = not (np.ptp(levels.scale) or np.ptp(levels.zero_point))
    if is_one and x.quantized_from and x.quantized_from[1:] == (scale, zero):
        return x.quantized_from[0]
    real = mul(sub(cast(x, "float32"), zero), scale)
    return real if is_one and x.dtype == "int32" else rounded(real, levels)


def _levels(call: OnnxCall, dtype: str) -> Levels:
    if dtype not in _LIMITS:
        raise Unsupported(f"TFLite has no kernels for {dtype}")
    scale = call.constant(1)
    zero_point = call.constant(2).astype(np.int64) if call.optional(2) else np.zeros(1, np.int64)
    axis, block = call.attribute("axis", 1), call.attribute("block_size", 0)
    return Levels(scale, zero_point, _LIMITS[dtype], axis, block)


def _held_in(dtype: str) -> str:
    return dtype if dtype not in PACKED_TYPES else "int32" if dtype == "uint16" else "int8"
