"""Give a frozen GraphDef a signature, which makes it a SavedModel."""

from itertools import chain
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import saved_model_pb2

from quantkit.errors import QuantkitError
from quantkit.importer.lowering.graph_def import ancestors, node_lists, node_name, refuse_host_ops

_VARIABLES = frozenset({"VarHandleOp", "Variable", "VariableV2"})
# Exporters leave these behind unread.
_NEVER_OUTPUTS = ("Const", "Placeholder", "Summary")


def save_frozen_graph(path: Path, folder: Path) -> None:
    """The inputs are its placeholders, and the outputs the results of ops that nothing reads."""
    graph_def = _parse(path)
    refuse_host_ops(chain(*node_lists(graph_def)), path)
    with tf.Graph().as_default() as graph:
        tf.graph_util.import_graph_def(graph_def, name="")
    read = {node_name(name) for node in graph_def.node for name in node.input}
    ends = (op for op in graph.get_operations() if op.name not in read)
    results = [tensor for op in ends if not _is_left_over(op) for tensor in _results(op)]
    outputs = [tensor for tensor in results if _inputs_of(graph_def, [tensor])]
    if not outputs:
        raise QuantkitError(
            f"{path} has no result that depends on a placeholder. Freeze the model again, and "
            "name its output nodes."
        )
    saved = saved_model_pb2.SavedModel(saved_model_schema_version=1)
    meta = saved.meta_graphs.add(graph_def=graph.as_graph_def())
    meta.meta_info_def.tags.append("serve")
    needed = {node.name for node in ancestors(graph_def, [tensor.name for tensor in outputs])}
    nodes = [node for node in meta.graph_def.node if node.name in needed]
    del meta.graph_def.node[:]
    meta.graph_def.node.extend(nodes)
    if variable := next((node for node in nodes if node.op in _VARIABLES), None):
        raise QuantkitError(
            f"{path} is not frozen: it reads the variable {variable.name!r}, whose value is not in "
            "the file. Freeze it with its checkpoint, or give a SavedModel folder."
        )
    inputs = [graph.get_tensor_by_name(f"{name}:0") for name in _inputs_of(graph_def, outputs)]
    signature = meta.signature_def["serving_default"]
    for side, tensors in ((signature.inputs, inputs), (signature.outputs, outputs)):
        for tensor in tensors:
            info = side[tensor.name.removesuffix(":0").replace(":", "_")]
            info.name, info.dtype = tensor.name, tensor.dtype.as_datatype_enum
            info.tensor_shape.CopyFrom(tensor.shape.as_proto())
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString())


def _parse(path: Path) -> Any:
    graph_def = tf.compat.v1.GraphDef()
    try:
        if path.suffix.lower() == ".pbtxt":
            text_format.Parse(path.read_text("utf-8"), graph_def)
        else:
            graph_def.ParseFromString(path.read_bytes())
    except (DecodeError, text_format.ParseError, UnicodeError):
        graph_def.Clear()
    if not graph_def.node:
        raise QuantkitError(
            f"{path} is truncated or corrupt, or is not a frozen TensorFlow graph. Export or copy "
            "it again. A SavedModel is given as its folder, and an ONNX file must end in .onnx."
        )
    for node in graph_def.node:
        # Where it ran, and beside which variable, is of no use now.
        node.device = ""
        node.attr.pop("_class", None)
        if node.op == "PlaceholderWithDefault":
            _take_default(node)
    return graph_def


def _take_default(node: Any) -> None:
    """Such a placeholder is a switch for training, as dropout's rate is."""
    node.op = "Identity"
    node.attr["T"].CopyFrom(node.attr.pop("dtype"))
    node.attr.pop("shape", None)


def _is_left_over(op: Any) -> bool:
    return any(word in op.type for word in _NEVER_OUTPUTS)


def _results(op: Any) -> list[Any]:
    """A batch norm's other outputs are for training."""
    return list(op.outputs[:1] if op.type.startswith("FusedBatchNorm") else op.outputs)


def _inputs_of(graph_def: Any, tensors: list[Any]) -> list[str]:
    nodes = ancestors(graph_def, [tensor.name for tensor in tensors])
    return [node.name for node in nodes if node.op == "Placeholder"]
