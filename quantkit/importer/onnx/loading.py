"""Read an ONNX file: its weights, external data, local functions and opset."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from quantkit import limits
from quantkit.errors import QuantkitError
from quantkit.execution.failure import one_line
from quantkit.importer.onnx.nodes import all_nodes, subgraphs
from quantkit.ir import Array

OLDEST_OPSET = 11
DEFAULT_DOMAINS = ("", "ai.onnx")
_LARGEST_INLINE = 1024


@dataclass
class OnnxModel:
    """Large constants are `weights`, and inputs of `proto`, which so stays quick to copy."""

    name: str
    proto: onnx.ModelProto
    weights: dict[str, Array] = field(default_factory=dict)

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        graph = self.proto.graph
        constants = {*self.weights, *(tensor.name for tensor in graph.initializer)}
        return [info for info in graph.input if info.name not in constants]


def read_onnx(path: Path) -> OnnxModel:
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except OSError as error:
        raise QuantkitError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except DecodeError as error:
        raise QuantkitError(
            f"{path} is not an ONNX model, or is cut short. Export or download it again."
        ) from error
    return prepare(proto, path)


def prepare(proto: onnx.ModelProto, path: Path) -> OnnxModel:
    """Check a model and bring it to the form that the translator reads. Edits `proto`."""
    if not proto.graph.output:
        raise QuantkitError(f"{path} holds no ONNX graph with outputs. Export it again.")
    opset, newest = opset_of(proto), onnx.defs.onnx_opset_version()
    if opset > newest:
        raise QuantkitError(
            f"{path} uses opset {opset}, and the installed onnx package knows up to {newest}. "
            "Upgrade onnx, or export with an older opset."
        )
    if opset < 9 and any(node.op_type == "Scan" for node in all_nodes(proto.graph)):
        raise QuantkitError(
            f"{path} has a Scan of opset {opset}. Export it with opset 11 or later."
        )
    try:
        weights = _take_weights(proto.graph, path)
        for tensor in _tensors(proto):
            if tensor.data_location == tensor.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(_array(tensor, path), tensor.name))
        proto.ir_version = max(proto.ir_version, 4)  # Before 4, initializers had to be inputs.
        limits.enforce(path, "ops", _inlined_size(proto), limits.MAX_OPS)
        _check(proto)
        if proto.functions:
            proto = onnx.inliner.inline_local_functions(proto, convert_version=True)
        if opset < OLDEST_OPSET:
            proto = onnx.version_converter.convert_version(proto, OLDEST_OPSET)
    except (
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        onnx.version_converter.ConvertError,
        KeyError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        raise QuantkitError(
            f"{path} is not a valid ONNX model of opset {OLDEST_OPSET} or later, and cannot be "
            f"converted to one: {one_line(str(error))}. Export it again."
        ) from error
    # A fresh copy, as protobuf keeps the memory of removed weights until the message goes.
    return OnnxModel(str(path), onnx.load_model_from_string(proto.SerializeToString()), weights)


def opset_of(proto: onnx.ModelProto | onnx.FunctionProto) -> int:
    versions = [entry.version for entry in proto.opset_import if entry.domain in DEFAULT_DOMAINS]
    return max(versions, default=OLDEST_OPSET)


def _inlined_size(proto: onnx.ModelProto) -> int:
    """Functions that call each other can turn a small file into a vast graph."""
    functions = {(f.domain, f.name, f.overload): f for f in proto.functions}

    @cache
    def size_of(key: tuple[str, str, str]) -> int:
        return count(functions[key]) if key in functions else 1

    def count(body: onnx.GraphProto | onnx.FunctionProto) -> int:
        return sum(size_of((node.domain, node.op_type, node.overload)) for node in all_nodes(body))

    return count(proto.graph)


def _check(proto: onnx.ModelProto) -> None:
    opset = opset_of(proto)
    standard = (node for node in all_nodes(proto.graph) if node.domain in DEFAULT_DOMAINS)
    if not all(onnx.defs.has(node.op_type, opset) for node in standard):
        return  # The checker would stop at the first. The translator lists them all.
    # The checker demands shapes, which runtimes do without and some exporters leave out.
    bare = [
        info.type.tensor_type
        for info in (*proto.graph.input, *proto.graph.output)
        if info.type.HasField("tensor_type") and not info.type.tensor_type.HasField("shape")
    ]
    for kind in bare:
        kind.shape.SetInParent()
    onnx.checker.check_model(proto)
    for kind in bare:
        kind.ClearField("shape")


def _take_weights(graph: onnx.GraphProto, path: Path) -> dict[str, Array]:
    def is_large(tensor: onnx.TensorProto) -> bool:
        return math.prod(tensor.dims) > _LARGEST_INLINE

    taken = {}
    for index in reversed(range(len(graph.initializer))):
        if is_large(graph.initializer[index]):
            tensor = graph.initializer.pop(index)
            taken[tensor.name] = tensor
    for index, node in reversed(list(enumerate(graph.node))):
        is_constant = node.op_type == "Constant" and node.output
        if is_constant and any(is_large(a.t) for a in node.attribute):
            taken[node.output[0]] = graph.node.pop(index).attribute[0].t
    declared = {info.name for info in graph.input}
    for name in sorted(taken.keys() - declared):
        tensor = taken[name]
        graph.input.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    return {name: _array(tensor, path) for name, tensor in taken.items()}


def _tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from proto.graph.initializer
    for body in (proto.graph, *proto.functions):
        for node in all_nodes(body):
            yield from (a.t for a in node.attribute if a.HasField("t"))
            yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)


def _array(tensor: onnx.TensorProto, path: Path) -> Array:
    if tensor.data_location != tensor.EXTERNAL:
        return numpy_helper.to_array(tensor)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    file = _data_file(entries.get("location", ""), path)
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.data_type))
    if dtype.hasobject:
        raise ValueError(f"tensor {tensor.name!r} keeps strings in external data")
    offset, length = int(entries.get("offset", 0)), math.prod(tensor.dims) * dtype.itemsize
    if not 0 <= offset <= offset + length <= file.stat().st_size:
        raise QuantkitError(
            f"{file} is too short to hold the tensor {tensor.name!r} of {path}. Copy it again."
        )
    if not length:
        return np.zeros(tuple(tensor.dims), dtype)
    mapped = np.asarray(np.memmap(file, dtype, "r", offset, tuple(tensor.dims) or (1,)))
    return np.require(mapped.reshape(tuple(tensor.dims)), requirements="A")


def _data_file(location: str, path: Path) -> Path:
    file = (path.parent / location).resolve()
    # A download cache links both the model and its data to files in one other folder.
    linked_together = file.parent == path.resolve().parent
    if not (file.is_relative_to(path.parent.resolve()) or linked_together):
        raise QuantkitError(
            f"{path} keeps weights in {location!r}, which is outside its folder and so is not "
            "read. Save the model again with its data beside it."
        )
    if not file.is_file():
        raise QuantkitError(
            f"{path} keeps weights in {location!r}, which is missing. Copy it beside the model."
        )
    return file
