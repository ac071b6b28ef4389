"""Translate ONNX graphs node by node, and gather every reason why some cannot be."""

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property, partial
from typing import TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from quantkit.errors import QuantkitError
from quantkit.escaping import printable
from quantkit.importer.onnx import ops
from quantkit.importer.onnx.loading import DEFAULT_DOMAINS, OnnxModel, opset_of
from quantkit.importer.onnx.nodes import names_read, node_name
from quantkit.importer.onnx.ops.contributed import CONTRIBUTED
from quantkit.importer.onnx.ops.quantization import PACKED_TYPES
from quantkit.importer.onnx.ops.table import OnnxCall, tensor_type
from quantkit.importer.onnx.translation import functions
from quantkit.importer.values.scope import current
from quantkit.importer.values.sizes import unknown
from quantkit.importer.values.value import Unsupported, Value, known
from quantkit.ir import Array
from quantkit.lists import first_names

# None stands for the output of a refused node, when not even its shape is known.
Environment: TypeAlias = ChainMap[str, Value | Array | None]
_QUANTIZED = (
    "the model is already quantized, with ops that compute on integers; "
    "give the float model, or one in QDQ format"
)
_QUANTIZED_OPS = ("Quantize", "Dequantize", "QLinear", "QGemm", "QAttention", "Integer", "NBits")
_QDQ_OPS = ("QuantizeLinear", "DequantizeLinear")
_NAMES_SHOWN = 3


class _Blocked(Exception):
    """An input is missing because of a refusal that has been recorded."""


class Walker:
    def __init__(self, model: OnnxModel) -> None:
        self._model = model
        self._refusals: defaultdict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        self.environment: Environment = ChainMap(dict(model.weights))

    def run(self, inputs: dict[str, Value]) -> list[Value]:
        """Translate the main graph into the current scope."""
        self.environment.update(inputs)
        outputs = []
        try:
            outputs = self._graph(self._model.proto.graph, self.environment)
        except _Blocked:
            pass
        except Unsupported as error:
            self._refusals["output", str(error)][self._model.proto.graph.name] = None
        if self._refusals:
            raise QuantkitError(self._message())
        return outputs

    def _graph(self, graph: onnx.GraphProto, environment: Environment) -> list[Value]:
        if graph.sparse_initializer:
            raise Unsupported("sparse initializers are not supported")
        environment.update({t.name: numpy_helper.to_array(t) for t in graph.initializer})
        names = [info.name for info in graph.output]
        for node in _needed(graph.node, names):
            self._node(node, environment)
        return [_look_up(environment, name) for name in names]

    def _subgraph(
        self, environment: Environment, graph: onnx.GraphProto, inputs: Sequence[Value]
    ) -> list[Value]:
        label = current().shared.label
        names = [info.name for info in graph.input]
        outputs = self._graph(graph, environment.new_child(dict(zip(names, inputs, strict=True))))
        current().shared.label = label
        return outputs

    def _node(self, node: onnx.NodeProto, environment: Environment) -> None:
        label = current().shared.label = node_name(node)
        try:
            self._translate(node, environment, opset_of(self._model.proto))
            return
        except _Blocked:
            pass
        except Unsupported as error:
            self._refusals[_qualified(node), str(error)][label] = None
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:
            reason = f"its inputs and attributes do not fit together ({error})"
            self._refusals[_qualified(node), reason][label] = None
        environment.update({name: self._stand_in(name) for name in node.output})

    def _translate(self, node: onnx.NodeProto, environment: Environment, opset: int) -> None:
        is_qdq = node.op_type in _QDQ_OPS
        if not is_qdq and any(part in node.op_type for part in _QUANTIZED_OPS):
            raise Unsupported(_QUANTIZED)
        schema = _schema(node.domain, node.op_type, opset)
        translated = node.op_type in ops.TRANSLATORS or node.op_type in ops.EXPANDED
        if not translated and any(environment.get(name, 0) is None for name in node.input):
            raise Unsupported("there is no translation for this op")
        inputs = [_look_up(environment, name, is_qdq) if name else None for name in node.input]
        call = OnnxCall(node, schema, opset, inputs, partial(self._subgraph, environment))
        results = self._results(call)
        for index, name in enumerate(node.output):
            if name and index >= len(results):
                raise Unsupported(f"output {schema.outputs[index].name!r} is not supported")
            if name:
                environment[name] = results[index]

    def _results(self, call: OnnxCall) -> Sequence[Value]:
        try:
            results = self._translated(call)
        except Unsupported:
            if call.op in _QDQ_OPS or (folded := functions.evaluate(call)) is None:
                raise
            return folded
        if all(x.data is not None or x.items is not None for x in results):
            return results
        return functions.evaluate(call) or results

    def _translated(self, call: OnnxCall) -> Sequence[Value]:
        if call.op in ops.TRANSLATORS:
            results = ops.TRANSLATORS[call.op](call)
            call.check_attributes_read()
            return [results] if isinstance(results, Value) else results
        if call.op not in ops.EXPANDED:
            raise Unsupported("there is no translation for this op")
        body = functions.definition(call)
        environment: Environment = ChainMap(dict(zip(body.input, call.inputs, strict=False)))
        wanted = [
            formal for formal, name in zip(body.output, call.node.output, strict=False) if name
        ]
        for node in _needed(body.node, wanted):
            self._translate(node, environment, opset_of(body))
        nothing = known(np.zeros(0, np.float32))
        return [_look_up(environment, name) if name in wanted else nothing for name in body.output]

    @cached_property
    def _inferred(self) -> dict[str, onnx.TypeProto.Tensor]:
        try:
            graph = onnx.shape_inference.infer_shapes(self._model.proto, data_prop=True).graph
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return {}
        return {info.name: info.type.tensor_type for info in (*graph.value_info, *graph.output)}

    def _stand_in(self, name: str) -> Value | None:
        """A value shaped like a refused node's output, so that later nodes are examined too."""
        kind = self._inferred.get(name)
        if kind is None or not kind.HasField("shape") or kind.elem_type != onnx.TensorProto.FLOAT:
            return None
        shape = tuple(dim.dim_value or unknown() for dim in kind.shape.dim)
        return current().value(current().tensor(name, "float32", shape), shape)

    def _message(self) -> str:
        lines = [f"{self._model.name} has nodes that cannot be converted:"]
        for (op, reason), labels in self._refusals.items():
            lines.append(f"  {op} ({first_names(labels, _NAMES_SHOWN)}): {reason}")
        lines.append("Export the model without them; docs/onnx.md lists the supported ops.")
        return "\n".join(lines)


def _qualified(node: onnx.NodeProto) -> str:
    name = node.op_type if node.domain in DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"
    return printable(name)


@cache
def _schema(domain: str, op: str, opset: int) -> onnx.defs.OpSchema:
    domain = "" if domain in DEFAULT_DOMAINS else domain
    if not domain and onnx.defs.has(op, opset):
        return onnx.defs.get_schema(op, opset)
    if (domain, op) not in CONTRIBUTED:
        raise Unsupported(f"it is not a standard op of opset {opset}")
    return CONTRIBUTED[domain, op]


def _look_up(environment: Environment, name: str, packed: bool = False) -> Value:
    """With `packed`, a constant may have an integer type that TFLite's ops lack."""
    if name not in environment:
        raise Unsupported(f"nothing makes its input {name!r}")
    value = environment[name]
    if value is None:
        raise _Blocked
    if not isinstance(value, Value):
        if packed and value.dtype.name in PACKED_TYPES:
            return Value(value.dtype.name, value.shape, value)
        value = known(value, tensor_type(helper.np_dtype_to_tensor_dtype(value.dtype)))
        next(level for level in environment.maps if name in level)[name] = value
    return value


def _needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, with the names of their unused outputs blanked."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            kept.append(_without_unused_outputs(node, wanted))
            wanted |= names_read(node)
    return kept[::-1]


def _without_unused_outputs(node: onnx.NodeProto, wanted: set[str]) -> onnx.NodeProto:
    if wanted.issuperset(node.output):
        return node
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.output[:] = [name if name in wanted else "" for name in node.output]
    return copy
