"""Serialize a model. Constant data is never copied into the flatbuffer builder."""

import hashlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as fb

from quantkit.ir import Array, Graph, Model, Node, Tensor, schema

_ALIGNMENT = 16


@dataclass(frozen=True)
class Exported:
    """A file's content, in pieces that still point at the model's constants."""

    chunks: list[bytes | memoryview]

    @property
    def size(self) -> int:
        return sum(map(len, self.chunks))

    def to_bytes(self) -> bytes:
        return b"".join(self.chunks)

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self.chunks)


def export(model: Model) -> Exported:
    return _Writer(model).export()


class _Writer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.graph_indices = {graph: index for index, graph in enumerate(model.graphs)}
        self.codes: dict[tuple[str, str | None, int], int] = {}
        self.buffers: list[Array] = []
        self.buffer_indices: dict[bytes, int] = {}

    def export(self) -> Exported:
        file = fb.ModelT(version=3, description="quantkit")
        file.subgraphs = [self.graph(graph) for graph in self.graph_indices]
        file.signatureDefs = []
        for signature in self.model.signatures:
            index = self.graph_indices[signature.graph]
            graph = file.subgraphs[index]
            inputs = [fb.TensorMapT(k, graph.inputs[i]) for k, i in signature.inputs.items()]
            outputs = [fb.TensorMapT(k, graph.outputs[i]) for k, i in signature.outputs.items()]
            file.signatureDefs.append(fb.SignatureDefT(inputs, outputs, signature.key, index))
        file.metadata = [
            fb.MetadataT(name, self.buffer(np.frombuffer(value, np.uint8)))
            for name, value in self.model.metadata.items()
        ]
        file.operatorCodes = [
            fb.OperatorCodeT(min(schema.OP_CODES[op], 127), custom, version, schema.OP_CODES[op])
            for op, custom, version in self.codes
        ]
        # Each buffer gets an empty vector, then its offset is pointed past the tables.
        file.buffers = [fb.BufferT(), *(fb.BufferT(data=[]) for _ in self.buffers)]
        builder = flatbuffers.Builder()
        builder.Finish(file.Pack(builder), b"TFL3")
        head = bytearray(builder.Output())
        root, end = fb.Model.GetRootAs(head), len(head)
        chunks: list[bytes | memoryview] = []
        for index, raw in enumerate(self.buffers, 1):
            padding = -(end + 4) % _ALIGNMENT
            table = root.Buffers(index)._tab
            field = table.Pos + table.Offset(4)
            struct.pack_into("<I", head, field, end + padding - field)
            chunks += [bytes(padding) + struct.pack("<I", raw.size), raw.data]
            end += padding + 4 + raw.size
        return Exported([bytes(head), *chunks, bytes(_ALIGNMENT)])

    def buffer(self, raw: Array) -> int:
        digest = hashlib.sha256(raw.data).digest()
        if digest not in self.buffer_indices:
            self.buffers.append(raw)
            self.buffer_indices[digest] = len(self.buffers)
        return self.buffer_indices[digest]

    def graph(self, graph: Graph) -> Any:
        indices = {tensor: index for index, tensor in enumerate(graph.tensors())}
        scales: list[Any] = []
        tensors = [self.tensor(tensor, scales, len(indices)) for tensor in indices]
        return fb.SubGraphT(
            tensors + scales,
            [indices[tensor] for tensor in graph.inputs],
            [indices[tensor] for tensor in graph.outputs],
            [self.node(node, indices) for node in graph.nodes],
            graph.name,
        )

    def tensor(self, tensor: Tensor, scales: list[Any], first_scale: int) -> Any:
        entry = fb.TensorT(
            shape=list(tensor.allocated_shape),
            type=schema.TYPE_CODES[tensor.dtype],
            name=tensor.name,
            isVariable=tensor.is_variable,
            hasRank=tensor.shape is not None,
            **tensor.carried,
        )
        if tensor.shape is not None and -1 in tensor.shape:
            entry.shapeSignature = list(tensor.shape)
        if tensor.data is not None and tensor.data.size:
            entry.buffer = self.buffer(_raw_bytes(tensor.data, tensor.dtype))
        if (q := tensor.quantization) and q.block_size:
            details = fb.BlockwiseQuantizationT(first_scale + len(scales), -1, q.block_size)
            scales.append(self.tensor(Tensor.constant(f"{tensor.name}/scales", q.scale), [], 0))
            entry.quantization = fb.QuantizationParametersT(
                detailsType=fb.QuantizationDetails.BlockwiseQuantization, details=details
            )
        elif q:
            entry.quantization = fb.QuantizationParametersT(
                scale=q.scale.astype(np.float32),
                zeroPoint=q.zero_point.astype(np.int64),
                quantizedDimension=q.axis,
            )
        return entry

    def node(self, node: Node, indices: dict[Tensor, int]) -> Any:
        code = (node.op, node.custom_code, node.carried.get("version", 1))
        entry = fb.OperatorT(
            self.codes.setdefault(code, len(self.codes)),
            [-1 if tensor is None else indices[tensor] for tensor in node.inputs],
            [indices[tensor] for tensor in node.outputs],
            intermediates=[indices[tensor] for tensor in node.intermediates] or None,
        )
        if "custom_options" in node.carried:
            entry.customOptions = np.frombuffer(node.carried["custom_options"], np.uint8)
        table = node.carried.get("table") or schema.options_table(node.op)
        if table in schema.OPTION_TABLES:
            entry.builtinOptionsType = schema.OPTION_TABLES[table]
            entry.builtinOptions = self.options(node, table)
        elif table:
            entry.builtinOptions2Type = schema.OPTION_TABLES_2[table]
            entry.builtinOptions2 = self.options(node, table)
        return entry

    def options(self, node: Node, table: str) -> Any:
        options, fields = schema.new_options(table), schema.option_fields(table)
        for name, value in node.options.items():
            value = (
                schema.ENUM_OPTIONS[name][value]
                if name in schema.ENUM_OPTIONS and isinstance(value, str)
                else value
            )
            setattr(options, fields[name], value)
        called = [self.graph_indices[graph] for graph in node.subgraphs]
        for name in filter(schema.is_subgraph_field, fields):
            setattr(options, fields[name], called if name.endswith("s") else called.pop(0))
        return options


def _raw_bytes(data: Array, dtype: str) -> Array:
    raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    if dtype != "int4":
        return raw
    packed = raw[0::2] & 0x0F
    packed[: raw.size // 2] |= raw[1::2] << 4
    return packed
