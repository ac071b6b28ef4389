"""Parse tf.train.Example, and the tensors that tf.io.serialize_tensor puts into one."""

import math
from functools import cache
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from quantkit.ir import Array

# The fields that we read, as (name, type, repeated) by number. A map is a list of entries.
_MESSAGES: dict[str, dict[int, tuple[str, str, bool]]] = {
    "Example": {1: ("features", "Features", False)},
    "Features": {1: ("entries", "Entry", True)},
    "Entry": {1: ("key", "string", False), 2: ("feature", "Feature", False)},
    "Feature": {
        1: ("bytes", "Bytes", False),
        2: ("floats", "Floats", False),
        3: ("ints", "Ints", False),
    },
    "Bytes": {1: ("values", "bytes", True)},
    "Floats": {1: ("values", "float", True)},
    "Ints": {1: ("values", "int64", True)},
    "Tensor": {
        1: ("dtype", "int32", False),
        2: ("shape", "Shape", False),
        4: ("content", "bytes", False),
    },
    "Shape": {2: ("axes", "Axis", True)},
    "Axis": {1: ("size", "int64", False)},
}
# By their numbers in TensorFlow's DataType.
_DTYPES = {1: "<f4", 2: "<f8", 3: "<i4", 4: "u1", 5: "<i2", 6: "i1", 9: "<i8", 10: "?", 19: "<f2"}


def parse_example(content: bytes) -> dict[str, Array | list[bytes]]:
    features: dict[str, Array | list[bytes]] = {}
    for entry in _message("Example").FromString(content).features.entries:
        feature = entry.feature
        if feature.HasField("bytes"):
            features[entry.key] = list(feature.bytes.values)
        elif feature.HasField("floats"):
            features[entry.key] = np.array(feature.floats.values, np.float32)
        else:
            features[entry.key] = np.array(feature.ints.values, np.int64)
    return features


def parse_tensor(content: bytes) -> Array | None:
    """None if the bytes are anything else."""
    try:
        tensor = _message("Tensor").FromString(content)
    except DecodeError:
        return None
    shape = [axis.size for axis in tensor.shape.axes]
    if tensor.dtype not in _DTYPES or min(shape, default=1) < 1:
        return None
    dtype = np.dtype(_DTYPES[tensor.dtype])
    if len(tensor.content) != math.prod(shape) * dtype.itemsize:
        return None
    return np.frombuffer(tensor.content, dtype).reshape(shape)


@cache
def _message(name: str) -> Any:
    # A pool of our own cannot clash with TensorFlow's definitions.
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, (field_name, kind, repeated) in fields.items():
            label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field_name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
