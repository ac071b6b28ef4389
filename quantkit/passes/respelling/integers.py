"""Rid a model of the int64 work that it can do without, since small runtimes lack the kernels."""

import numpy as np

from quantkit.ir import Model, Node, Tensor
from quantkit.ir.flow import Variable, variables
from quantkit.ir.schema import TYPE_CODES
from quantkit.ops import op_names, selects
from quantkit.partition import Partition
from quantkit.passes.dead_code import drop_idle_initializers, prune

# Besides those that only move values. Indices and counts stay far below 2³¹ through these.
_MODEST = op_names(
    """ADD ARG_MAX ARG_MIN CAST EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL SHAPE SUB
    SUM"""
)
_LARGEST_CONSTANT = 2**24
_TYPE_OPTIONS = ("in_data_type", "out_data_type", "out_type", "output_type")


def narrow_integers(model: Model) -> None:
    """Make int32 of each stretch of int64 tensors that the app neither feeds nor reads."""
    for graph in model.graphs:
        stretches = Partition[Tensor]()
        for node in graph.nodes:
            stretches.join([tensor for tensor in node.tensors if tensor.dtype == "int64"])
        for tensors in stretches.sets():
            nodes = {node for t in tensors for node in (t.producer, *t.readers) if node}
            if all(map(_may_narrow, tensors)) and all(map(_is_modest, nodes)):
                _narrow(tensors, nodes)


def _may_narrow(tensor: Tensor) -> bool:
    if tensor.is_returned or tensor.quantization:
        return False
    if tensor.data is None:
        return tensor.producer is not None
    return bool(((tensor.data > -_LARGEST_CONSTANT) & (tensor.data < _LARGEST_CONSTANT)).all())


def _is_modest(node: Node) -> bool:
    if node.op == "CAST":
        return node.input(0).dtype not in ("uint32", "uint64")
    return node.op in _MODEST or selects(node)


def _narrow(tensors: list[Tensor], nodes: set[Node]) -> None:
    for tensor in tensors:
        tensor.dtype = "int32"
        tensor.data = None if tensor.data is None else tensor.data.astype(np.int32)
    for node in nodes:
        wide = [key for key in _TYPE_OPTIONS if node.options.get(key) == TYPE_CODES["int64"]]
        node.options |= dict.fromkeys(wide, TYPE_CODES["int32"])


def drop_idle_counters(model: Model) -> None:
    """Keras's random layers step an int64 seed on each call, though inference never uses it."""
    found = variables(model)
    if any(len(variable.keys) != 1 for variable in found):
        return
    idle = [variable for variable in found if _is_idle_counter(variable)]
    dropped = {node for variable in idle for node in (*variable.reads, *variable.assignments)}
    dropped |= {node for variable in idle for node in _updates(variable)}
    if not dropped:
        return
    for graph in model.graphs:
        graph.nodes = [node for node in graph.nodes if node not in dropped]
    prune(model)
    drop_idle_initializers(model)


def _updates(variable: Variable) -> list[Node]:
    """All that its values reach within a call."""
    reached = list(variable.reads)
    for node in reached:
        reached += {reader for t in node.outputs for reader in t.readers}.difference(reached)
    return reached


def _is_idle_counter(variable: Variable) -> bool:
    own = {*variable.reads, *variable.assignments}
    return all(node.input(1).dtype == "int64" for node in variable.assignments) and all(
        (node in own or not node.has_effects()) and not any(t.is_returned for t in node.outputs)
        for node in _updates(variable)
    )
