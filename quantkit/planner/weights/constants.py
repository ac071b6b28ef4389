"""Constants that float ops read through a DEQUANTIZE."""

import numpy as np

from quantkit import numerics
from quantkit.ir import Array, Node, Quantization, Use, tensor_at
from quantkit.ir.parameters import Parameters
from quantkit.mathematics.rounding import Grid, round_to_nearest
from quantkit.ops import OTHER_WEIGHTS, WEIGHTS
from quantkit.plan import Encoding, Plan
from quantkit.precision import FLOAT, FP16, WEIGHTS_INT8, Precision, WeightFormat

# Below these sizes, a DEQUANTIZE and its scales take more room than they save.
_FEWEST_FOR_FP16 = 128
_FEWEST_FOR_INT8 = 1024


def shrinkable_constants(node: Node, precision: Precision) -> dict[int, Array]:
    """The inputs that a float op reads from float16 under `fp16`, or else from int8."""
    weights = WEIGHTS.get(node.op)
    found = {}
    for index, tensor in enumerate(node.inputs):
        if not tensor or not tensor.is_float or tensor.data is None or tensor.is_variable:
            continue
        if precision != FP16:
            worth = (
                not weights
                and index in OTHER_WEIGHTS.get(node.op, ())
                and tensor.data.size >= _FEWEST_FOR_INT8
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


def encode_float_constants(plan: Plan, parameters: Parameters) -> None:
    """Follows the encoding of weights, so that an op can share a layer's DEQUANTIZE."""
    known = {
        (parameters.of(tensor_at(use)), encoding.dtype): encoding
        for use, encoding in plan.read.items()
        if use in plan.dequantized
    }
    reads: dict[Use, Encoding] = {}
    for node, layer in plan.layers.items():
        if layer.precision in (FP16, WEIGHTS_INT8):
            for index, data in shrinkable_constants(node, layer.precision).items():
                key = parameters.of(node.input(index)), layer.precision.weights.dtype
                known[key] = known.get(key) or _encoded(data, layer.precision.weights)
                reads[node, index] = known[key]
    # An op with no reason to be exact shares what is stored anyway, and spares a float copy.
    for (parameter, _), encoding in known.items():
        for user, index in parameter.uses:
            account = plan.layers.get(user) if isinstance(user, Node) else None
            if account and account.precision == FLOAT and not account.reason:
                reads[user, index] = encoding
    plan.read |= reads
    plan.dequantized.update(reads)


def _encoded(data: Array, stored: WeightFormat) -> Encoding:
    if not stored.integer:
        return Encoding(stored.dtype, values=data.astype(np.float16))
    rounded = round_to_nearest(data.reshape(-1, data.shape[-1]), Grid(stored.with_one_scale()))
    quantization = Quantization.per_tensor(rounded.scale.max())
    return Encoding(stored.dtype, quantization, rounded.integers.reshape(data.shape))
