"""A digest of what a model computes."""

import hashlib
import json
from typing import Any

import numpy as np

from quantkit.ir import Array, Graph, Model, Node, Tensor
from quantkit.ir.pins import only_rounds


def fingerprint(model: Model) -> str:
    """Covers ops, options, names and weights; not the batch size, which some targets fix."""
    numbers = {graph: number for number, graph in enumerate(model.graphs)}
    signatures = [
        [s.key, s.inputs, s.outputs, [(t.shape or ())[1:] for t in s.graph.inputs]]
        for s in model.signatures
    ]
    graphs = [
        [
            [_tensor(tensor) for tensor in (*graph.inputs, *graph.outputs)],
            [_node(node, numbers) for node in graph.nodes],
        ]
        for graph in numbers
    ]
    text = json.dumps([signatures, graphs], sort_keys=True, default=_plain)
    return hashlib.sha256(text.encode()).hexdigest()


def _node(node: Node, numbers: dict[Graph, int]) -> list[Any]:
    return [
        [node.op, node.options, node.custom_code, node.carried.get("custom_options")],
        [tensor and _tensor(tensor) for tensor in (*node.inputs, *node.outputs)],
        [numbers[graph] for graph in node.subgraphs],
    ]


def _tensor(tensor: Tensor) -> list[Any]:
    if tensor.quantization and only_rounds(tensor):
        return [
            tensor.name,
            tensor.dtype,
            tensor.quantization.scale,
            tensor.quantization.zero_point,
        ]
    if tensor.data is None:
        return [tensor.name, tensor.dtype]
    return [tensor.dtype, tensor.shape, array_digest(tensor.data)]


def array_digest(data: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data).hexdigest()


def _plain(value: Any) -> Any:
    return value.decode("latin-1") if isinstance(value, bytes) else value.tolist()
