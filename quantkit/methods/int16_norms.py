"""Spell a norm's variance so that int16 can hold it.

SQUARED_DIFFERENCE has no int16 kernel, and in int8 nearly every square beside an outlier's is zero.
Squares span twice the decades of their roots, and LiteRT's int16 RSQRT is a table of 256 straight
pieces, so even int16 fails the quiet rows of a norm whose rows differ much. There the rows are
brought to about one size, and a second pass takes the variance again and corrects the first.
"""

import math
from dataclasses import replace

from quantkit.ir import Node, Tensor
from quantkit.methods.method import Method
from quantkit.numerics import Interval
from quantkit.plan import Layer
from quantkit.precision import INT8, INT16X8
from quantkit.working.copy import WorkingCopy
from quantkit.working.observed import Observed

# One pass will do while the least variance is this near to the largest, and to the largest square.
_SPREAD_OF_VARIANCES, _SPREAD_OF_SQUARES = 32, 2048
# The first pass leaves alone the rows whose variance is this far below the largest.
_FIRST_PASS_SPREAD = 128
# What a row's mean square may come to after it, with its error.
_MOST_AFTER_FIRST_PASS = 1.5
# The table follows no further.
_MOST_IN_SECOND_PASS = 12


def _respell(work: WorkingCopy) -> None:
    for node in _narrow_squares(work):
        _as_product(work, node)
    for node in _roots(work):
        _in_two_passes(work, node)


def _is_int16(work: WorkingCopy, node: Node | None) -> bool:
    return node is not None and work.precision(node) == INT16X8 and not work.rule(node).output_range


def _narrow_squares(work: WorkingCopy) -> list[Node]:
    """Those that fell back to int8, though their readers are int16."""
    return [
        node
        for node, layer in work.layers.items()
        if (node.op, layer.precision) == ("SQUARED_DIFFERENCE", INT8)
        and not work.rule(node).origin
        and any(_is_int16(work, reader) for reader in node.outputs[0].readers)
    ]


def _roots(work: WorkingCopy) -> list[Node]:
    return [node for node in work.layers if node.op == "RSQRT" and _is_int16(work, node)]


def _layer(work: WorkingCopy, like: Node) -> Layer:
    return replace(work.layers[like], methods=[INT16_NORMS.name])


def _as_product(work: WorkingCopy, node: Node) -> None:
    square, nodes = node.outputs[0], list[Node]()
    layer = _layer(work, next(reader for reader in square.readers if _is_int16(work, reader)))
    order = node.graph.nodes.index
    # A norm has the difference already, for its result.
    same = (n for n in node.input(0).readers if (n.op, n.inputs) == ("SUB", node.inputs))
    if twin := next((n for n in same if n.activation == "NONE" and order(n) < order(node)), None):
        difference = twin.outputs[0]
    else:
        difference, reach = work.like(square, "difference"), math.sqrt(work.interval(square)[1])
        work.observed[difference.name] = Observed((-reach, reach))
        nodes.append(Node("SUB", node.inputs, [difference]))
    work.replace_node(node, [*nodes, Node("MUL", [difference] * 2, [square])], layer)


def _variance_before(work: WorkingCopy, root: Node) -> tuple[Node, float] | None:
    """The MEAN and the epsilon, if it computes rsqrt(mean(x * x) + epsilon) in int16."""
    node, epsilon = root.input(0).producer, 0.0
    if node and node.op == "ADD" and node.activation == "NONE":
        term, constant = sorted(node.operands, key=lambda tensor: tensor.data is not None)
        if constant.data is None or constant.data.size != 1:
            return None
        node, epsilon = term.producer, constant.data.item()
    if not (node and node.op == "MEAN" and node.options.get("keep_dims") and epsilon >= 0):
        return None
    square = node.input(0).producer
    is_square = square and square.op == "MUL" and square.input(0) is square.input(1)
    return (node, epsilon) if is_square and _is_int16(work, square) else None


def _in_two_passes(work: WorkingCopy, root: Node) -> None:
    """rsqrt(mean(x^2) + e) = r * rsqrt(mean((r x)^2) + e r^2), for any positive r."""
    if not (found := _variance_before(work, root)):
        return
    (mean, epsilon), result = found, root.outputs[0]
    square, variance = mean.input(0), mean.outputs[0]
    least, most = work.interval(root.input(0))
    peak = work.interval(square)[1]
    if most <= _SPREAD_OF_VARIANCES * least and peak <= _SPREAD_OF_SQUARES * least:
        return
    nodes: list[Node] = []

    def add(op: str, inputs: list[Tensor], like: Tensor, name: str, seen: Interval) -> Tensor:
        output = work.like(like, name)
        work.observed[output.name] = Observed(seen)
        nodes.append(Node(op, inputs, [output], mean.options if op == "MEAN" else {}))
        return output

    floor = most / _FIRST_PASS_SPREAD
    gain = (least + floor) ** -0.5
    count = math.prod(square.typical_shape) / math.prod(variance.typical_shape)
    reach = gain * math.sqrt(peak)
    if square.shape and variance.shape and _has_fixed_rows(square.shape, variance.shape):
        reach = min(reach, math.sqrt(count))
    assert square.producer is not None
    x, near_one = square.producer.input(0), (0.0, _MOST_AFTER_FIRST_PASS)
    offset = work.constant(result, floor + epsilon)
    rough = add("ADD", [variance, offset], variance, "floored", (0.0, most + floor))
    rough = add("RSQRT", [rough], variance, "rough", (0.0, gain))
    even = add("MUL", [x, rough], square, "even", (-reach, reach))
    even = add("MUL", [even, even], square, "again", (0.0, reach**2))
    rest = add("MEAN", [even, mean.input(1)], variance, "again", near_one)
    if epsilon:
        share = epsilon * gain**2
        term = add("MUL", [rough, rough], variance, "rough_square", (0.0, gain**2))
        term = add("MUL", [term, work.constant(result, epsilon)], variance, "epsilon", (0.0, share))
        rest = add("ADD", [rest, term], variance, "rest", near_one)
    # A constant row's result is vast, and of no account: it multiplies zeros.
    highest = min(work.interval(result)[1], _MOST_IN_SECOND_PASS * gain)
    fine = add("RSQRT", [rest], variance, "fine", (0.0, max(highest / gain, 1.0)))
    work.observed[result.name] = Observed((0.0, highest))
    nodes.append(Node("MUL", [rough, fine], [result]))
    unread = root.input(0).producer
    work.replace_node(root, nodes, _layer(work, root))
    if unread and unread is not mean and not unread.outputs[0].uses:
        unread.graph.nodes = [node for node in unread.graph.nodes if node is not unread]
        del work.layers[unread]


def _has_fixed_rows(shape: tuple[int, ...], reduced: tuple[int, ...]) -> bool:
    return all(size > 0 or kept < 0 for size, kept in zip(shape, reduced, strict=True))


INT16_NORMS: Method = Method(
    "int16-norms",
    applies=lambda work: bool(_narrow_squares(work) or _roots(work)),
    safe_untried=lambda precision: precision == INT16X8,
    with_wide_types=True,
    rescale=_respell,
)
