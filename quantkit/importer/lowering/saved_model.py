"""Read a SavedModel's graph, and write an edited copy of it for the converter."""

import math
import shutil
import struct
from collections.abc import Iterator, Sequence, Set
from itertools import chain
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError
from tensorflow.core.framework import types_pb2
from tensorflow.core.protobuf import saved_model_pb2

from quantkit import limits
from quantkit.errors import QuantkitError
from quantkit.importer.input_shapes import Shape, Shapes
from quantkit.importer.lowering.fake_quant import hide_ranges
from quantkit.importer.lowering.graph_def import (
    called_functions,
    node_lists,
    node_name,
    refuse_host_ops,
)
from quantkit.importer.lowering.half_precision import widen
from quantkit.importer.lowering.job import MARKER
from quantkit.importer.lowering.lost_activations import keep_apart
from quantkit.importer.refusals import corrupt_error


class SavedModel:
    """`label` is the path that the user gave, which for a Keras file is not `folder`."""

    def __init__(self, folder: Path, label: str) -> None:
        self.folder, self.label = folder, label
        graphs = self._parse().meta_graphs
        if not graphs:
            raise corrupt_error(self.label, "it holds no graph")
        self.graph = min(graphs, key=lambda graph: list(graph.meta_info_def.tags) != ["serve"])
        self.tags = list(self.graph.meta_info_def.tags)
        self.is_widened = False

    def keys(self) -> list[str]:
        """The signatures, with `serving_default` first."""
        keys = [key for key in self.graph.signature_def if not key.startswith("__saved_model_")]
        if not keys:
            raise QuantkitError(
                f"{self.label} has no signatures. Save it again with "
                "tf.saved_model.save(..., signatures=...), or with Keras's model.export()."
            )
        return sorted(keys, key=lambda key: (key != "serving_default", key))

    def default_keys(self) -> list[str]:
        """Keras's `export` lists its `serve` endpoint a second time as `serving_default`."""
        objects = self.graph.object_graph_def.nodes
        children = {child.local_name for child in objects[0].children} if objects else set()
        keys = self.keys()
        exported = {"serve", "_all_variables"} <= children and "serving_default" in keys
        return [key for key in keys if not (exported and key == "serve")]

    def input_shapes(self, keys: Sequence[str]) -> Shapes:
        signatures = self.graph.signature_def
        return {
            key: {name: _shape(info) for name, info in sorted(signatures[key].inputs.items())}
            for key in keys
        }

    def names(self, key: str) -> list[dict[str, str]]:
        """A SavedModel keeps names in maps, which have no order of their own."""
        signature = self.graph.signature_def[key]
        sides = signature.inputs, signature.outputs
        return [{name: name for name in sorted(side)} for side in sides]

    def check(self, keys: Sequence[str]) -> None:
        nodes = list(self._nodes(keys))
        for node in (node for node in nodes if node.op == "Const"):
            values = math.prod(dim.size for dim in node.attr["value"].tensor.tensor_shape.dim)
            what = f"values in constant {node.name!r}"
            limits.enforce(self.label, what, values, limits.MAX_TENSOR_ELEMENTS)
        ops = {node.op for node in nodes}
        refuse_host_ops(nodes, self.label)
        has_variables = bool(ops & {"VarHandleOp", "VariableV2"})
        if has_variables and not (self.folder / "variables" / "variables.index").is_file():
            raise corrupt_error(self.label, "variables/variables.index is missing")

    def uses(self, op_prefix: str, keys: Sequence[str]) -> bool:
        return any(node.op.startswith(op_prefix) for node in self._nodes(keys))

    def widen(self, keys: Sequence[str]) -> None:
        """Have these signatures compute in float32, if they do in 16 bits."""
        self.is_widened |= widen(self.graph, keys)

    def write_copy(self, folder: Path, shapes: Shapes, apart: Set[str]) -> None:
        """With only the signatures in `shapes`, at those shapes, and with marked outputs.

        The activations named in `apart` will not be fused.
        """
        copy = saved_model_pb2.SavedModel(saved_model_schema_version=1, meta_graphs=[self.graph])
        graph = copy.meta_graphs[0]
        for key in set(self.keys()) - set(shapes):
            del graph.signature_def[key]
        # An optimizer's slots are of no use here, and only Keras 2 can restore them in Python.
        for entry in graph.object_graph_def.nodes:
            entry.ClearField("slot_variables")
        nodes = {node.name: node for node in graph.graph_def.node}
        declared = self.input_shapes(list(shapes))
        for key, inputs in shapes.items():
            signature = graph.signature_def[key]
            for name, shape in inputs.items():
                if shape is not None and shape != declared[key][name]:
                    info = signature.inputs[name]
                    _set_shape(info, nodes[node_name(info.name)], shape)
            for _, info in sorted(signature.outputs.items()):
                _mark_output(graph.graph_def, info)
        keep_apart(graph.graph_def, apart)
        hide_ranges(graph.graph_def)
        batches = {shape[0] for inputs in shapes.values() for shape in inputs.values() if shape}
        if shapes != declared and len(batches) == 1 and -1 not in batches:
            _set_loop_batch(graph, batches.pop())
        folder.mkdir()
        (folder / "saved_model.pb").write_bytes(copy.SerializeToString(deterministic=True))
        for part in ("variables", "assets"):
            if (self.folder / part).exists():
                link_or_copy(self.folder / part, folder / part)

    def _nodes(self, keys: Sequence[str]) -> Iterator[Any]:
        """Every node that may run, in functions too: all but those of the other signatures."""
        graph = self.graph.graph_def
        others, chosen = (
            {
                node_name(info.name)
                for key in group
                for info in self.graph.signature_def[key].outputs.values()
            }
            for group in (set(self.keys()) - set(keys), [*keys, *self._init_keys()])
        )
        read = {node_name(name) for node in graph.node for name in node.input}
        nodes = [node for node in graph.node if node.name not in others - chosen - read]
        return chain(nodes, *(function.node_def for function in called_functions(graph, nodes)))

    def _init_keys(self) -> set[str]:
        return set(self.graph.signature_def) - set(self.keys())

    def _parse(self) -> Any:
        model, binary = saved_model_pb2.SavedModel(), self.folder / "saved_model.pb"
        try:
            if binary.exists():
                model.ParseFromString(binary.read_bytes())
            else:
                text_format.Parse(binary.with_suffix(".pbtxt").read_text("utf-8"), model)
        except (DecodeError, text_format.ParseError, UnicodeError) as error:
            raise corrupt_error(self.label, "saved_model.pb cannot be parsed") from error
        return model


def _shape(info: Any) -> Shape:
    shape = info.tensor_shape
    return None if shape.unknown_rank else tuple(max(dim.size, -1) for dim in shape.dim)


def _set_shape(info: Any, placeholder: Any, shape: Sequence[int]) -> None:
    info.tensor_shape.Clear()
    for size in shape:
        info.tensor_shape.dim.add(size=size)
    if placeholder.op.startswith("Placeholder"):
        placeholder.attr["shape"].shape.CopyFrom(info.tensor_shape)
    placeholder.attr.pop("_output_shapes", None)


def _set_loop_batch(graph: Any, batch: int) -> None:
    """Keras bakes the unknown batch size into the element shape of a loop's arrays, as -1."""
    for nodes in node_lists(graph.graph_def):
        readers = (node for node in nodes if node.op.startswith("TensorList"))
        operands = {node_name(name) for node in readers for name in node.input}
        for node in nodes:
            if node.op == "Const" and node.name in operands and "element_shape" in node.name:
                value = node.attr["value"].tensor
                if value.dtype == types_pb2.DT_INT32 and value.tensor_content[:4] == b"\xff" * 4:
                    value.tensor_content = struct.pack("<i", batch) + value.tensor_content[4:]


def _mark_output(graph_def: Any, info: Any) -> None:
    marker = graph_def.node.add(
        name=f"quantkit_output_{len(graph_def.node)}", op=MARKER, input=[info.name]
    )
    marker.attr["T"].type = info.dtype
    info.name = f"{marker.name}:0"


def link_or_copy(source: Path, link: Path) -> None:
    """Show TensorFlow a user's file or folder under another name."""
    try:
        link.symlink_to(source.resolve(), target_is_directory=source.is_dir())
    except OSError:
        # Windows makes links only with a privilege, and some file systems have none.
        (shutil.copytree if source.is_dir() else shutil.copyfile)(source, link)
