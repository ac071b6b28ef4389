"""C source that puts a .tflite file on a microcontroller.

Names from the model appear only in escaped string literals, never in identifiers or comments.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.execution.header import Header, read_header
from quantkit.execution.ports import Port
from quantkit.ir import Array, Quantization
from quantkit.targets import c_templates
from quantkit.targets.micro_ops import RESOLVER_METHODS

_SOURCE_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")
_C_TYPES = {"float32": "float", "bool": "uint8_t"} | {
    f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_BYTES = [f"0x{value:02x}" for value in range(256)]


@dataclass(frozen=True)
class _Edge:
    """An input or output, with its values in each test call as the tensor holds them."""

    # Such as "input0".
    label: str
    name: str
    port: Port
    values: list[Array]


def c_source_paths(path: Path) -> tuple[Path, Path, Path]:
    """The data's source, its header, and the header that sets up the interpreter."""
    if path.suffix.lower() not in _SOURCE_SUFFIXES or not re.fullmatch(r"[\w .+-]+", path.name):
        raise QuantkitError(
            f"Cannot write C source to {str(path)!r}. Give a name such as model.cc: letters, "
            f"digits, spaces and . _ + - only, ending in {', '.join(_SOURCE_SUFFIXES)}."
        )
    return path, path.with_suffix(".h"), path.with_name(f"{path.stem}_interpreter.h")


def c_sources(
    path: Path,
    content: bytes,
    arena_bytes: int,
    calls: Sequence[tuple[Mapping[str, Array], Mapping[str, Array]]],
) -> dict[Path, str]:
    """The text of each of `c_source_paths(path)`, for the .tflite file `content`.

    `calls` hold the real inputs and outputs of the first calls of the freshly loaded model, by the
    names in its signature.
    """
    paths, header = c_source_paths(path), read_header(content)
    if header.has_appended_constants or header.has_separate_constants:
        raise QuantkitError("C source needs inline constants. Use --constants inline.")
    ports = header.ports(next(key for key, graph in header.subgraphs.items() if graph == 0))
    inputs = _edges("input", header.main_inputs, ports.inputs, [feed for feed, _ in calls])
    results = _edges(
        "output", header.main_outputs, ports.outputs, [outputs for _, outputs in calls]
    )
    name, methods = _identifier(path.stem), _resolver_methods(header)
    fields = {
        "name": name,
        "NAME": name.upper(),
        "header": paths[1].name,
        "size": len(content),
        "arena": arena_bytes,
        "arena_note": c_templates.NPU_ARENA if "ethos-u" in header.ops else c_templates.HOST_ARENA,
        "variables": header.variable_count,
        "call_count": len(calls),
        "input_count": len(inputs),
        "output_count": len(results),
        "edges": "\n".join(_declaration(name, edge) for edge in inputs + results),
        "bytes": _rows([_BYTES[value] for value in content], 16),
        "test_data": "\n".join(_definition(name, edge) for edge in inputs + results),
        "comparisons": "".join(_comparison(name, i) for i in range(len(results))),
        "op_count": max(len(methods), 1),
        "additions": "".join(f"  TF_LITE_ENSURE_STATUS(resolver.{m}());\n" for m in methods),
        "variable_setup": _variable_setup(name) if header.variable_count else "",
        "copies": "".join(_copies(name, inputs)),
        "results": ", ".join(f"interpreter.output({i})->data.data" for i in range(len(results))),
    }
    templates = c_templates.SOURCE, c_templates.HEADER, c_templates.INTERPRETER
    return {p: Template(text).substitute(fields) for p, text in zip(paths, templates, strict=True)}


def _edges(
    kind: str, order: list[int], ports: Mapping[str, Port], calls: Sequence[Mapping[str, Array]]
) -> list[_Edge]:
    """In the order of `interpreter.input(i)` or `output(i)`."""
    by_index = {port.index: name for name, port in ports.items()}
    edges = []
    for position, index in enumerate(order):
        name = by_index[index]
        port = ports[name]
        if port.dtype.name not in _C_TYPES:
            raise QuantkitError(f"C source cannot hold the {kind} {name!r}: it is not a number.")
        held = [port.encode(values[name]).ravel() for values in calls]
        edges.append(_Edge(f"{kind}{position}", name, port, held))
    return edges


def _resolver_methods(header: Header) -> list[str]:
    if missing := [op for op in header.ops if op not in RESOLVER_METHODS]:
        raise QuantkitError(
            f"Cannot write C source: TFLite Micro has no {', '.join(map(repr, missing))}. "
            "Quantize with --target micro."
        )
    return sorted(RESOLVER_METHODS[op] for op in header.ops)


def _declaration(name: str, edge: _Edge) -> str:
    port, macro = edge.port, f"{name}_{edge.label}".upper()
    quantization = port.quantization or Quantization.per_tensor(1)
    constants = {
        "NAME": _string(edge.name),
        "RANK": len(port.shape),
        "SHAPE": "{" + ", ".join(map(str, port.shape or (1,))) + "}",
        "SIZE": edge.values[0].size,
        "SCALE": _number(quantization.scale[0]),
        "ZERO_POINT": f"({quantization.zero_point[0]})",
    }
    return (
        "".join(f"#define {macro}_{key} {value}\n" for key, value in constants.items())
        + f"typedef {_C_TYPES[port.dtype.name]} {name}_{edge.label}_t;\n"
        + f"extern const {name}_{edge.label}_t {name}_test_{edge.label}[{macro}_SIZE];\n"
        + f"extern const {name}_{edge.label}_t* const {name}_test_{edge.label}_calls"
        + f"[{name.upper()}_TEST_CALL_COUNT];\n"
    )


def _definition(name: str, edge: _Edge) -> str:
    kind, first = f"const {name}_{edge.label}_t", f"{name}_test_{edge.label}"
    arrays = [first, *(f"{first}_{call}" for call in range(1, len(edge.values)))]
    text = ""
    for array, values in zip(arrays, edge.values, strict=True):
        rows = _rows([_number(value) for value in values], 6)
        text += f"{'' if array == first else 'static '}{kind} {array}[] = {{\n{rows}\n}};\n"
    return f"{text}{kind}* const {first}_calls[] = {{\n{_rows(arrays, 2)}\n}};\n"


def _comparison(name: str, position: int) -> str:
    return Template(c_templates.COMPARISON).substitute(name=name, NAME=name.upper(), i=position)


def _variable_setup(name: str) -> str:
    return Template(c_templates.VARIABLES).substitute(NAME=name.upper())


def _copies(name: str, inputs: list[_Edge]) -> Iterator[str]:
    for position, edge in enumerate(inputs):
        array = f"{name}_test_{edge.label}"
        yield (
            f"    std::memcpy(interpreter.input({position})->data.data, {array}_calls[call],\n"
            f"                sizeof {array});\n"
        )


def _identifier(stem: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", stem.lower()).strip("_")
    return name if name[:1].isalpha() else f"model_{name}".rstrip("_")


def _string(text: str) -> str:
    """A literal in which nothing can end the string, start a comment or form a trigraph."""
    plain = re.compile(rb"[\w .:;,+-]")
    pieces = (chr(b) if plain.match(bytes([b])) else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(pieces)}"'


def _number(value: np.generic) -> str:
    if not isinstance(value, np.floating):
        return str(int(value.item()))
    if np.isnan(value):
        return "NAN"
    if np.isinf(value):
        return "INFINITY" if value > 0 else "-INFINITY"
    return f"{np.format_float_scientific(value, trim='0')}f"


def _rows(items: Sequence[str], width: int) -> str:
    rows = (", ".join(items[start : start + width]) for start in range(0, len(items), width))
    return "\n".join(f"    {row}," for row in rows)
