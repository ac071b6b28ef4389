"""Where table-coded weights pay on TFLite Micro, and how many bytes they take."""

import math

from quantkit.ir import Node
from quantkit.ir.tables import HEADER_BYTES
from quantkit.ops import WEIGHTS
from quantkit.precision import WeightFormat

# In the file: the op, its two more tensors, and their buffers' alignment.
_BYTES_OF_THE_OP = 190
# A channel gets a table of its own if that adds at most so many bits to each of its weights.
_MOST_BITS_FOR_A_TABLE = 0.25


def shares_a_table(node: Node, form: WeightFormat) -> bool:
    weights, channels = _counts(node)
    return channels * (8 << form.bits) > _MOST_BITS_FOR_A_TABLE * weights


def bytes_beside_indices(node: Node, form: WeightFormat) -> int:
    tables = 1 if form.one_table else _counts(node)[1]
    return _BYTES_OF_THE_OP + HEADER_BYTES + (tables << form.bits)


def _counts(node: Node) -> tuple[int, int]:
    """Of the layer's weights, and of its output channels."""
    shape = node.input(WEIGHTS[node.op].input).allocated_shape
    return math.prod(shape), shape[WEIGHTS[node.op].axis]
