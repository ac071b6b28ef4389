"""Float16 biases for float16 convolutions. LiteRT 1.1 to 1.3 misread any other."""

import numpy as np

from quantkit.execution import LITERT
from quantkit.exporter.releases.history import KNOWN
from quantkit.ir import Array, Node
from quantkit.plan import Encoding, Plan
from quantkit.targets.older import OlderTarget
from quantkit.targets.target import Target

_WEIGHTS, _BIAS = 1, 2
_FIRST_TO_READ_FLOAT32 = KNOWN["litert-1.4"]


def halve_convolution_biases(plan: Plan, target: Target) -> None:
    """Where the target needs it, or else if it costs nothing. To halve only some gains nothing."""
    if target.runtime != LITERT:
        return
    operands = {
        node: (weights, bias.data)
        for node in plan.layers
        if node.op in ("CONV_2D", "DEPTHWISE_CONV_2D") and _has_half_weights(plan, node)
        if (weights := node.input(_WEIGHTS).data) is not None
        if (bias := node.optional_input(_BIAS)) and bias.data is not None
    }
    needed = isinstance(target, OlderTarget) and target.oldest < _FIRST_TO_READ_FLOAT32
    # On inputs of about unit size, such a bias errs less than the weights already do.
    if needed or all(_noise(bias) <= _noise(weights) / 2 for weights, bias in operands.values()):
        for node, (_, values) in operands.items():
            plan.read[node, _BIAS] = Encoding("float16", values=values.astype(np.float16))
            plan.dequantized.add((node, _BIAS))


def _has_half_weights(plan: Plan, node: Node) -> bool:
    encoding = plan.read.get((node, _WEIGHTS))
    return encoding is not None and encoding.dtype == "float16"


def _noise(values: Array) -> float:
    with np.errstate(over="ignore"):
        return float(np.square(values - values.astype(np.float16)).sum())
