"""How LiteRT divides a graph between XNNPACK and its own, far slower, kernels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")


class Division(NamedTuple):
    # How many runs of ops XNNPACK took.
    pieces: int
    # The op of each node that it declined, by the name of the node's first output.
    declined: Mapping[str, str]


def division_of(ops: Sequence[Mapping[str, Any]], names: Mapping[int, str]) -> Division:
    """From an interpreter's op list, in which a DELEGATE row follows the ops that it stands for."""
    pieces = [op for op in ops if op["op_name"] == "DELEGATE"]
    left = {
        int(op["outputs"][0]): op
        for op in ops
        if op["op_name"] != "DELEGATE" and len(op["outputs"])
    }
    first_output = {int(tensor): first for first, op in left.items() for tensor in op["outputs"]}
    for piece in pieces:
        pending = list(piece["outputs"])
        while pending:
            tensor = pending.pop()
            if tensor not in piece["inputs"] and (
                op := left.pop(first_output.get(tensor, -1), None)
            ):
                pending += list(op["inputs"])
    declined = {names.get(first, ""): op["op_name"] for first, op in left.items()}
    return Division(len(pieces), {n: op for n, op in declined.items() if op not in _CONVERSIONS})
