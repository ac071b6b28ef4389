"""Decode a .tflite file's tensors: their data and quantization parameters."""

import math
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as fb

from quantkit.importer.tflite.errors import CorruptFileError, UnsupportedFeatureError
from quantkit.ir import Array, Quantization, Tensor
from quantkit.ir.packing import PACKED_BITS, unpack
from quantkit.ir.schema import OPAQUE_TYPES

# Types that numpy lacks, by their width in bits.
_RAW_BITS = {**PACKED_BITS, "uint4": 4, "bfloat16": 16, "float8_e4m3fn": 8, "float8_e5m2": 8}


def decode(raw: Array, tensor: Tensor) -> Array:
    """A constant's data as the IR holds it, checked against the size that its shape claims."""
    shape, dtype = tensor.allocated_shape, tensor.dtype
    count = math.prod(shape)
    if "sparsity" in tensor.carried or dtype in OPAQUE_TYPES:
        return raw
    if dtype == "string":
        needed = 4 * (count + 2)
    else:
        needed = -(-count * (_RAW_BITS.get(dtype) or 8 * np.dtype(dtype).itemsize) // 8)
    if raw.size < needed:
        raise CorruptFileError(
            f"tensor {tensor.name!r} claims {needed:,} bytes and holds {raw.size:,}"
        )
    if dtype in PACKED_BITS:
        return unpack(raw[:needed], PACKED_BITS[dtype])[:count].reshape(shape)
    if dtype == "string" or dtype in _RAW_BITS:
        return raw
    return raw[:needed].view(dtype).reshape(shape)


def quantization(source: Any, tensor: Tensor, tensors: list[Tensor]) -> Quantization | None:
    if source is None:
        return None
    if source.DetailsType():
        return _blockwise(source, tensor, tensors)
    if not source.ScaleLength():
        return None
    scale, axis = source.ScaleAsNumpy(), source.QuantizedDimension()
    zero_point = source.ZeroPointAsNumpy() if source.ZeroPointLength() else np.zeros(1, np.int64)
    shape = tensor.allocated_shape
    if len(shape) == 1:
        # Old converters gave a depthwise bias its filter's axis.
        axis = 0
    fits = scale.size == 1 or not shape or (0 <= axis < len(shape) and shape[axis] == scale.size)
    if not fits or zero_point.size not in (1, scale.size):
        raise CorruptFileError(f"the scales of tensor {tensor.name!r} do not fit its shape")
    return Quantization(scale, np.broadcast_to(zero_point, scale.shape), axis)


def _blockwise(source: Any, tensor: Tensor, tensors: list[Tensor]) -> Quantization:
    unsupported = UnsupportedFeatureError(
        f"tensor {tensor.name!r} has custom, multi-axis or asymmetric blockwise quantization"
    )
    if source.DetailsType() != fb.QuantizationDetails.BlockwiseQuantization:
        raise unsupported
    details = fb.BlockwiseQuantizationT.InitFromBuf(source.Details().Bytes, source.Details().Pos)
    scale = tensors[details.scales].data if details.scales >= 0 else None
    # Writers that have no zero points leave the index at 0, or set it to -1.
    zero_points = tensors[details.zeroPoints].data if details.zeroPoints > 0 else None
    has_block_shape = getattr(details, "blockShape", None) is not None
    if has_block_shape or (zero_points is not None and zero_points.any()):
        raise unsupported
    shape = tensor.allocated_shape
    if scale is None or not shape or scale.size * details.blockSize != math.prod(shape):
        raise CorruptFileError(f"the block scales of tensor {tensor.name!r} do not fit its shape")
    return Quantization(
        scale.reshape(*shape[:-1], -1),
        np.zeros(1, np.int64),
        source.QuantizedDimension(),
        details.blockSize,
    )
