"""Compute in float32 what a SavedModel computes in float16 or bfloat16, which TFLite cannot."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
from tensorflow.core.framework import types_pb2

from quantkit.importer.lowering.graph_def import ancestors, called_functions

_HALF = (types_pb2.DT_HALF, types_pb2.DT_BFLOAT16)
# A stored variable keeps its type, so what these give is cast. By op, the name of its output.
_READS = {"ReadVariableOp": "value", "ResourceGather": "output", "VariableV2": "ref"}
_KEEP_TYPES = frozenset({*_READS, "Bitcast", "VarHandleOp"})
_ONLY_MOVE = frozenset(
    {"Cast", "ConcatV2", "Identity", "Reshape", "Shape", "StridedSlice", "Transpose"}
)


def _computes_in_half(nodes: Iterable[Any]) -> bool:
    """A model that only stores or moves such values runs as it is. Ops name their type `T`."""
    typed = (node for node in nodes if "T" in node.attr and node.op not in _ONLY_MOVE | _KEEP_TYPES)
    return any(node.attr["T"].type in _HALF for node in typed)


def widen(graph: Any, keys: Iterable[str]) -> bool:
    """Edit the part of a MetaGraphDef that these signatures run. Returns whether it needed that."""
    signatures = [graph.signature_def[key] for key in keys]
    outputs = [info.name for signature in signatures for info in signature.outputs.values()]
    nodes = ancestors(graph.graph_def, outputs)
    functions = list(called_functions(graph.graph_def, nodes))
    if not _computes_in_half(chain(nodes, *(function.node_def for function in functions))):
        return False
    ports = [x for s in signatures for x in (*s.inputs.values(), *s.outputs.values())]
    for info in ports:
        info.dtype = _widened(info.dtype)
    for function in functions:
        for argument in (*function.signature.input_arg, *function.signature.output_arg):
            argument.type = _widened(argument.type)
        renamed = _widen_nodes(list(function.node_def), function.node_def, in_function=True)
        for name, returned in list(function.ret.items()):
            function.ret[name] = renamed.get(returned, returned)
    # With the inputs that nothing reads.
    nodes = ancestors(graph.graph_def, [info.name for info in ports])
    _widen_nodes(nodes, graph.graph_def.node, in_function=False)
    return True


def _widen_nodes(nodes: list[Any], holder: Any, in_function: bool) -> dict[str, str]:
    """Returns the cast that now stands for each read of a 16-bit variable."""
    casts = {}
    for node in nodes:
        if node.op not in _KEEP_TYPES:
            node.ClearField("experimental_type")
            for value in node.attr.values():
                _widen_attribute(value)
        elif node.op in _READS and node.attr["dtype"].type in _HALF:
            read = f"{node.name}:{_READS[node.op]}:0" if in_function else node.name
            cast = holder.add(name=f"{node.name}/quantkit_float32", op="Cast", input=[read])
            cast.attr["SrcT"].type = node.attr["dtype"].type
            cast.attr["DstT"].type = types_pb2.DT_FLOAT
            casts[read] = f"{cast.name}:y:0" if in_function else cast.name
    for node in nodes:
        node.input[:] = [casts.get(name, name) for name in node.input]
    return casts


def _widen_attribute(value: Any) -> None:
    match value.WhichOneof("value"):
        case "type":
            value.type = _widened(value.type)
        case "list":
            value.list.type[:] = [_widened(code) for code in value.list.type]
        case "tensor" if value.tensor.dtype in _HALF:
            _widen_tensor(value.tensor)


def _widen_tensor(tensor: Any) -> None:
    """Its bits are in one of two fields. In `half_val`, the last value stands for all the rest."""
    packed = np.frombuffer(tensor.tensor_content, "<u2")
    bits = packed if packed.size else np.array(tensor.half_val, np.uint16)
    if tensor.dtype == types_pb2.DT_HALF:
        values = bits.view(np.float16).astype("<f4")
    else:
        values = (bits.astype("<u4") << 16).view("<f4")
    tensor.dtype = types_pb2.DT_FLOAT
    tensor.ClearField("half_val")
    if packed.size:
        tensor.tensor_content = values.tobytes()
    else:
        tensor.float_val.extend(values.tolist())


def _widened(code: int) -> int:
    return int(types_pb2.DT_FLOAT if code in _HALF else code)
