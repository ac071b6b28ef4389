"""Serialize a model's tables. Constant data never enters the flatbuffer builder.

Each buffer gets a placeholder, which `placement` points at the data once that has its place.
Equal vectors, options and quantization parameters are written once and shared.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as fb

from quantkit.exporter.buffers import BufferPool, raw_bytes
from quantkit.exporter.metadata import fresh_metadata
from quantkit.exporter.op_versions import min_runtime_version, op_version
from quantkit.exporter.releases.support import kernels_version
from quantkit.ir import Array, Graph, Model, Node, Quantization, Signature, Tensor, schema
from quantkit.ir.tables import has_decode_ops

EXTERNAL_ALIGNMENT = 64
# LiteRT tells external buffers from the flatbuffer's own by this bit of their id.
_EXTERNAL_ID_BIT = 1 << 31


@dataclass(frozen=True)
class Tables:
    """`inline` and `appended` pair the position of a placeholder in `head` with its data."""

    placement: str
    head: bytearray
    inline: list[tuple[int, Array]]
    appended: list[tuple[int, Array]]
    separate: list[Array]
    weights_name_field: int | None


def serialize(model: Model, placement: str) -> Tables:
    return _Writer(model, placement).tables()


class _Writer:
    def __init__(self, model: Model, placement: str) -> None:
        self.model, self.placement = model, placement
        self.builder = flatbuffers.Builder()
        self.graph_indices = {graph: index for index, graph in enumerate(model.graphs)}
        self.codes: dict[tuple[str, str | None, int], int] = {}
        self.shared: dict[Hashable, int] = {}
        self.pool, self.external = BufferPool(), BufferPool()
        # Only TFLite Micro runs such a file, and it takes one zero point for all channels.
        self.one_zero_point = has_decode_ops(model)

    def tables(self) -> Tables:
        fields = {
            "Subgraphs": self.offsets([self.graph(graph) for graph in self.graph_indices]),
            "OperatorCodes": self.offsets([self.code(*code) for code in self.codes]),
            "SignatureDefs": self.offsets([self.signature(s) for s in self.model.signatures]),
        }
        appended = self.pool.buffers if self.placement == "appended" else []
        # Metadata is always inline, where the tools that read it look.
        inline = [] if appended else list(self.pool.buffers)
        versions = [(op, version) for op, _, version in self.codes]
        runtime = min_runtime_version(versions, kernels_version(self.model.nodes()))
        entries = []
        for name, value in fresh_metadata(self.model.metadata, runtime, bool(appended)).items():
            inline.append(np.frombuffer(value, np.uint8))
            index = len(appended) + len(inline)
            entries.append(self.table("Metadata", Name=self.string(name), Buffer=index))
        fields["Metadata"] = self.offsets(entries)
        placeholder = self.ints([])
        buffers = [self.table("Buffer")]
        buffers += [self.table("Buffer", Offset=1, Size=raw.size) for raw in appended]
        buffers += [self.table("Buffer", Data=placeholder) for _ in inline]
        fields |= {"Buffers": self.offsets(buffers), **self.external_buffers()}
        root = self.table("Model", Description=self.string("quantkit"), Version=3, **fields)
        self.builder.Finish(root, b"TFL3")
        return self.locate_placeholders(bytearray(self.builder.Output()), inline, appended)

    def locate_placeholders(
        self, head: bytearray, inline: list[Array], appended: list[Array]
    ) -> Tables:
        root, separate = fb.Model.GetRootAs(head), self.external.buffers
        return Tables(
            self.placement,
            head,
            [(_field(root.Buffers(i), 0), raw) for i, raw in enumerate(inline, 1 + len(appended))],
            [(_field(root.Buffers(i), 1), raw) for i, raw in enumerate(appended, 1)],
            separate,
            _field(root.ExternalBufferGroups(0), 0) if separate else None,
        )

    def external_buffers(self) -> dict[str, int]:
        entries, offset = [], 0
        for index, raw in enumerate(self.external.buffers):
            entries.append(
                self.table(
                    "ExternalBuffer", Offset=offset, Length=raw.size, Id=_EXTERNAL_ID_BIT | index
                )
            )
            offset += raw.size + -raw.size % EXTERNAL_ALIGNMENT
        if not entries:
            return {}
        group = self.table("ExternalBufferGroup", Name=self.string(""))
        return {
            "ExternalBuffers": self.offsets(entries),
            "ExternalBufferGroups": self.offsets([group]),
        }

    def signature(self, signature: Signature) -> int:
        graph, indices = signature.graph, _indices(signature.graph)
        inputs, outputs = (
            self.offsets(
                [
                    self.table("TensorMap", Name=self.string(name), TensorIndex=indices[tensor])
                    for name, tensor in tensors.items()
                ]
            )
            for tensors in (signature.input_tensors(), signature.output_tensors())
        )
        return self.table(
            "SignatureDef",
            Inputs=inputs,
            Outputs=outputs,
            SignatureKey=self.string(signature.key),
            SubgraphIndex=self.graph_indices[graph],
        )

    def code(self, op: str, custom_code: str | None, version: int) -> int:
        return self.table(
            "OperatorCode",
            CustomCode=None if custom_code is None else self.string(custom_code),
            Version=version,
            BuiltinCode=schema.OP_CODES[op],
            DeprecatedBuiltinCode=min(schema.OP_CODES[op], 127),
        )

    def graph(self, graph: Graph) -> int:
        indices = _indices(graph)
        external = _weights(graph) if self.placement == "separate" else set()
        # Blockwise scales are tensors of their own, listed after the graph's.
        scales = {
            tensor: Tensor.constant(f"{tensor.name}/scales", tensor.quantization.scale)
            for tensor in indices
            if tensor.quantization and tensor.quantization.block_size
        }
        scale_indices = {tensor: index for index, tensor in enumerate(scales, len(indices))}
        tensors = [
            self.tensor(tensor, scale_indices.get(tensor), tensor in external)
            for tensor in (*indices, *scales.values())
        ]
        return self.table(
            "SubGraph",
            Tensors=self.offsets(tensors),
            Inputs=self.ints([indices[tensor] for tensor in graph.inputs]),
            Outputs=self.ints([indices[tensor] for tensor in graph.outputs]),
            Operators=self.offsets([self.node(node, indices) for node in graph.nodes]),
            Name=self.string(graph.name),
        )

    def tensor(self, tensor: Tensor, scales_index: int | None, is_external: bool) -> int:
        fields = {"Shape": self.ints(tensor.allocated_shape), "Name": self.string(tensor.name)}
        if tensor.shape is not None and -1 in tensor.shape:
            fields["ShapeSignature"] = self.ints(tensor.shape)
        if is_external:
            fields["ExternalBuffer"] = _EXTERNAL_ID_BIT | self.external.add(raw_bytes(tensor))
        elif tensor.data is not None and tensor.data.size:
            fields["Buffer"] = 1 + self.pool.add(raw_bytes(tensor))
        if tensor.quantization:
            fields["Quantization"] = self.quantization(tensor.quantization, scales_index)
        if sparsity := tensor.carried.get("sparsity"):
            fields["Sparsity"] = sparsity.Pack(self.builder)
        if subtypes := tensor.carried.get("variant_tensors"):
            fields["VariantTensors"] = self.offsets([t.Pack(self.builder) for t in subtypes])
        return self.table(
            "Tensor",
            **fields,
            Type=schema.TYPE_CODES[tensor.dtype],
            HasRank=tensor.shape is not None,
            IsVariable=tensor.is_variable or None,
        )

    def quantization(self, parameters: Quantization, scales_index: int | None) -> int:
        fields = {"QuantizedDimension": parameters.axis}
        if scales_index is None:
            scale = np.asarray(parameters.scale, "<f4").reshape(-1)
            zero_point = np.broadcast_to(parameters.zero_point.reshape(-1), scale.shape)
            if self.one_zero_point and not zero_point.any():
                zero_point = zero_point[:1]
            fields |= {"Scale": self.array(scale), "ZeroPoint": self.array(zero_point, "<i8")}
        else:
            fields["Details"] = self.table(
                "BlockwiseQuantization",
                Scales=scales_index,
                ZeroPoints=-1,
                BlockSize=parameters.block_size,
            )
            fields["DetailsType"] = fb.QuantizationDetails.BlockwiseQuantization
        return self.once(
            tuple(fields.items()), lambda: self.table("QuantizationParameters", **fields)
        )

    def node(self, node: Node, indices: dict[Tensor, int]) -> int:
        code = node.op, node.custom_code, op_version(node)
        fields = {
            "OpcodeIndex": self.codes.setdefault(code, len(self.codes)),
            "Inputs": self.ints([-1 if t is None else indices[t] for t in node.inputs]),
            "Outputs": self.ints([indices[tensor] for tensor in node.outputs]),
        }
        if node.intermediates:
            fields["Intermediates"] = self.ints([indices[t] for t in node.intermediates])
        if custom := node.carried.get("custom_options"):
            # Custom kernels may read these bytes as a struct.
            self.builder.Prep(16, len(custom))
            fields["CustomOptions"] = self.builder.CreateByteVector(bytes(custom))
        if mutating := node.carried.get("mutating_inputs"):
            fields["MutatingVariableInputs"] = self.array(np.array(mutating, np.uint8))
        table = _options_table(node)
        if table in schema.OPTION_TABLES:
            fields["BuiltinOptions"] = self.options(node, table)
            fields["BuiltinOptionsType"] = schema.OPTION_TABLES[table]
        elif table:
            fields["BuiltinOptions2"] = self.options(node, table)
            fields["BuiltinOptions2Type"] = schema.OPTION_TABLES_2[table]
        return self.table("Operator", **fields)

    def options(self, node: Node, table: str) -> int:
        options, fields = schema.new_options(table), schema.option_fields(table)
        for name, value in node.options.items():
            if name in schema.ENUM_OPTIONS and isinstance(value, str):
                value = schema.ENUM_OPTIONS[name][value]
            # The object API would write an array with its own element type, not the field's.
            is_numpy = isinstance(value, np.ndarray | np.generic)
            setattr(options, fields[name], value.tolist() if is_numpy else value)
        called = [self.graph_indices[graph] for graph in node.subgraphs]
        for name in filter(schema.is_subgraph_field, fields):
            setattr(options, fields[name], called if name.endswith("s") else called.pop(0))
        return self.once((table, repr(vars(options))), lambda: options.Pack(self.builder))

    def table(self, kind: str, **fields: Any) -> int:
        """Fields that are None are left out. Listing the narrow ones last saves padding."""
        functions = vars(fb)
        functions[f"{kind}Start"](self.builder)
        for name, value in fields.items():
            if value is not None:
                functions[f"{kind}Add{name}"](self.builder, value)
        return int(self.builder.EndObject())

    def once(self, key: Hashable, write: Callable[[], int]) -> int:
        if key not in self.shared:
            self.shared[key] = write()
        return self.shared[key]

    def string(self, text: str) -> int:
        return self.once(text, lambda: self.builder.CreateString(text, errors="replace"))

    def ints(self, values: Iterable[int]) -> int:
        return self.array(np.array(values, "<i4"))

    def array(self, values: Array, dtype: str | None = None) -> int:
        values = np.ascontiguousarray(values, dtype)
        key = values.itemsize, values.tobytes()
        return self.once(key, lambda: self.builder.CreateNumpyVector(values))

    def offsets(self, tables: Sequence[int]) -> int:
        self.builder.StartVector(4, len(tables), 4)
        for table in reversed(tables):
            self.builder.PrependUOffsetTRelative(table)
        return int(self.builder.EndVector())


def _indices(graph: Graph) -> dict[Tensor, int]:
    return {tensor: index for index, tensor in enumerate(graph.tensors())}


def _field(entry: Any, slot: int) -> int:
    """Where a table's field lies in the file."""
    return int(entry._tab.Pos + entry._tab.Offset(4 + 2 * slot))


def _options_table(node: Node) -> str | None:
    """None where a table would say nothing.

    A table of defaults is kept: without one the runtime takes zeros, which differ from them.
    """
    if not node.options and (node.carried.get("no_options") or node.op == "RESHAPE"):
        return None
    table = schema.options_table(node.op)
    return table if table and schema.option_fields(table) else None


def _weights(graph: Graph) -> set[Tensor]:
    """What goes to a separate file. Shapes, axes and biases stay, as kernels prepare with them."""
    return {
        tensor
        for tensor in graph.tensors()
        if tensor.data is not None and tensor.data.ndim >= 2 and tensor.data.size
        if tensor.dtype not in ("int32", "int64", "bool")
    }
