"""Write a global average pool as MEAN.

The integer pool keeps its input's scale, though averages span a small part of that range. MEAN
gives its output a scale of its own.
"""

from dataclasses import replace

import numpy as np

from quantkit.ir import Node
from quantkit.planner.choices import POOL_AS_MEAN
from quantkit.planner.draft import Draft


def pools_to_means(draft: Draft) -> None:
    for graph in draft.model.graphs:
        for node in [n for n in graph.nodes if _is_global_pool(n)]:
            layer = draft.layers.get(node)
            if layer is None or layer.precision.activations != "int8":
                continue
            nodes = _as_mean(draft, node)
            if not any(draft.request.target.refusal(new, layer.precision) for new in nodes):
                draft.replace_node(node, nodes, replace(layer, methods=[POOL_AS_MEAN]))


def _is_global_pool(node: Node) -> bool:
    if node.op != "AVERAGE_POOL_2D" or node.activation != "NONE":
        return False
    source, result = node.input(0).shape, node.outputs[0].shape
    known = source is not None and -1 not in source[1:]
    return known and (result or ())[1:3] == (1, 1) and node.options.get("padding") == "VALID"


def _as_mean(draft: Draft, pool: Node) -> list[Node]:
    source, output = pool.input(0), pool.outputs[0]
    assert source.shape is not None
    window = (source.shape[0], pool.options["filter_height"], pool.options["filter_width"])
    nodes = []
    if source.shape[:3] != window:
        # The window stops short of the edge.
        size = (*window, source.shape[3])
        bounds = [draft.constant(output, values, np.int32) for values in ((0, 0, 0, 0), size)]
        cropped = draft.like(source, "window", shape=size)
        draft.observed[cropped.name] = draft.observed[source.name]
        nodes.append(Node("SLICE", [source, *bounds], [cropped]))
        source = cropped
    axes = draft.constant(output, (1, 2), np.int32)
    return [*nodes, Node("MEAN", [source, axes], [output], {"keep_dims": True})]
