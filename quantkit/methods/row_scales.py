"""Keep an embedding table in 8 bits, though the ops that read its rows were widened to int16.

An integer GATHER has one scale, and in int16 its table is twice as large. So each row is stored
over a scale of its own, which a second GATHER looks up.
"""

import math
from dataclasses import replace

import numpy as np

from quantkit.ir import Node
from quantkit.methods.method import Method
from quantkit.ops import gathers_rows
from quantkit.precision import INT8, INT16X8
from quantkit.working.copy import WorkingCopy
from quantkit.working.observed import Observed

# A smaller table saves less than the two ops cost.
_FEWEST_VALUES = 4096
_STEPS = 255


def _wide_lookups(work: WorkingCopy) -> list[Node]:
    return [
        node
        for node, layer in work.layers.items()
        if gathers_rows(node)
        and layer.precision.static
        and node.name in work.wide
        and work.request.precision != work.request.wide == INT16X8
        and not work.rule(node).origin
        and node.outputs[0].shape
        and math.prod(node.input(0).allocated_shape) >= _FEWEST_VALUES
    ]


def _scale_rows(work: WorkingCopy) -> None:
    for node in _wide_lookups(work):
        (table, ids), output = node.operands, node.outputs[0]
        assert table.data is not None and output.shape
        reach = np.abs(table.data).max(1, keepdims=True)
        step = (reach.max() or 1) / _STEPS
        # The scales are rounded first, so that int8 holds them exactly.
        scales = np.clip(np.ceil(reach / step), 1, _STEPS) * step
        results = (
            work.like(output, "rows"),
            work.like(output, "scales", shape=(*output.shape[:-1], 1)),
        )
        lookups = []
        for values, result in zip((table.data / scales, scales), results, strict=True):
            lookups.append(
                Node("GATHER", [work.constant(result, values), ids], [result], node.options)
            )
            work.observed[result.name] = Observed.of_constant(values)
        layer = replace(work.layers[node], precision=INT16X8, methods=[ROW_SCALES.name])
        work.replace_node(node, [*lookups, Node("MUL", results, [output])], layer)
        work.add_layers(lookups, replace(layer, precision=INT8, reason=""))


ROW_SCALES: Method = Method(
    "row-scales",
    applies=lambda work: bool(_wide_lookups(work)),
    with_wide_types=True,
    rescale=_scale_rows,
)
