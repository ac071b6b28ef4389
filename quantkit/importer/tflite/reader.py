"""Read a .tflite file, float or quantized, exactly as it is."""

import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from ai_edge_litert import schema_py_generated as fb

from quantkit import limits
from quantkit.errors import QuantkitError
from quantkit.importer.refusals import corrupt_error
from quantkit.importer.tflite.errors import CorruptFileError, UnsupportedFeatureError
from quantkit.importer.tflite.options import read_options
from quantkit.importer.tflite.storage import Storage, attachments, map_file, span
from quantkit.importer.tflite.tensors import decode, quantization
from quantkit.ir import Array, Graph, Model, Names, Node, Signature, Tensor, schema

T = TypeVar("T")
_SLACK = 1 << 20
# The flatbuffers package checks nothing itself. These are what a wild offset makes it raise.
_WILD_OFFSET = (struct.error, ValueError, TypeError, IndexError, AttributeError, OverflowError)


def read_tflite(source: Path | bytes, label: object = None) -> Model:
    """Constants are views of the file's mapping, or of the bytes. Messages call it `label`."""
    path = None if isinstance(source, bytes) else source
    content = memoryview(source) if isinstance(source, bytes) else map_file(source)
    label = label or path or "The model"
    if content[4:8] != b"TFL3":
        cause = "it lacks the TFL3 identifier" if len(content) else "it is empty"
        raise QuantkitError(f"{label} is not a .tflite file: {cause}. Export or copy it again.")
    try:
        model = _Reader(content, path, label).model()
        model.attachments = attachments(source, content)
    except UnsupportedFeatureError as error:
        raise QuantkitError(
            f"{label} cannot be read without loss: {error}. "
            "A newer ai-edge-litert or an export without that feature may help."
        ) from error
    except _WILD_OFFSET as error:
        cause = str(error) if isinstance(error, CorruptFileError) else "it points past its own end"
        raise corrupt_error(label, cause) from error
    _check_nesting(model, label)
    return model


class _Reader:
    def __init__(self, content: memoryview, path: Path | None, label: object) -> None:
        self.content, self.label = content, label
        self.root = fb.Model.GetRootAs(content)
        self.storage = Storage(self.root, content, path)
        # Tables may share vectors, so a small file can describe a vast model. Every name, list
        # and table that we copy out of it is paid for from this allowance.
        self.allowance = min(limits.MAX_STRUCTURE_BYTES, _SLACK + 8 * len(content))
        self.copied = 0
        self.sources = self.tables(self.root, "Subgraphs", limits.MAX_SUBGRAPHS)
        self.graphs = [Graph(self.text(graph.Name())) for graph in self.sources]
        self.codes = [self.code(c) for c in self.tables(self.root, "OperatorCodes", limits.MAX_OPS)]
        self.rankless: list[Tensor] = []
        self.records_rank = False

    def model(self) -> Model:
        if not self.graphs:
            raise CorruptFileError("it has no graph")
        self.count("tensors", sum(g.TensorsLength() for g in self.sources), limits.MAX_TENSORS)
        self.count("ops", sum(g.OperatorsLength() for g in self.sources), limits.MAX_OPS)
        tensors = [self.fill(*pair) for pair in zip(self.graphs, self.sources, strict=True)]
        # Files from before has_rank leave it false on scalars too.
        for tensor in self.rankless if self.records_rank else ():
            tensor.shape = None
        metadata = {}
        for entry in self.tables(self.root, "Metadata", limits.MAX_TENSORS):
            value = self.storage.buffer(entry.Buffer())
            metadata[self.text(entry.Name())] = self.copy(value)
        return Model(self.signatures(tensors), metadata)

    def signatures(self, tensors: list[list[Tensor]]) -> list[Signature]:
        entries = self.tables(self.root, "SignatureDefs", limits.MAX_SUBGRAPHS)
        signatures = []
        for entry in sorted(entries, key=lambda entry: entry.SubgraphIndex()):
            graph = _pick(self.graphs, entry.SubgraphIndex(), "subgraph")
            inputs, outputs = (
                self.positions(entry, side, edge, tensors[entry.SubgraphIndex()])
                for side, edge in (("Inputs", graph.inputs), ("Outputs", graph.outputs))
            )
            signatures.append(Signature(self.text(entry.SignatureKey()), graph, inputs, outputs))
        keys = [signature.key for signature in signatures]
        if len(set(keys)) < len(keys):
            raise CorruptFileError("two signatures have the same key")
        if not signatures or signatures[0].graph is not self.graphs[0]:
            signatures.insert(0, _signature_for(self.graphs[0], Names(keys)))
        return signatures

    def positions(
        self, entry: Any, side: str, edge: Sequence[Tensor], tensors: list[Tensor]
    ) -> dict[str, int]:
        """Where each of a signature's names is among its graph's inputs, or its outputs."""
        self.spend(len(edge))
        places: dict[Tensor, list[int]] = {}
        for position, tensor in reversed(list(enumerate(edge))):
            places.setdefault(tensor, []).append(position)
        positions = {}
        for item in self.tables(entry, side, limits.MAX_TENSORS):
            name, found = self.text(item.Name()), places.get(tensors[item.TensorIndex()])
            if not found:
                raise CorruptFileError(f"{name!r} is not among its graph's {side.lower()}")
            positions[name] = found.pop() if len(found) > 1 else found[0]
        return positions

    def fill(self, graph: Graph, source: Any) -> list[Tensor]:
        entries = self.tables(source, "Tensors", limits.MAX_TENSORS)
        tensors = [self.tensor(entry) for entry in entries]
        for tensor, entry in zip(tensors, entries, strict=True):
            tensor.quantization = quantization(entry.Quantization(), tensor, tensors)
        graph.inputs = self.tensor_list(source, "Inputs", tensors)
        graph.outputs = self.tensor_list(source, "Outputs", tensors)
        operators = self.tables(source, "Operators", limits.MAX_OPS)
        graph.nodes = [self.node(entry, tensors) for entry in operators]
        # An empty constant has no bytes to tell it by.
        written = {*graph.inputs, *(t for n in graph.nodes for t in (*n.outputs, *n.intermediates))}
        for tensor in tensors:
            is_empty = 0 in (tensor.shape or ()) and tensor.dtype != "string"
            if is_empty and tensor.data is None and tensor not in written:
                tensor.data = decode(np.zeros(0, np.uint8), tensor)
        return tensors

    def tensor(self, source: Any) -> Tensor:
        name, dtype = self.text(source.Name()), schema.TYPE_NAMES.get(source.Type())
        if dtype is None:
            raise UnsupportedFeatureError(f"tensor {name!r} has the unknown type {source.Type()}")
        external = source.ExternalBuffer()
        raw = self.storage.external(external) if external else self.storage.buffer(source.Buffer())
        shape, allocated = self.shapes(source, name)
        tensor = Tensor(name, dtype, allocated if raw.size else shape)
        tensor.is_variable = source.IsVariable()
        if tensor.allocated_shape != allocated:
            tensor.default_shape = allocated
        if sparsity := source.Sparsity():
            self.spend(64 * sparsity.DimMetadataLength())
            tensor.carried["sparsity"] = fb.SparsityParametersT.InitFromObj(sparsity)
        if subtypes := self.tables(source, "VariantTensors", limits.MAX_TENSORS):
            tensor.carried["variant_tensors"] = list(map(fb.VariantSubTypeT.InitFromObj, subtypes))
        if raw.size:
            tensor.data = decode(raw, tensor)
        if source.HasRank():
            self.records_rank = True
        elif not tensor.shape and not raw.size and dtype not in schema.OPAQUE_TYPES:
            self.rankless.append(tensor)
        return tensor

    def shapes(self, source: Any, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """With unknown sizes as -1, and at the sizes that the runtime first allocates."""
        sizes = self.ints(source, "Shape")
        signature = self.ints(source, "ShapeSignature") or sizes
        limits.enforce(self.label, f"axes in tensor {name!r}", len(sizes), limits.MAX_RANK)
        if len(signature) != len(sizes) or min(sizes, default=0) < -1:
            raise CorruptFileError(f"tensor {name!r} has an impossible shape")
        values = math.prod(max(size, 1) for size in sizes)
        limits.enforce(self.label, f"values in tensor {name!r}", values, limits.MAX_TENSOR_ELEMENTS)
        shape = tuple(-1 if s < 0 else size for s, size in zip(signature, sizes, strict=True))
        return shape, tuple(map(abs, sizes))

    def code(self, source: Any) -> tuple[int, str, int]:
        number = max(source.BuiltinCode(), source.DeprecatedBuiltinCode())
        return number, self.text(source.CustomCode()), source.Version()

    def node(self, source: Any, tensors: list[Tensor]) -> Node:
        number, custom_code, version = _pick(self.codes, source.OpcodeIndex(), "op code")
        if number not in schema.OP_NAMES:
            raise UnsupportedFeatureError(f"builtin op {number} is not in the installed schema")
        node = Node(
            schema.OP_NAMES[number],
            [None if i == -1 else _pick(tensors, i, "tensor") for i in self.ints(source, "Inputs")],
            self.tensor_list(source, "Outputs", tensors),
        )
        node.intermediates = self.tensor_list(source, "Intermediates", tensors)
        node.custom_code = custom_code if node.op == "CUSTOM" else None
        node.carried["version"] = node.op, max(version, 1)
        if mutating := self.ints(source, "MutatingVariableInputs"):
            node.carried["mutating_inputs"] = mutating
        if custom_options := self.custom_options(source):
            node.carried["custom_options"] = custom_options
        options = read_options(source, node)
        if options is None:
            node.carried["no_options"] = True
        for name, value in (options or {}).items():
            self.set_option(node, name, value)
        return node

    def custom_options(self, source: Any) -> bytes:
        if (offset := source.LargeCustomOptionsOffset()) > 1:
            raw = span(self.content, offset, source.LargeCustomOptionsSize())
        else:
            raw = source.CustomOptionsAsNumpy() if source.CustomOptionsLength() else np.zeros(0)
        return self.copy(raw)

    def set_option(self, node: Node, name: str, value: Any) -> None:
        self.spend(len(value) if isinstance(value, bytes | np.ndarray) else 0)
        if schema.is_subgraph_field(name):
            node.subgraphs += [_pick(self.graphs, i, "subgraph") for i in np.atleast_1d(value)]
        else:
            node.options[name] = value

    def tensor_list(self, source: Any, field: str, tensors: list[Tensor]) -> list[Tensor]:
        return [_pick(tensors, index, "tensor") for index in self.ints(source, field)]

    def tables(self, source: Any, field: str, limit: int) -> list[Any]:
        length = getattr(source, f"{field}Length")()
        self.count(field.lower(), length, limit)
        self.spend(16 * length)
        return list(map(getattr(source, field), range(length)))

    def ints(self, source: Any, field: str) -> tuple[int, ...]:
        values = getattr(source, f"{field}AsNumpy")()
        if not isinstance(values, np.ndarray):
            return ()
        self.spend(values.nbytes)
        return tuple(values.tolist())

    def text(self, value: bytes | None) -> str:
        self.spend(len(value or b""))
        return (value or b"").decode("utf-8", "replace")

    def copy(self, raw: Array) -> bytes:
        """Opaque bytes can be any size, as a compiled NPU program is, but not beyond the file's."""
        self.copied += raw.size
        if self.copied > _SLACK + 2 * len(self.content):
            raise CorruptFileError("its metadata and custom options add up to more than it holds")
        return raw.tobytes()

    def count(self, what: str, claimed: int, limit: int) -> None:
        if 4 * claimed > len(self.content):
            raise CorruptFileError(f"it claims {claimed:,} {what} in {len(self.content):,} bytes")
        limits.enforce(self.label, what, claimed, limit)

    def spend(self, size: int) -> None:
        self.allowance -= size
        if self.allowance < 0:
            raise CorruptFileError("its names and lists add up to more than it can hold")


def _pick(items: list[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise CorruptFileError(f"it refers to {what} {index} of {len(items)}")
    return items[index]


def _signature_for(graph: Graph, keys: Names) -> Signature:
    """For a primary subgraph that has none. Tensor names may repeat, or be empty."""
    sides = []
    for default, edge in (("input", graph.inputs), ("output", graph.outputs)):
        names = Names()
        sides.append({names.fresh(t.name or default): index for index, t in enumerate(edge)})
    return Signature(keys.fresh("serving_default"), graph, *sides)


def _check_nesting(model: Model, source: object) -> None:
    """Refuse recursion, deep nesting and calls that multiply, so that every later walk ends."""
    measured: dict[Graph, tuple[int, int]] = {}

    def measure(graph: Graph, callers: tuple[Graph, ...]) -> tuple[int, int]:
        """The levels below a graph, and its ops with each call counted in full."""
        if graph in callers:
            raise QuantkitError(
                f"In {source}, subgraph {graph.name!r} calls itself. Recursion is not supported: "
                "write it as a loop."
            )
        depth = len(callers) + measured.get(graph, (0, 0))[0]
        limits.enforce(source, "levels of nested subgraphs", depth, limits.MAX_NESTING_DEPTH)
        if graph not in measured:
            called = [measure(g, (*callers, graph)) for node in graph.nodes for g in node.subgraphs]
            measured[graph] = (
                max((levels + 1 for levels, _ in called), default=0),
                len(graph.nodes) + sum(ops for _, ops in called),
            )
        return measured[graph]

    for signature in model.signatures:
        _, ops = measure(signature.graph, ())
        limits.enforce(
            source, "ops, counting each call of a subgraph", ops, limits.MAX_EXPANDED_OPS
        )
