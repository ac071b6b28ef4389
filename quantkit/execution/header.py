"""What a runtime needs to know of a file before loading it, read without touching its weights."""

import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as fb

from quantkit import numerics
from quantkit.execution.failure import RuntimeFailure
from quantkit.execution.ports import Port, Ports
from quantkit.ir import Quantization
from quantkit.ir.schema import OP_NAMES, TYPE_NAMES, numpy_type

# The key under which a file with no signatures is run, by the names of its tensors.
DEFAULT_SIGNATURE = "serving_default"


@dataclass(frozen=True)
class Header:
    # A port's index is its tensor's, in the signature's subgraph.
    signatures: dict[str, Ports]
    subgraphs: dict[str, int]
    declares_signatures: bool
    # The tensors that subgraph 0 takes and returns, in order.
    main_inputs: list[int]
    main_outputs: list[int]
    # Each once, by builtin name or custom code.
    ops: list[str]
    variable_count: int
    has_appended_constants: bool
    has_separate_constants: bool

    def ports(self, signature: str) -> Ports:
        if signature not in self.signatures:
            raise RuntimeFailure(
                f"The file has no signature {signature!r}. It has {list(self.signatures)}."
            )
        return self.signatures[signature]


def read_header(source: Path | bytes) -> Header:
    if isinstance(source, bytes):
        return _parse(source)
    with source.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return _parse(content)


def _parse(content: bytes | mmap.mmap) -> Header:
    if content[4:8] != b"TFL3":
        raise ValueError("it is not a .tflite file")
    root = fb.Model.GetRootAs(content)
    main = root.Subgraphs(0)
    inputs, outputs = _items(main, "Inputs"), _items(main, "Outputs")
    declared = {s.SignatureKey().decode(): s for s in _items(root, "SignatureDefs")}
    signatures = {key: _ports(root, signature) for key, signature in declared.items()}
    subgraphs = {key: signature.SubgraphIndex() for key, signature in declared.items()}
    if not declared:
        signatures[DEFAULT_SIGNATURE] = Ports(_by_name(main, inputs), _by_name(main, outputs))
        subgraphs[DEFAULT_SIGNATURE] = 0
    codes = [_op_name(code) for code in _items(root, "OperatorCodes")]
    return Header(
        signatures,
        subgraphs,
        bool(declared),
        inputs,
        outputs,
        list(dict.fromkeys(codes)),
        _variable_count(root, codes),
        any(buffer.Offset() > 1 for buffer in _items(root, "Buffers")),
        root.ExternalBuffersLength() > 0,
    )


def _items(table: Any, field: str) -> list[Any]:
    return [getattr(table, field)(i) for i in range(getattr(table, f"{field}Length")())]


def _op_name(code: Any) -> str:
    name = OP_NAMES.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "an unknown op")
    return str(code.CustomCode().decode()) if name == "CUSTOM" else name


def _variable_count(root: Any, codes: list[str]) -> int:
    if "VAR_HANDLE" not in codes:
        return 0
    names = set()
    for graph in _items(root, "Subgraphs"):
        for node in _items(graph, "Operators"):
            if codes[node.OpcodeIndex()] == "VAR_HANDLE":
                options = fb.OperatorT.InitFromObj(node).builtinOptions
                names.add((options.container or b"", options.sharedName))
    return len(names)


def _ports(root: Any, signature: Any) -> Ports:
    graph = root.Subgraphs(signature.SubgraphIndex())
    inputs, outputs = (
        {entry.Name().decode(): _port(graph, entry.TensorIndex()) for entry in entries}
        for entries in (_items(signature, "Inputs"), _items(signature, "Outputs"))
    )
    return Ports(inputs, outputs)


def _by_name(graph: Any, indices: list[int]) -> dict[str, Port]:
    return {(graph.Tensors(i).Name() or b"tensor").decode(): _port(graph, i) for i in indices}


def _port(graph: Any, index: int) -> Port:
    tensor = graph.Tensors(index)
    dtype = numpy_type(TYPE_NAMES[tensor.Type()])
    shape, quantization = tuple(_items(tensor, "Shape")), tensor.Quantization()
    scaled = quantization and quantization.ScaleLength() == 1 and quantization.Scale(0)
    if not scaled or dtype.name not in numerics.LIMITS:
        return Port(index, dtype, shape)
    zero_point = quantization.ZeroPoint(0) if quantization.ZeroPointLength() else 0
    return Port(index, dtype, shape, Quantization.per_tensor(quantization.Scale(0), zero_point))
