"""Read a .tflite file, float or quantized, exactly as it is."""

from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as fb

from quantkit.ir import Array, Graph, Model, Node, Quantization, Signature, Tensor, schema

_OP_NAMES = {code: name for name, code in schema.OP_CODES.items()}
_TYPE_NAMES = {code: name for name, code in schema.TYPE_CODES.items()}


def read_tflite(source: Path | bytes) -> Model:
    """Constants are views of the file's mapping, or of the bytes given."""
    content = source if isinstance(source, bytes) else np.memmap(source, mode="r").data
    return _Reader(content).model()


class _Reader:
    def __init__(self, content: bytes | memoryview) -> None:
        self.content = content
        self.file = fb.ModelT.InitFromPackedBuf(content, 0)
        self.graphs = [Graph(_text(graph.name)) for graph in self.file.subgraphs]

    def model(self) -> Model:
        tensors = [self.fill(*pair) for pair in zip(self.graphs, self.file.subgraphs, strict=True)]
        signatures = []
        for entry in self.file.signatureDefs or []:
            graph, table = self.graphs[entry.subgraphIndex], tensors[entry.subgraphIndex]
            inputs, outputs = (
                {_text(m.name): edge.index(table[m.tensorIndex]) for m in maps or []}
                for maps, edge in ((entry.inputs, graph.inputs), (entry.outputs, graph.outputs))
            )
            signatures.append(Signature(_text(entry.signatureKey), graph, inputs, outputs))
        signatures.sort(key=lambda signature: self.graphs.index(signature.graph))
        metadata = {
            _text(m.name): self.buffer(m.buffer).tobytes() for m in self.file.metadata or []
        }
        return Model(signatures or [Signature.from_tensor_names(self.graphs[0])], metadata)

    def fill(self, graph: Graph, source: Any) -> list[Tensor]:
        tensors = [self.tensor(tensor) for tensor in source.tensors or []]
        for tensor, entry in zip(tensors, source.tensors or [], strict=True):
            tensor.quantization = _quantization(entry.quantization, tensors)
        graph.inputs = [tensors[i] for i in _ints(source.inputs)]
        graph.outputs = [tensors[i] for i in _ints(source.outputs)]
        graph.nodes = [self.node(op, tensors) for op in source.operators or []]
        return tensors

    def buffer(self, index: int) -> Array:
        entry = self.file.buffers[index]
        if entry.offset > 1:
            return np.frombuffer(self.content, np.uint8, entry.size, entry.offset)
        return np.zeros(0, np.uint8) if entry.data is None else entry.data

    def tensor(self, source: Any) -> Tensor:
        shape, signature = _ints(source.shape), _ints(source.shapeSignature)
        tensor = Tensor(_text(source.name), _TYPE_NAMES[source.type], signature or shape)
        tensor.is_variable = bool(source.isVariable)
        if any(s < 0 and size != 1 for s, size in zip(signature, shape, strict=False)):
            tensor.default_shape = shape
        tensor.carried = {
            name: value
            for name in ("sparsity", "variantTensors")
            if (value := getattr(source, name))
        }
        raw = self.buffer(source.buffer)
        if raw.size:
            tensor.data = raw if source.sparsity else _decode(raw, tensor.dtype, shape)
        return tensor

    def node(self, source: Any, tensors: list[Tensor]) -> Node:
        code = self.file.operatorCodes[source.opcodeIndex]
        node = Node(
            _OP_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)],
            [tensors[i] if i >= 0 else None for i in _ints(source.inputs)],
            [tensors[i] for i in _ints(source.outputs)],
            intermediates=[tensors[i] for i in _ints(source.intermediates)],
            custom_code=_text(code.customCode) or None,
        )
        node.carried["version"] = code.version
        if source.customOptions is not None:
            node.carried["custom_options"] = source.customOptions.tobytes()
        options = source.builtinOptions or source.builtinOptions2
        if options is not None:
            table = node.carried["table"] = type(options).__name__.removesuffix("T")
            for name, field in schema.option_fields(table).items():
                value = getattr(options, field)
                if schema.is_subgraph_field(name):
                    indices = [value] if isinstance(value, int) else _ints(value)
                    node.subgraphs += [self.graphs[i] for i in indices]
                elif name in schema.ENUM_OPTIONS and isinstance(value, int):
                    members = schema.ENUM_OPTIONS[name]
                    node.options[name] = next(k for k in members if members[k] == value)
                elif value is not None:
                    node.options[name] = value
        return node


def _decode(raw: Array, dtype: str, shape: tuple[int, ...]) -> Array:
    if dtype == "int4":
        nibbles = np.stack([(raw << 4).view(np.int8) >> 4, raw.view(np.int8) >> 4], axis=-1)
        return nibbles.reshape(-1)[: int(np.prod(shape))].reshape(shape)
    if dtype not in np.sctypeDict or dtype.startswith(("bfloat", "float8")):
        return raw
    return raw.view(dtype).reshape(shape)


def _quantization(source: Any, tensors: list[Tensor]) -> Quantization | None:
    if source is None:
        return None
    if source.detailsType == fb.QuantizationDetails.BlockwiseQuantization:
        scale = tensors[source.details.scales].data
        assert scale is not None
        return Quantization(scale, np.zeros(1, np.int64), block_size=source.details.blockSize)
    if source.scale is None or not len(source.scale):
        return None
    return Quantization(source.scale, source.zeroPoint, source.quantizedDimension)


def _ints(values: Any) -> tuple[int, ...]:
    return () if values is None else tuple(map(int, values))


def _text(value: bytes | None) -> str:
    return (value or b"").decode("utf-8", "replace")
