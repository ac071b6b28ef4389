"""What the onnx package knows of an op: its definition in simpler ops, and its value."""

import warnings
from typing import Any

import numpy as np
import onnx
from onnx import helper

from quantkit.importer.onnx.nodes import all_nodes, subgraphs
from quantkit.importer.onnx.ops.table import OnnxCall
from quantkit.importer.values.sizes import Symbolic
from quantkit.importer.values.value import Unsupported, Value, check_foldable, known

_NEVER_FOLDED = ("Random", "Bernoulli", "Multinomial", "Dropout", "ImageDecoder")


def definition(call: OnnxCall) -> onnx.FunctionProto:
    """The op's function body, with this node's attributes and missing inputs filled in."""
    schema: Any = call.schema  # Its stubs leave out the functions.
    body = onnx.FunctionProto()
    if versions := schema.context_dependent_function_opset_versions:
        types = [_type_of(x).SerializeToString() for x in call.inputs]
        arguments = _nearest(versions, call.opset), call.node.SerializeToString(), types
        try:
            body.ParseFromString(
                schema.get_context_dependent_function_with_opset_version(*arguments)
            )
        except (RuntimeError, ValueError) as error:
            raise Unsupported(f"onnx cannot expand it into simpler ops: {error}") from error
    elif versions := schema.function_opset_versions:
        body.ParseFromString(schema.get_function_with_opset_version(_nearest(versions, call.opset)))
    if not body.node:
        raise Unsupported("onnx cannot expand it into simpler ops for these inputs")
    given = {name: a.default_value for name, a in schema.attributes.items() if a.default_value.type}
    given |= {attribute.name: attribute for attribute in call.node.attribute}
    absent = {name for index, name in enumerate(body.input) if call.optional(index) is None}
    for inner in all_nodes(body):
        inner.input[:] = ["" if name in absent else name for name in inner.input]
        _bind_attributes(inner, given)
    return body


def _nearest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _bind_attributes(node: onnx.NodeProto, given: dict[str, onnx.AttributeProto]) -> None:
    for index, attribute in reversed(list(enumerate(node.attribute))):
        name, reference = attribute.name, attribute.ref_attr_name
        if reference in given:
            attribute.CopyFrom(given[reference])
            attribute.name = name
        elif reference:
            del node.attribute[index]


def _type_of(x: Value | None) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    shape = [None if isinstance(size, Symbolic) else int(size) for size in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), shape)


def evaluate(call: OnnxCall) -> list[Value] | None:
    """Fold a node whose inputs are all constants, if onnx's reference implementation can."""
    node = call.node
    feed = {name: x.data for name, x in zip(node.input, call.inputs, strict=True) if x is not None}
    constant = feed and all(x.is_constant for x in call.operands)
    if not constant or subgraphs(node) or node.op_type.startswith(_NEVER_FOLDED):
        return None
    _check_output_sizes(call)
    from onnx.reference import ReferenceEvaluator  # Slow to import, and most models never need it.

    names = [f"output {index}" for index in range(len(node.output))]
    named = helper.make_node(node.op_type, node.input, names)
    named.attribute.extend(node.attribute)
    inputs, outputs = ([onnx.ValueInfoProto(name=n) for n in group] for group in (feed, names))
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = helper.make_graph([named], "fold", inputs, outputs)
            results = ReferenceEvaluator(graph, opsets={"": call.opset}).run(None, feed)
    except Exception:  # It raises all kinds. The node is then translated or refused as usual.
        return None
    arrays = [result for result in results if isinstance(result, np.ndarray | np.generic)]
    return [known(array) for array in arrays] if len(arrays) == len(names) else None


def _check_output_sizes(call: OnnxCall) -> None:
    given = {name: x for name, x in zip(call.node.input, call.inputs, strict=True) if x is not None}
    types = {name: _type_of(x) for name, x in given.items()}
    small = {
        name: onnx.numpy_helper.from_array(x.data)
        for name, x in given.items()
        if x.data is not None and x.data.size <= 64
    }
    try:
        inferred = onnx.shape_inference.infer_node_outputs(call.schema, call.node, types, small)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return
    for kind in inferred.values():
        check_foldable([dim.dim_value for dim in kind.tensor_type.shape.dim])
