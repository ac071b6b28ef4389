"""Constants that float ops read through a DEQUANTIZE."""

import numpy as np

from quantkit import numerics
from quantkit.ir import Array, Node, Quantization
from quantkit.methods.rounding import Grid, round_to_nearest
from quantkit.ops import OPS
from quantkit.plan import Encoding, Plan
from quantkit.precision import FLOAT, FP16, WEIGHTS_INT8, Precision

# Below these sizes, a DEQUANTIZE and its scales take more room than they save.
_FEWEST_FOR_FP16 = 128
_FEWEST_FOR_INT8 = 1024
# The inputs that hold weights, for ops that have no row with weights in the op table.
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


def shrinkable_constants(node: Node, precision: Precision) -> dict[int, Array]:
    """The inputs that a float op reads from float16 under `fp16`, or else from int8."""
    weights = OPS[node.op].weights if node.op in OPS else None
    found = {}
    for index, tensor in enumerate(node.inputs):
        if not tensor or not tensor.is_float or tensor.data is None or tensor.is_variable:
            continue
        if precision != FP16:
            worth = (
                index in _OTHER_WEIGHTS.get(node.op, ()) and tensor.data.size >= _FEWEST_FOR_INT8
            )
        elif weights and index in (weights.input, weights.bias):
            # A bias is small, and its error is in every output.
            worth = index == weights.input
        else:
            worth = tensor.data.size >= _FEWEST_FOR_FP16
        if worth:
            found[index] = tensor.data
    return found


def fit_float16(node: Node) -> bool:
    return all(map(numerics.fits_float16, shrinkable_constants(node, FP16).values()))


def encode_float_constants(plan: Plan) -> None:
    """Follows the encoding of weights, so that an op can share a layer's DEQUANTIZE."""
    known = {
        (id(user.input(index).data), encoding.dtype): encoding
        for (user, index), encoding in plan.read.items()
        if encoding.dequantized and isinstance(user, Node)
    }
    for node, layer in plan.layers.items():
        if layer.precision in (FP16, WEIGHTS_INT8):
            for index, data in shrinkable_constants(node, layer.precision).items():
                key = id(data), layer.precision.weights
                plan.read[node, index] = known[key] = known.get(key) or _encoded(data, key[1])
    # An op with no reason to be exact shares what is stored anyway, and spares a float copy.
    stored = {identity: encoding for (identity, _), encoding in known.items()}
    for node, layer in plan.layers.items():
        if layer.precision == FLOAT and not layer.reason:
            for index, tensor in enumerate(node.inputs):
                if tensor and id(tensor.data) in stored:
                    plan.read[node, index] = stored[id(tensor.data)]


def _encoded(data: Array, dtype: str) -> Encoding:
    if dtype == "float16":
        return Encoding(dtype, values=data.astype(np.float16), dequantized=True)
    rounded = round_to_nearest(data.reshape(-1, data.shape[-1]), Grid(dtype, per_tensor=True))
    quantization = Quantization.per_tensor(rounded.scale.max())
    return Encoding(dtype, quantization, rounded.integers.reshape(data.shape), dequantized=True)
