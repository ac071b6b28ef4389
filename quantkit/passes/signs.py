"""Prove that a tensor holds no negative value, without samples."""

from collections.abc import Callable
from operator import attrgetter

from quantkit.ir import Node, Tensor
from quantkit.ops import op_names, selects

_NEVER_NEGATIVE = op_names(
    "ABS EXP LOGISTIC RELU RELU6 RELU_0_TO_1 RSQRT SOFTMAX SQRT SQUARE SQUARED_DIFFERENCE"
)
_KEEP_THE_SIGN = ("ADD", "ADD_N", "AVERAGE_POOL_2D", "CUMSUM", "DIV", "MEAN", "MUL", "SUM")
_FURTHEST_PROOF = 8


def is_never_negative(
    tensor: Tensor,
    producer: Callable[[Tensor], Node | None] = attrgetter("producer"),
    depth: int = _FURTHEST_PROOF,
) -> bool:
    """Whether that follows from the ops that compute it, whatever the inputs."""
    if tensor.data is not None:
        return bool((tensor.data >= 0).all())
    if not depth or not (node := producer(tensor)):
        return False
    if node.op in _NEVER_NEGATIVE or node.activation in _NEVER_NEGATIVE:
        return True
    if node.op == "MUL" and node.input(0) is node.input(1):
        return True
    proofs = (is_never_negative(x, producer, depth - 1) for x in node.operands if x.is_float)
    if node.op == "MAXIMUM":
        return any(proofs)
    return (node.op in _KEEP_THE_SIGN or selects(node)) and all(proofs)
