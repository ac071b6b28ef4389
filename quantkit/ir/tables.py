"""int8 weights that a file holds as indices into tables, for TFLite Micro's decode op.

The op reads two constants: the indices, packed from the high bit down, and a header that the tables
follow. It has a table for each scale of its output, `stride` values apart.
"""

import math
from dataclasses import replace

import numpy as np

from quantkit.ir.graph import Node
from quantkit.ir.model import Model
from quantkit.ir.tensor import Array, Tensor

DECODE = "TFLM_DECODE"
HEADER_BYTES = 16
MOST_INDEX_BITS = 7
# By position in the header: the coding, where 0 is a table, and its two versions.
_TABLE_CODING = {0: 0, 1: 1, 4: 1}
_BITS, _STRIDE = 5, 6


def operands_for(weights: Tensor) -> tuple[Array, Array] | None:
    """The op's two inputs, as bytes. None if the weights take too many values for a table."""
    assert weights.data is not None
    by_channel = np.moveaxis(weights.data, _channel_axis(weights), 0)
    rows = by_channel.reshape(_channel_count(weights), -1)
    if len(np.unique(rows)) <= 1 << weights.index_bits:
        rows = rows.reshape(1, -1)
    tables, indices = zip(*(np.unique(row, return_inverse=True) for row in rows), strict=True)
    length = max(map(len, tables))
    bits = max(weights.index_bits, (length - 1).bit_length())
    if bits > MOST_INDEX_BITS:
        return None
    header = np.zeros(HEADER_BYTES, np.uint8)
    header[list(_TABLE_CODING)] = list(_TABLE_CODING.values())
    # With a stride of 0, every channel reads the first table.
    header[[_BITS, _STRIDE]] = bits, length if len(tables) > 1 else 0
    padded = (np.pad(table, (0, length - len(table))).view(np.uint8) for table in tables)
    places = np.array(indices, np.uint8).reshape(by_channel.shape)
    in_order = np.moveaxis(places, 0, _channel_axis(weights))
    digits = np.unpackbits(in_order.reshape(-1, 1), axis=1)[:, -bits:]
    return np.packbits(digits), np.concatenate([header, *padded])


def has_decode_ops(model: Model) -> bool:
    return any(node.custom_code == DECODE for node in model.nodes())


def with_tables_looked_up(model: Model) -> Model:
    """With constants in place of the decode ops, so that any runtime and any reader can take it.

    An op that holds another coding, or that is malformed, stays.
    """
    if not has_decode_ops(model):
        return model
    model, known = model.copy(), dict[tuple[int, int, tuple[int, ...]], Array]()
    for graph in model.graphs:
        for node in [node for node in graph.nodes if node.custom_code == DECODE]:
            if constants := _constants_of(node):
                for (output, constant), at in zip(constants.items(), _addresses(node), strict=True):
                    # Weights that the file stores once are one array.
                    assert constant.data is not None
                    constant.data = known.setdefault((*at, output.allocated_shape), constant.data)
                graph.replace_uses(constants)
                graph.nodes = [other for other in graph.nodes if other is not node]
    return model


def _addresses(node: Node) -> list[tuple[int, int]]:
    starts = [tensor.data.ctypes.data for tensor in node.operands if tensor.data is not None]
    return list(zip(starts[::2], starts[1::2], strict=True))


def _constants_of(node: Node) -> dict[Tensor, Tensor]:
    """For each of the op's outputs, or else for none."""
    given = [t.data.reshape(-1).view(np.uint8) for t in node.operands if t.data is not None]
    if not len(given) == len(node.inputs) == 2 * len(node.outputs):
        return {}
    found = {}
    for output, packed, tables in zip(node.outputs, given[::2], given[1::2], strict=True):
        if (constant := _looked_up(output, packed, tables)) is None:
            return {}
        found[output] = constant
    return found


def _looked_up(output: Tensor, packed: Array, tables: Array) -> Tensor | None:
    if output.dtype != "int8" or tables.size <= HEADER_BYTES:
        return None
    shape, bits = output.allocated_shape, int(tables[_BITS]) & MOST_INDEX_BITS
    count, is_table = math.prod(shape), all(tables[at] == x for at, x in _TABLE_CODING.items())
    if not (is_table and shape and 0 < count * bits <= 8 * packed.size):
        return None
    digits = np.unpackbits(packed, count=count * bits).reshape(*shape, bits)
    indices = np.packbits(digits, axis=-1)[..., 0] >> 8 - bits
    starts = HEADER_BYTES + int(tables[_STRIDE]) * np.arange(_channel_count(output))
    places = indices + starts.reshape(-1, *[1] * (len(shape) - 1 - _channel_axis(output)))
    if places.max() >= tables.size:
        return None
    return replace(output, shape=shape, data=tables.view(np.int8)[places], index_bits=bits)


def _channel_count(tensor: Tensor) -> int:
    return tensor.quantization.scale.size if tensor.quantization else 1


def _channel_axis(tensor: Tensor) -> int:
    return tensor.quantization.axis if tensor.quantization and _channel_count(tensor) > 1 else 0
