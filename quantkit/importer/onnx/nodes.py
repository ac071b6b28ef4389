"""Walk an ONNX graph's nodes, and the bodies that they hold."""

from collections.abc import Iterator

import onnx


def node_name(node: onnx.NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for inner in subgraphs(node):
            yield from all_nodes(inner)


def names_read(node: onnx.NodeProto) -> set[str]:
    """With what its bodies take from around them."""
    nodes = [node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph))]
    returned = (info.name for each in nodes for graph in subgraphs(each) for info in graph.output)
    return {*returned, *(name for each in nodes for name in each.input)} - {""}
