"""Work around a fault of TensorFlow's converter that drops the ReLU from `relu(a @ b)`.

Where `b` is computed, it fuses the ReLU into a FULLY_CONNECTED and then turns that into a
BATCH_MATMUL, which has no activation. Only the name still tells of the ReLU. So the model is
converted again, with a marker between the two that nothing can be fused across.
"""

from collections.abc import Iterator, Set
from typing import Any

from quantkit.importer.lowering.graph_def import node_lists
from quantkit.importer.lowering.job import MARKER
from quantkit.importer.tflite import read_tflite
from quantkit.ir.names import joined_names

_FUSED_AS_ACTIVATION = frozenset({"Relu", "Relu6", "Maximum", "Minimum", "ClipByValue"})


def fused_into_matmuls(content: bytes) -> set[str]:
    """The source names that may have gone into a BATCH_MATMUL of this lowered model."""
    products = (node for node in read_tflite(content).nodes() if node.op == "BATCH_MATMUL")
    parts = (part for node in products for part in joined_names(node.name))
    return {name for part in parts for name in _spellings(part)}


def _spellings(lowered: str) -> Iterator[str]:
    """The converter may put scopes before a name, and a number after it."""
    steps = lowered.split("/")
    for first in range(len(steps)):
        name = "/".join(steps[first:])
        yield name
        while name[-1:].isdigit():
            yield (name := name[:-1])


def activations_named(graph_def: Any, names: Set[str]) -> list[tuple[Any, Any]]:
    """Each with the list of nodes that holds it."""
    return [
        (node, nodes)
        for nodes in node_lists(graph_def)
        for node in nodes
        if node.op in _FUSED_AS_ACTIVATION and node.name in names
    ]


def keep_apart(graph_def: Any, names: Set[str]) -> None:
    for node, nodes in activations_named(graph_def, names):
        for position, operand in enumerate(node.input):
            if operand.startswith("^"):
                continue
            marker = nodes.add(name=f"quantkit_apart_{len(nodes)}", op=MARKER, input=[operand])
            marker.attr["T"].CopyFrom(node.attr["T"])
            # Inside a function, a reference also names the op's output.
            node.input[position] = marker.name + (":0" if nodes is graph_def.node else ":y:0")
