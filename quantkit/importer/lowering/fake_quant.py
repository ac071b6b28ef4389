"""Keep TensorFlow's converter from lowering the ops that simulate quantization.

It drops a narrow range, takes QuantizeAndDequantize for FakeQuant, and folds it away on weights.
With a marker on its range, such an op comes out whole, as a Flex op.
"""

from typing import Any

from quantkit.importer.lowering.graph_def import node_lists
from quantkit.importer.lowering.job import MARKER

_FLOAT = 1
# Those whose range is in attributes: the op that takes it as inputs, and each end with its default.
_WITH_INPUTS = {
    "FakeQuantWithMinMaxArgs": ("FakeQuantWithMinMaxVars", {"min": -6.0, "max": 6.0}),
    "QuantizeAndDequantize": ("QuantizeAndDequantizeV2", {"input_min": 0.0, "input_max": 0.0}),
}


def hide_ranges(graph_def: Any) -> None:
    for nodes in node_lists(graph_def):
        in_function = nodes is not graph_def.node
        for node in list(nodes):
            if node.op in _WITH_INPUTS:
                _range_as_inputs(node, nodes, in_function)
            if node.op.startswith(("FakeQuant", "QuantizeAndDequantize")):
                marker = nodes.add(name=f"quantkit_range_{len(nodes)}", op=MARKER)
                marker.input.append(node.input[1])
                marker.attr["T"].type = node.attr["T"].type if "T" in node.attr else _FLOAT
                node.input[1] = marker.name + (":y:0" if in_function else ":0")


def _range_as_inputs(node: Any, nodes: Any, in_function: bool) -> None:
    node.op, ends = _WITH_INPUTS[node.op]
    for position, (name, default) in enumerate(ends.items(), 1):
        constant = nodes.add(name=f"quantkit_end_{len(nodes)}", op="Const")
        value = constant.attr["value"].tensor
        value.dtype = constant.attr["dtype"].type = _FLOAT
        value.tensor_shape.SetInParent()
        value.float_val.append(node.attr[name].f if name in node.attr else default)
        node.attr.pop(name, None)
        node.input.insert(position, constant.name + (":output:0" if in_function else ":0"))
