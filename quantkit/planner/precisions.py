"""Give each layer the precision that was asked for, or the nearest one that can be had."""

from collections.abc import Collection, Iterable
from itertools import accumulate

from quantkit.errors import QuantkitError
from quantkit.ir import Graph, Model, Node, Tensor
from quantkit.ir.flow import CARRIERS
from quantkit.numerics import activation_parameters
from quantkit.ops import OPS, weight_tensor
from quantkit.partition import Partition
from quantkit.plan import Layer
from quantkit.planner.choices import Choices
from quantkit.planner.constants import fit_float16, shrinkable_constants
from quantkit.planner.decisions import ENDS_A_LOOP, PICKS_AN_ARM, branch_deciders, loop_deciders
from quantkit.planner.draft import Draft
from quantkit.planner.request import Request
from quantkit.precision import (
    DYNAMIC_INT4,
    DYNAMIC_INT8,
    FLOAT,
    FP16,
    INT8,
    INT16X8,
    W4A8,
    WEIGHTS_INT8,
    Precision,
)

# These read only a tensor's shape, whatever its type.
SHAPE_READERS = frozenset({"SHAPE", "RANK"})
WIDENED = "8 bits cannot hold its values accurately enough"

_NEXT_BEST = {DYNAMIC_INT4: DYNAMIC_INT8, DYNAMIC_INT8: WEIGHTS_INT8, W4A8: INT8}
_MOST_NAMED = 8
# Of all weights, the most that keep 8 bits under w4a8: in depthwise layers, and in the smallest.
_DEPTHWISE_SHARE, _SMALL_SHARE = 0.1, 0.01


def wider(request: Request) -> Precision:
    """What an op falls back to when the recipe's activations are too coarse for it."""
    return INT16X8 if request.integer_only else request.target.wide


def assign_precisions(draft: Draft, widened: Collection[str]) -> None:
    """Fill `draft.layers`. `widened` names the nodes that need a wider type."""
    request, opaque = draft.request, _opaque_graphs(draft.model)
    spared = _spared_from_int4(draft.model, request.precision)
    deciding = dict.fromkeys(branch_deciders(draft.model), PICKS_AN_ARM)
    deciding |= {n: ENDS_A_LOOP for n in loop_deciders(draft.model) if not weight_tensor(n)}
    may_be_float = request.precision.static and not request.integer_only
    for graph in draft.model.graphs:
        for node in filter(_computes, graph.nodes):
            rule = draft.rule(node)
            if graph in opaque:
                wanted, reason = FLOAT, "it is inside an op that stays float"
            elif rule.precision:
                wanted, reason = rule.precision, f"set by {rule.origin}"
            elif node in deciding and may_be_float and not request.target.refusal(node, FLOAT):
                wanted, reason = FLOAT, deciding[node]
            elif node.name in widened and not request.target.refusal(node, wider(request)):
                wanted, reason = wider(request), WIDENED
            elif node in spared:
                wanted, reason = _NEXT_BEST[request.precision], spared[node]
            else:
                wanted, reason = request.precision, ""
            draft.layers[node] = settle(draft, node, wanted, reason)
    _leave_idle_moves_float(draft)


def _spared_from_int4(model: Model, precision: Precision) -> dict[Node, str]:
    """The layers to which 4 bits would do much harm or save little, each with the reason."""
    weights = {
        node: t.data for node in model.nodes() if (t := weight_tensor(node)) and t.data is not None
    }
    if precision == DYNAMIC_INT4:
        tables = {id(node.input(0).data) for node in model.nodes() if node.op == "GATHER"}
        tied = [n for n in weights if n.op == "EMBEDDING_LOOKUP" or id(weights[n]) in tables]
        return dict.fromkeys(tied, "embedding tables keep 8 bits")
    if precision != W4A8:
        return {}
    total = sum(data.size for data in weights.values())
    spared = [node for node in weights if node.op == "DEPTHWISE_CONV_2D"]
    if sum(weights[node].size for node in spared) > _DEPTHWISE_SHARE * total:
        spared = []
    others = sorted((n for n in weights if n not in spared), key=lambda node: weights[node].size)
    sizes = accumulate(weights[node].size for node in others)
    spared += [n for n, size in zip(others, sizes, strict=True) if size <= _SMALL_SHARE * total]
    return dict.fromkeys(spared, "it has so few weights that 4 bits would save little")


def override_precisions(draft: Draft, choices: Choices) -> dict[Node, Layer]:
    """A copy of the draft's layers, with the precisions that the choices set."""
    precisions = choices.precisions
    if unknown := precisions.keys() - {layer.name for layer in draft.layers.values()}:
        raise QuantkitError(
            f"The plan sets the precision of {min(unknown)!r}, and with its methods, target and "
            "samples there is no such layer. Remove that entry, or make a new plan."
        )
    layers = {}
    for node, old in draft.layers.items():
        wanted = precisions.get(old.name, old.precision)
        reason = choices.reasons.get(old.name, "set by the saved plan")
        new = old if wanted == old.precision else settle(draft, node, wanted, reason)
        layers[node] = Layer(old.name, old.op, new.precision, new.reason, list(old.methods))
    return layers


def settle(draft: Draft, node: Node, wanted: Precision, reason: str = "") -> Layer:
    precision = wanted if weight_tensor(node) else _without_weights(node, wanted)
    obstacles = []
    while precision != FLOAT and (obstacle := _obstacle(draft, node, precision)):
        obstacles.append(obstacle)
        avoids_float = precision == INT16X8 and wider(draft.request) == INT16X8
        precision = INT8 if avoids_float else _NEXT_BEST.get(precision, FLOAT)
    if precision == FLOAT and (obstacle := draft.request.target.refusal(node, FLOAT)):
        raise QuantkitError(
            f"{node.op} {node.name!r} would have to run in float ({[*obstacles, reason][0]}), but "
            f"{obstacle}. Try another recipe, or --target cpu."
        )
    return Layer(node.name, node.custom_code or node.op, precision, [*obstacles, reason][0])


def _without_weights(node: Node, wanted: Precision) -> Precision:
    """What a recipe means for an op that is no convolution, dense layer or lookup."""
    if wanted.static or wanted == FLOAT:
        return INT8 if wanted == W4A8 else wanted
    stored = FP16 if wanted == FP16 else WEIGHTS_INT8
    return stored if shrinkable_constants(node, stored) else FLOAT


def check_integer_only(layers: Iterable[Layer]) -> None:
    floats = [layer for layer in layers if not layer.precision.static]
    if floats:
        named = "; ".join(
            f"{layer.op} {layer.name!r} ({layer.reason or 'the recipe computes in float'})"
            for layer in floats[:_MOST_NAMED]
        )
        more = f"; and {len(floats) - _MOST_NAMED} more" if len(floats) > _MOST_NAMED else ""
        raise QuantkitError(
            f"--integer-only forbids float ops, but these would stay float: {named}{more}. "
            "Replace them in the model, or leave out --integer-only."
        )


def real_activations(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.is_float and tensor.data is None]


def _computes(node: Node) -> bool:
    touches_real = any(tensor.is_float for tensor in node.tensors)
    return touches_real and node.op not in CARRIERS and node.op not in SHAPE_READERS


def _opaque_graphs(model: Model) -> set[Graph]:
    opaque: set[Graph] = set()
    for graph in model.graphs:
        for node in graph.nodes:
            if graph in opaque or node.op not in CARRIERS:
                opaque.update(node.subgraphs)
    return opaque


def _obstacle(draft: Draft, node: Node, precision: Precision) -> str | None:
    if node.op == "CUSTOM":
        return "custom ops stay float"
    if refusal := draft.request.target.refusal(node, precision):
        return refusal
    if precision == FP16 and not fit_float16(node):
        return "its constants are too large or too small for float16"
    if not precision.static:
        return None
    spec = OPS[node.op]
    inputs, outputs = (
        [tensor.name in draft.observed for tensor in real_activations(tensors)]
        for tensors in (node.operands, node.outputs)
    )
    # A tensor that was always empty has no statistics, and an op that only moves it needs none.
    if not all(inputs + outputs) and not (spec.selects and (all(outputs) or inputs == [True])):
        return "calibration never reached it, or what it depends on"
    if spec.input_scales:
        finest, coarsest = spec.input_scales
        for tensor in real_activations(node.operands):
            scale, _ = activation_parameters(draft.interval(tensor), precision.activations)
            if not finest / 4 <= scale < coarsest:
                return f"the {precision.activations} kernel cannot take values of this size"
    return None


def _leave_idle_moves_float(draft: Draft) -> None:
    """Quantizing only to reshape between two float ops would lose accuracy for nothing."""
    moves = {
        node
        for node, layer in draft.layers.items()
        if layer.precision.static and OPS[node.op].selects and not draft.rule(node).precision
    }
    runs = Partition[Node]()
    neighbours: dict[Node, list[Node]] = {}
    for node in filter(moves.__contains__, draft.layers):
        around = [tensor.producer for tensor in real_activations(node.operands)]
        around += [user for t in node.outputs for user in t.readers]
        neighbours[node] = [n for n in around if n and n.op not in SHAPE_READERS]
        runs.join([node, *(n for n in neighbours[node] if n in moves)])
    for run in runs.sets():
        outside = [n for node in run for n in neighbours[node] if n not in moves]
        holds_table = any(t.is_float and t.data is not None for n in run for t in n.operands)
        all_float = all(n in draft.layers and not draft.precision(n).static for n in outside)
        if outside and all_float and not holds_table:
            for node in run:
                if not draft.request.target.refusal(node, FLOAT):
                    draft.layers[node] = settle(draft, node, FLOAT, "the ops around it are float")
