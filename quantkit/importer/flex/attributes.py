"""Read a Flex op's attributes, which are in a NodeDef inside a flexbuffer, without TensorFlow."""

import struct
from functools import cache
from typing import Any

from flatbuffers import flexbuffers
from google.protobuf import descriptor_pb2, message_factory, text_format
from google.protobuf.message import DecodeError

from quantkit.importer.values.value import Unsupported
from quantkit.ir import Node

# The fields that we read. A map is a list of entries.
_NODE_DEF = """name: "flex_node.proto" package: "quantkit"
message_type { name: "NodeDef" field { name: "attr" number: 5 label: 3 type_name: "Entry" } }
message_type { name: "Entry"
    field { name: "key" number: 1 label: 1 type: TYPE_STRING }
    field { name: "value" number: 2 label: 1 type_name: "Attribute" } }
message_type { name: "Attribute"
    field { name: "list" number: 1 label: 1 type_name: "List" }
    field { name: "s" number: 2 label: 1 type: TYPE_BYTES }
    field { name: "i" number: 3 label: 1 type: TYPE_INT64 }
    field { name: "f" number: 4 label: 1 type: TYPE_FLOAT }
    field { name: "b" number: 5 label: 1 type: TYPE_BOOL } }
message_type { name: "List" field { name: "i" number: 3 label: 3 type: TYPE_INT64 } }
"""


def read_attributes(node: Node) -> dict[str, Any]:
    """Numbers, flags, text and lists of integers, by name."""
    if "custom_options" not in node.carried:
        return {}
    try:
        content = flexbuffers.GetRoot(node.carried["custom_options"]).AsVector[1].AsStringBytes
        entries = _node_def().FromString(bytes(content)).attr
    except (DecodeError, LookupError, TypeError, ValueError, struct.error) as error:
        raise Unsupported("its attributes are corrupt") from error
    return {e.key: _plain(field.name, x) for e in entries for field, x in e.value.ListFields()}


def _plain(kind: str, value: Any) -> Any:
    if kind == "list":
        return list(value.i)
    return value.decode(errors="replace") if kind == "s" else value


@cache
def _node_def() -> Any:
    file = text_format.Parse(_NODE_DEF, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([file])["quantkit.NodeDef"]
