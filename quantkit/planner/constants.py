"""Constants that float ops read through a DEQUANTIZE."""

import numpy as np

from quantkit import numerics
from quantkit.ir import Array, Node, Quantization
from quantkit.methods.rounding import Grid, round_to_nearest
from quantkit.ops import OPS, weight_tensor
from quantkit.plan import Encoding, Plan
from quantkit.planner.draft import Draft
from quantkit.precision import FLOAT, FP16, WEIGHTS_INT8

# Below these sizes, a DEQUANTIZE and its scales take more room than they save.
_FEWEST_FOR_FP16 = 128
_FEWEST_FOR_INT8 = 1024
# The inputs that hold weights, for ops whose float kernel alone can use them.
_OTHER_WEIGHTS = {
    "BATCH_MATMUL": (0, 1),
    "CONV_3D": (1,),
    "CONV_3D_TRANSPOSE": (1,),
    "LSTM": (*range(1, 9), 16),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (*range(1, 9), 16),
    "RNN": (1, 2),
    "UNIDIRECTIONAL_SEQUENCE_RNN": (1, 2),
    "SVDF": (1, 2),
}


def encode_float_constants(plan: Plan, draft: Draft) -> None:
    """Follows the encoding of weights, so that an op can share a layer's DEQUANTIZE."""
    known = {
        (id(user.input(index).data), encoding.dtype): encoding
        for (user, index), encoding in plan.read.items()
        if encoding.dequantized and isinstance(user, Node)
    }
    for node, layer in draft.layers.items():
        if layer.precision.static or layer.precision == FLOAT:
            continue
        dtype = "float16" if layer.precision == FP16 else "int8"
        for index, tensor in enumerate(node.inputs):
            if (
                not tensor
                or not tensor.is_float
                or tensor.data is None
                or (node, index) in plan.read
            ):
                continue
            key = id(tensor.data), dtype
            if dtype == "float16" and not numerics.fits_float16(tensor.data):
                layer.reason = "float16 cannot hold its constants"
            elif key not in known and _is_worth(node, index, dtype):
                known[key] = _encoded(tensor.data, dtype)
            if key in known:
                plan.read[node, index] = known[key]
        encoded = any((node, index) in plan.read for index in range(len(node.inputs)))
        if not encoded:
            layer.precision = FLOAT
        elif layer.precision.dynamic and weight_tensor(node) is None:
            layer.precision = WEIGHTS_INT8


def _is_worth(node: Node, index: int, dtype: str) -> bool:
    tensor = node.input(index)
    assert tensor.data is not None
    if tensor.is_variable or "sparsity" in tensor.carried:
        return False
    if dtype == "int8":
        return index in _OTHER_WEIGHTS.get(node.op, ()) and tensor.data.size >= _FEWEST_FOR_INT8
    weights = OPS[node.op].weights if node.op in OPS else None
    if weights and index in (weights.input, weights.bias):
        # A bias is small, and its error is in every output.
        return index == weights.input
    return tensor.data.size >= _FEWEST_FOR_FP16


def _encoded(data: Array, dtype: str) -> Encoding:
    if dtype == "float16":
        return Encoding(dtype, values=data.astype(np.float16), dequantized=True)
    rounded = round_to_nearest(data.reshape(-1, data.shape[-1]), Grid(dtype, per_tensor=True))
    quantization = Quantization.per_tensor(rounded.scale.max())
    return Encoding(dtype, quantization, rounded.integers.reshape(data.shape), dequantized=True)
