"""Ranges for the tensors that a respelling adds around a layer, where statistics lack them."""

from quantkit.ir import Model
from quantkit.ops import op_names, real_activations
from quantkit.working.observed import Observed

_MOVES = frozenset(op_names("BROADCAST_TO CONCATENATION PAD PADV2 RESHAPE STRIDED_SLICE TRANSPOSE"))
# Each value that these read is in their result, or is one that they have no use for.
_SHOWN_BY_RESULT = _MOVES | frozenset(op_names("RELU RELU6"))


def fill_moved_ranges(model: Model, observed: dict[str, Observed]) -> None:
    """From the op that reads a tensor if that only moves it, or else from the one that wrote it."""
    moves = [node for node in model.nodes() if node.op in _SHOWN_BY_RESULT]
    for node in reversed(moves):
        if seen := observed.get(node.name):
            for tensor in real_activations(node.operands):
                if tensor.producer and tensor.readers == [node]:
                    observed.setdefault(tensor.name, Observed(seen.interval))
    for node in moves:
        sources = real_activations(node.operands)
        keeps_range = node.op in _MOVES - {"CONCATENATION", "PADV2"} or len(set(node.operands)) == 1
        if sources and keeps_range and (seen := observed.get(sources[0].name)):
            observed.setdefault(node.name, Observed(seen.interval))
