"""Give each layer the precision that was asked for, or the nearest one that can be had."""

from collections.abc import Collection, Iterable
from itertools import accumulate

from quantkit.errors import QuantkitError
from quantkit.ir import Graph, Model, Node
from quantkit.ir.flow import CARRIERS
from quantkit.ir.parameters import Parameter
from quantkit.ir.pins import is_part_of_pin
from quantkit.lists import first_few
from quantkit.numerics import activation_parameters, weight_limits
from quantkit.ops import OPS, SHAPE_READERS, real_activations, weight_tensor
from quantkit.partition import Partition
from quantkit.plan import Layer
from quantkit.planner.assign.casts import spell_casts
from quantkit.planner.assign.deciders import (
    ENDS_A_LOOP,
    PICKS_AN_ARM,
    branch_deciders,
    loop_deciders,
)
from quantkit.planner.choices import Choices
from quantkit.planner.weights.constants import fit_float16, shrinkable_constants
from quantkit.planner.weights.pinned import fits_limits
from quantkit.precision import (
    DYNAMIC_INT4,
    FLOAT,
    FP16,
    INT8,
    INT16X8,
    W4A8,
    WEIGHTS_INT8,
    Precision,
)
from quantkit.working.copy import WorkingCopy
from quantkit.working.pinned_ranges import PinnedRange, known_ranges
from quantkit.working.weight_layers import WeightLayer

WIDENED = "8 bits cannot hold its values accurately enough"

_MOST_NAMED = 8
# The shares of all weights that may keep 8 bits: in depthwise layers, and in the smallest.
_DEPTHWISE_SHARE, _SMALL_SHARE = 0.1, 0.01


def assign_precisions(work: WorkingCopy, widened: Collection[str]) -> None:
    """Fill `work.layers`. `widened` names the nodes that need a wider type."""
    request, opaque = work.request, _opaque_graphs(work.model)
    spared, ranges = _spared_from_narrow(work), known_ranges(work.model)
    deciding = dict.fromkeys(branch_deciders(work.model), PICKS_AN_ARM)
    deciding |= {n: ENDS_A_LOOP for n in loop_deciders(work.model) if not weight_tensor(n)}
    may_be_float = request.precision.static and not request.integer_only
    widened = {*widened, *spell_casts(work)}
    for graph in work.model.graphs:
        for node in filter(_computes, graph.nodes):
            if node in work.layers:
                # The layers keep the order of their ops.
                work.layers[node] = work.layers.pop(node)
                continue
            rule = work.rule(node)
            if graph in opaque:
                wanted, reason = FLOAT, "it is inside an op that stays float"
            elif rule.precision:
                wanted, reason = rule.precision, f"set by {rule.origin}"
            elif node in deciding and may_be_float and not request.target.refusal(node, FLOAT):
                wanted, reason = FLOAT, deciding[node]
            elif node.name in widened and not request.target.refusal(node, request.wide):
                wanted, reason = request.wide, WIDENED
            elif own := _as_pinned(work, node, ranges):
                wanted, reason = own, "that holds what the source brought"
            elif node in spared:
                wanted, reason = request.precision.without_narrow_weights, spared[node]
            else:
                wanted, reason = request.precision, ""
            work.layers[node] = settle(work, node, wanted, reason)
    if not request.integer_only:
        _leave_idle_moves_float(work)


def _as_pinned(work: WorkingCopy, node: Node, ranges: dict[str, PinnedRange]) -> Precision | None:
    """The precision that keeps the layer's pins, where the recipe's own would not."""
    recipe, layer = work.request.precision, WeightLayer.of(node)
    steps = layer.pinned_steps(work.model) if layer and recipe.weights.integer else None
    is_narrow = steps is not None and fits_limits(steps, weight_limits(4))
    pin = work.model.constant_pins.of(layer.weights) if layer and is_narrow else None
    if recipe.activations == "int8" and node.name in ranges and ranges[node.name].dtype == "int16":
        wanted = INT16X8
    elif steps is not None and not is_narrow:
        wanted = recipe.without_narrow_weights
    elif steps is not None and recipe.weights.table:
        fits = fits_limits(steps, weight_limits(recipe.weights.bits))
        wanted = recipe if fits else W4A8
    elif pin and pin.scale.shape[1] > 1 and recipe.dynamic:
        wanted = DYNAMIC_INT4
    else:
        return None
    return None if wanted == recipe or work.request.target.refusal(node, wanted) else wanted


def _spared_from_narrow(work: WorkingCopy) -> dict[Node, str]:
    """The layers that weights under 8 bits would harm much or shrink little, with the reason."""
    precision, readers = work.request.precision, dict[Parameter, list[Node]]()
    if not precision.weights.narrow:
        return {}
    for layer in filter(None, map(WeightLayer.of, work.model.nodes())):
        readers.setdefault(layer.parameter(work), []).append(layer.node)
    if precision.dynamic:
        spared, reason = list(filter(_is_table, readers)), "embedding tables keep 8 bits"
    else:
        total = sum(weights.data.size for weights in readers)
        spared = [weights for weights in readers if readers[weights][0].op == "DEPTHWISE_CONV_2D"]
        if sum(weights.data.size for weights in spared) > _DEPTHWISE_SHARE * total:
            spared = []
        others = sorted((w for w in readers if w not in spared), key=lambda w: w.data.size)
        sizes = accumulate(weights.data.size for weights in others)
        spared += [w for w, size in zip(others, sizes, strict=True) if size <= _SMALL_SHARE * total]
        reason = f"it has so few weights that {precision.weights.bits} bits would save little"
    return {node: reason for weights in spared for node in readers[weights]}


def _is_table(weights: Parameter) -> bool:
    readers = (node for tensor in weights.tensors for node in tensor.readers)
    return any(node.op in ("GATHER", "EMBEDDING_LOOKUP") for node in readers)


def override_precisions(work: WorkingCopy, choices: Choices) -> dict[Node, Layer]:
    """A copy of the layers, with the precisions that the choices set."""
    precisions = choices.precisions
    if unknown := {name for name, _ in precisions} - {x.name for x in work.layers.values()}:
        raise QuantkitError(
            f"The plan sets the precision of {min(unknown)!r}, and with its methods, target and "
            "samples there is no such layer. Remove that entry, or make a new plan."
        )
    layers = {}
    for node, old in work.layers.items():
        key = (old.name, old.op if (old.name, old.op) in precisions else "")
        wanted = precisions.get(key, old.precision)
        reason = choices.reasons.get(key, "set by the saved plan")
        # A cast's integer type follows from what it converts.
        is_fixed = node.op == "CAST" and wanted.static and old.precision.static
        new = old if wanted == old.precision or is_fixed else settle(work, node, wanted, reason)
        layers[node] = Layer(old.name, old.op, new.precision, new.reason, list(old.methods))
    return layers


def settle(work: WorkingCopy, node: Node, wanted: Precision, reason: str = "") -> Layer:
    precision = wanted if weight_tensor(node) else _without_weights(node, wanted)
    obstacles = []
    while precision != FLOAT and (obstacle := _obstacle(work, node, precision)):
        obstacles.append(obstacle)
        avoids_float = precision == INT16X8 and work.request.wide == INT16X8
        precision = INT8 if avoids_float else precision.fallback or FLOAT
    if precision == FLOAT and (obstacle := work.request.target.refusal(node, FLOAT)):
        raise QuantkitError(
            f"{node.op} {node.name!r} would have to run in float ({[*obstacles, reason][0]}), but "
            f"{obstacle}. Try another recipe, or {work.request.target.way_out}."
        )
    return Layer(node.name, node.custom_code or node.op, precision, [*obstacles, reason][0])


def _without_weights(node: Node, wanted: Precision) -> Precision:
    """What a recipe means for an op that is no convolution, dense layer or lookup."""
    if wanted.static or wanted == FLOAT:
        return wanted.without_narrow_weights
    stored = WEIGHTS_INT8 if wanted.weights.integer else wanted
    return stored if shrinkable_constants(node, stored) else FLOAT


def check_integer_only(layers: Iterable[Layer]) -> None:
    floats = (
        f"{layer.op} {layer.name!r} ({layer.reason or 'the recipe computes in float'})"
        for layer in layers
        if not layer.precision.static
    )
    if named := first_few(floats, _MOST_NAMED, "; "):
        raise QuantkitError(
            f"--integer-only forbids float ops, but these would stay float: {named}. "
            "Replace them in the model, or leave out --integer-only."
        )


def _computes(node: Node) -> bool:
    touches_real = any(tensor.is_float for tensor in node.tensors)
    is_layer = node.op not in CARRIERS and node.op not in SHAPE_READERS and not is_part_of_pin(node)
    return touches_real and is_layer


def _opaque_graphs(model: Model) -> set[Graph]:
    opaque: set[Graph] = set()
    for graph in model.graphs:
        for node in graph.nodes:
            if graph in opaque or node.op not in CARRIERS:
                opaque.update(node.subgraphs)
    return opaque


def _obstacle(work: WorkingCopy, node: Node, precision: Precision) -> str | None:
    if node.op == "CUSTOM":
        return "custom ops stay float"
    if node.op == "CAST" and precision.static and work.request.integer_only:
        return "calibration never reached it, or its values are too large to count in int16"
    if refusal := work.request.target.refusal(node, precision):
        return refusal
    if precision == FP16 and not fit_float16(node):
        return "its constants are too large or too small for float16"
    if not precision.static:
        return None
    spec = OPS[node.op]
    inputs, outputs = (
        [tensor.name in work.observed for tensor in real_activations(tensors)]
        for tensors in (node.operands, node.outputs)
    )
    # A tensor that was always empty has no statistics, and an op that only moves it needs none.
    if not all(inputs + outputs) and not (spec.selects and (all(outputs) or inputs == [True])):
        return "calibration never reached it, or what it depends on"
    if spec.input_scales:
        finest, coarsest = spec.input_scales
        for tensor in real_activations(node.operands):
            scale, _ = activation_parameters(work.interval(tensor), precision.activations)
            if not finest / 4 <= scale < coarsest:
                return f"the {precision.activations} kernel cannot take values of this size"
    return None


def _leave_idle_moves_float(work: WorkingCopy) -> None:
    """Quantizing only to reshape between two float ops would lose accuracy for nothing."""
    moves = {
        node
        for node, layer in work.layers.items()
        if layer.precision.static and OPS[node.op].selects and not work.rule(node).precision
    }
    runs = Partition[Node]()
    neighbours: dict[Node, list[Node]] = {}
    for node in filter(moves.__contains__, work.layers):
        around = [tensor.producer for tensor in real_activations(node.operands)]
        around += [user for t in node.outputs for user in t.readers]
        neighbours[node] = [n for n in around if n and n.op not in SHAPE_READERS]
        runs.join([node, *(n for n in neighbours[node] if n in moves)])
    for run in runs.sets():
        outside = [n for node in run for n in neighbours[node] if n not in moves]
        holds_table = any(t.is_float and t.data is not None for n in run for t in n.operands)
        all_float = all(n in work.layers and not work.precision(n).static for n in outside)
        if outside and all_float and not holds_table:
            for node in run:
                if not work.request.target.refusal(node, FLOAT):
                    work.layers[node] = settle(work, node, FLOAT, "the ops around it are float")
