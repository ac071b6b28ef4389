"""Respell the ops that an older release has only in another form. Each form is exact."""

from dataclasses import dataclass

import numpy as np

from quantkit.ir import Model, Node, Tensor
from quantkit.ops import gathers_rows
from quantkit.passes.respelling import Respelling, Shortfall, plain_layers, ranks, respell
from quantkit.passes.respelling.draft import Draft, count, shape_of, values
from quantkit.passes.respelling.rule import Demand
from quantkit.precision import FLOAT, Precision
from quantkit.targets.older import OlderTarget


@dataclass(frozen=True)
class _Undiminished:
    """The demand that each op keeps the precision that the newest release would give it.

    It must also run in float, where widening, speed, a mixture or a budget may yet put it.
    """

    target: OlderTarget
    asked: Demand

    def wanted(self, node: Node) -> Precision:
        return self.asked.wanted(node)

    def shortfall(self, node: Node, in_place_of: Node) -> Shortfall:
        loses = self.target.loses(node, self.wanted(in_place_of))
        may_be_float = self.asked.unquantizable(in_place_of) < Shortfall.REFUSED
        refused = loses or (may_be_float and self.target.refusal(node, FLOAT))
        return Shortfall.REFUSED if refused else Shortfall.NONE

    def unquantizable(self, node: Node) -> Shortfall:
        return Shortfall.NONE

    def lacks_wanted(self, node: Node) -> bool:
        return False


def _activation_apart(draft: Draft, node: Node) -> Tensor | None:
    if node.activation == "NONE" or not draft.demand.wanted(draft.node).weights.block:
        return None
    options = node.options | {"fused_activation_function": "NONE"}
    y = draft.op(node.op, *node.inputs, shape=shape_of(node.outputs[0]), **options)
    return draft.op(node.activation, y)


def _as_convolution(draft: Draft, node: Node) -> Tensor | None:
    """Convolutions had a scale for each channel years before dense layers did."""
    weights, bias = values(node.input(1)), node.optional_input(2)
    tables = (other.input(0) for other in draft.editor.nodes("GATHER") if gathers_rows(other))
    # Weights that are also a table would be stored twice.
    if draft.demand.wanted(draft.node).weights.block or weights.shape in (t.shape for t in tables):
        return None
    (units, size), shape = weights.shape, shape_of(node.input(0))
    rows = -1 if -1 in shape else count(shape) // size
    pixels = draft.reshape(node.input(0), (rows, 1, 1, size))
    operands = pixels, weights.reshape(units, 1, 1, size), bias or np.zeros(units, np.float32)
    steps = {"padding": "VALID", "stride_w": 1, "stride_h": 1}
    y = draft.op("CONV_2D", *operands, shape=(rows, 1, 1, units), dtype="float32", **steps)
    return draft.reshape(y, shape_of(node.outputs[0]))


def _difference_squared(draft: Draft, node: Node) -> Tensor:
    """The oldest SUB broadcasts over 5 axes, and its ADD over 6."""
    x, y = node.operands
    if len(shape_of(node.outputs[0])) > 5:
        difference = draft.op("ADD", x, draft.op("NEG", y))
    else:
        difference = draft.op("SUB", x, y)
    return draft.op("MUL", difference, difference)


_BROADCASTING = """ADD DIV EQUAL FLOOR_DIV FLOOR_MOD GREATER GREATER_EQUAL LESS LESS_EQUAL MAXIMUM
    MINIMUM MUL NOT_EQUAL POW PRELU SELECT_V2 SQUARED_DIFFERENCE SUB"""
# Plans record the release, and not these.
_FORMS = (
    Respelling("activation", "FULLY_CONNECTED", _activation_apart, activates=True),
    Respelling("rows", "FULLY_CONNECTED", plain_layers.dense_on_rows),
    Respelling("convolution", "FULLY_CONNECTED", _as_convolution),
    Respelling("merged-axes", _BROADCASTING, ranks.elementwise),
    Respelling("difference", "SQUARED_DIFFERENCE", _difference_squared),
    Respelling("merged-softmax", "SOFTMAX", ranks.softmax),
)


def respell_for_release(
    model: Model, target: OlderTarget, demand: Demand, pinned: list[Node]
) -> None:
    respell(model, _Undiminished(target, demand), lambda *_: True, pinned, _FORMS)
