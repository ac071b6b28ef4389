"""Write a global average pool as MEAN.

The integer pool keeps its input's scale, though averages span a small part of that range. MEAN
gives its output a scale of its own.
"""

from dataclasses import replace

import numpy as np

from quantkit.ir import Node
from quantkit.methods.method import Method, is_static
from quantkit.working.copy import WorkingCopy


def _pools_to_means(work: WorkingCopy) -> None:
    for node in list(filter(_is_global_pool, work.model.nodes())):
        layer = work.layers.get(node)
        if layer is None or layer.precision.activations != "int8":
            continue
        nodes = _as_mean(work, node)
        refusals = (work.request.target.refusal(new, layer.precision) for new in nodes)
        if refusal := next(filter(None, refusals), None):
            work.step_aside(POOL_AS_MEAN.name, [node], refusal)
        else:
            work.replace_node(node, nodes, replace(layer, methods=[POOL_AS_MEAN.name]))


def _is_global_pool(node: Node) -> bool:
    if node.op != "AVERAGE_POOL_2D" or node.activation != "NONE":
        return False
    source, result = node.input(0).shape, node.outputs[0].shape
    known = source is not None and -1 not in source[1:]
    return known and (result or ())[1:3] == (1, 1) and node.options.get("padding") == "VALID"


def _as_mean(work: WorkingCopy, pool: Node) -> list[Node]:
    source, output = pool.input(0), pool.outputs[0]
    assert source.shape is not None
    window = (source.shape[0], pool.options["filter_height"], pool.options["filter_width"])
    nodes = []
    if source.shape[:3] != window:
        # The window stops short of the edge.
        size = (*window, source.shape[3])
        bounds = [work.constant(output, values, np.int32) for values in ((0, 0, 0, 0), size)]
        cropped = work.like(source, "window", shape=size)
        work.observed[cropped.name] = work.observed[source.name]
        nodes.append(Node("SLICE", [source, *bounds], [cropped]))
        source = cropped
    axes = work.constant(output, (1, 2), np.int32)
    return [*nodes, Node("MEAN", [source, axes], [output], {"keep_dims": True})]


POOL_AS_MEAN: Method = Method(
    "pool-as-mean",
    applies=is_static,
    safe_untried=lambda precision: precision.static,
    rescale=_pools_to_means,
)
