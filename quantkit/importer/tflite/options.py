"""Read an op's options table, refusing one that the installed schema would read only in part."""

import struct
from functools import cache
from types import SimpleNamespace
from typing import Any

from ai_edge_litert import schema_py_generated as fb

from quantkit.importer.tflite.errors import CorruptFileError, UnsupportedFeatureError
from quantkit.ir import Node, schema

_TABLE_NAMES = schema.by_code(schema.OPTION_TABLES), schema.by_code(schema.OPTION_TABLES_2)
_ENUM_NAMES = {option: schema.by_code(members) for option, members in schema.ENUM_OPTIONS.items()}


def read_options(operator: Any, node: Node) -> dict[str, Any] | None:
    """By snake-case name, with subgraphs still as indices. None if the op's table is absent."""
    wanted = schema.options_table(node.op)
    kinds = operator.BuiltinOptionsType(), operator.BuiltinOptions2Type()
    found = [names.get(kind) for names, kind in zip(_TABLE_NAMES, kinds, strict=True)]
    if None in found:
        raise _unknown(node)
    if wanted is None:
        return {}
    fields = schema.option_fields(wanted)
    table = operator.BuiltinOptions() if found[0] == wanted else operator.BuiltinOptions2()
    # The runtime, too, takes another op's table for none at all.
    if wanted not in found or table is None:
        if any(map(schema.is_subgraph_field, fields)):
            raise CorruptFileError(f"{node.op} {node.name!r} names no subgraph")
        return None
    if _has_unknown_fields(table, wanted):
        raise _unknown(node)
    options = getattr(fb, f"{wanted}T").InitFromBuf(table.Bytes, table.Pos)
    values = {name: getattr(options, field) for name, field in fields.items()}
    for name, members in _ENUM_NAMES.items():
        if isinstance(values.get(name), int):
            if values[name] not in members:
                raise _unknown(node)
            values[name] = members[values[name]]
    return {name: value for name, value in values.items() if value is not None}


def _unknown(node: Node) -> UnsupportedFeatureError:
    return UnsupportedFeatureError(
        f"{node.op} {node.name!r} has options that are not in the installed schema"
    )


def _has_unknown_fields(table: Any, name: str) -> bool:
    """Whether a newer schema wrote fields that the object API would drop."""
    vtable = table.Pos - struct.unpack_from("<i", table.Bytes, table.Pos)[0]
    (end,) = struct.unpack_from("<H", table.Bytes, vtable)
    return any(bytes(table.Bytes[vtable + 4 + 2 * _slot_count(name) : vtable + end]))


@cache
def _slot_count(name: str) -> int:
    """Deprecated fields hold slots too, so ask the generated code how many it reserves."""
    counts: list[int] = []
    getattr(fb, f"{name}Start")(SimpleNamespace(StartObject=counts.append))
    return counts[0]
