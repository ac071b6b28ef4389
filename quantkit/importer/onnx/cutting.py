"""End an ONNX graph early, so that the nodes after that need no translation."""

from collections.abc import Sequence

import onnx
from onnx import helper

from quantkit.importer.onnx.loading import OnnxModel
from quantkit.importer.onnx.nodes import names_read, node_name
from quantkit.ir.names import joined_names
from quantkit.passes.cutting import unread_input_note
from quantkit.passes.named_results import unknown_name_error


def cut_onnx_at(source: OnnxModel, names: Sequence[str]) -> list[str]:
    """`names` are of values or of nodes. Returns notes."""
    graph, inputs = source.proto.graph, [info.name for info in source.inputs]
    outputs = dict.fromkeys(value for name in names for value in _values_named(graph, name))
    graph.ClearField("output")
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    needed = set(outputs)
    for index, node in reversed(list(enumerate(graph.node))):
        if needed.isdisjoint(node.output):
            del graph.node[index]
        else:
            needed |= names_read(node)
    for entries in (graph.input, graph.initializer):
        for index in reversed(range(len(entries))):
            if entries[index].name not in needed:
                del entries[index]
    source.weights = {name: data for name, data in source.weights.items() if name in needed}
    return [unread_input_note(name) for name in inputs if name not in needed]


def _values_named(graph: onnx.GraphProto, name: str) -> list[str]:
    """A node's one result is given the node's name. Several keep their own."""
    values = [value for node in graph.node for value in node.output if value]
    if name in values:
        return [name]
    nodes = {node_name(node): node for node in graph.node}
    # A fused layer goes by the names of all its nodes.
    parts = {name} if name in nodes else set(joined_names(name))
    if not parts <= nodes.keys():
        raise unknown_name_error(name, [*values, *nodes])
    node = [node for label, node in nodes.items() if label in parts][-1]
    read = {info.name for info in graph.output}.union(*map(names_read, graph.node))
    results = [value for value in node.output if value in read] or node.output[:1]
    if len(results) > 1:
        return results
    graph.node.append(helper.make_node("Identity", results, [name]))
    return [name]
