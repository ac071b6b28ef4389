"""What a model remembers between calls, held in Python so that it can be copied and reset."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantkit.execution.stepping.segment import ProbeError
from quantkit.ir import Array, Graph, Node, Tensor
from quantkit.ir.flow import variable_key


@dataclass
class State:
    """Values are replaced but never written in place, so copies share them."""

    # Resource variables and hash tables, by the value that stands for their handle.
    resources: dict[Any, Any] = field(default_factory=dict)
    variable_tensors: dict[Tensor, Array] = field(default_factory=dict)
    # The outputs of state pairs, by the name of the input that they go to.
    fed_back: dict[str, Array] = field(default_factory=dict)
    initialized: set[Graph] = field(default_factory=set)

    def copy(self) -> "State":
        return State(
            dict(self.resources),
            dict(self.variable_tensors),
            dict(self.fed_back),
            set(self.initialized),
        )


def initial_value(tensor: Tensor) -> Any:
    """What a tensor holds before anything writes it: its constant, or the runtime's reset value."""
    if tensor.data is None:
        zero = tensor.quantization.zero_point[0] if tensor.quantization else 0
        return np.full(tensor.allocated_shape, zero, tensor.dtype)
    if tensor.dtype != "string":
        return tensor.data
    # Strings are stored as a count, the offsets of their ends, and then the characters.
    raw = tensor.data.tobytes()
    offsets = np.frombuffer(raw, "<i4", int.from_bytes(raw[:4], "little") + 1, 4)
    strings = [raw[start:end] for start, end in itertools.pairwise(offsets)]
    return np.array(strings, np.bytes_).reshape(tensor.allocated_shape)


def _read_variable(state: State, node: Node, handle: Any) -> list[Any]:
    if handle not in state.resources:
        raise ProbeError(f"READ_VARIABLE {node.name!r} reads a variable that has no value yet.")
    return [state.resources[handle]]


def _assign_variable(state: State, node: Node, handle: Any, value: Array) -> list[Any]:
    state.resources[handle] = value
    return []


def _import_table(state: State, node: Node, handle: Any, keys: Array, values: Array) -> list[Any]:
    # As in the runtime, only the first import counts.
    state.resources.setdefault(handle, dict(zip(keys.flat, values.flat, strict=True)))
    return []


def _find(state: State, node: Node, handle: Any, keys: Array, default: Array) -> list[Any]:
    table = state.resources.get(handle, {})
    found = [table.get(key, default.flat[0]) for key in keys.flat]
    return [np.array(found, default.dtype.type).reshape(keys.shape)]


# Each takes the state, the node and its operands, and returns the node's results.
STATE_OPS: dict[str, Callable[..., list[Any]]] = {
    "VAR_HANDLE": lambda state, node: [variable_key(node)],
    "READ_VARIABLE": _read_variable,
    "ASSIGN_VARIABLE": _assign_variable,
    "HASHTABLE": lambda state, node: [node.options.get("table_id", 0)],
    "HASHTABLE_IMPORT": _import_table,
    "HASHTABLE_FIND": _find,
    "HASHTABLE_SIZE": lambda state, node, handle: [
        np.array([len(state.resources.get(handle, ()))], np.int64)
    ],
}
