"""Apply the respellings that a request calls for.

Most are applied once, before calibration. Those that need ranges wait for the working copy.
"""

from collections.abc import Collection

from quantkit.errors import QuantkitError
from quantkit.ir import Model, Node
from quantkit.lists import first_names
from quantkit.passes import prune
from quantkit.passes.respelling import (
    IN_GPU_ORDER,
    RESPELLINGS,
    Respelling,
    Shortfall,
    fuse_into_volumes,
    merge_reshapes,
    segments,
)
from quantkit.passes.respelling import respell as apply_rules
from quantkit.passes.respelling.integers import drop_idle_counters, narrow_integers
from quantkit.passes.respelling.masks import MASKED, soften_masks
from quantkit.passes.respelling.splits import slice_splits
from quantkit.passes.respelling.tables import gather_in_float16
from quantkit.planner.assign.comparisons import resize_compared_values
from quantkit.planner.assign.curves import curves_to_segments
from quantkit.planner.assign.demand import RequestDemand
from quantkit.planner.assign.float16 import fit_to_float16
from quantkit.planner.assign.older_forms import respell_for_release
from quantkit.precision import FP16, INT8
from quantkit.targets.older import OlderTarget
from quantkit.targets.target import Target
from quantkit.working.copy import WorkingCopy
from quantkit.working.request import Request


def respell_for(
    model: Model, request: Request, wanted: Collection[str], stats_given: bool
) -> tuple[list[str], list[str]]:
    """Edit the model. Returns the names of the respellings that did, and notes for the user.

    Those that are not `wanted` apply only to an op that would otherwise be refused.
    """
    demand, skipped = RequestDemand(request), dict[str, None]()
    # Segments need no new range.
    spared = {node for curve in demand.curves(model) for node in curve.nodes} if stats_given else ()

    def admits(rule: Respelling, node: Node, lack: Shortfall) -> bool:
        if lack < Shortfall.REFUSED and not (rule.always or rule.name in wanted):
            return False
        is_real = any(tensor.is_float for tensor in node.tensors)
        if not (stats_given and rule.adds_tensors and is_real and demand.wanted(node).static):
            return True
        if lack == Shortfall.REFUSED and node not in spared:
            raise QuantkitError(
                f"{node.op} {node.name!r} must be respelled for the {request.target.name} target. "
                "That adds tensors that the statistics have no range for. Give only --data."
            )
        skipped[rule.name] = None
        return False

    _spare_int64(model, request.target)
    masked = soften_masks(model) if request.target.computes_in_float16 else []
    if declines := request.target.declines:
        slice_splits(model, declines)
    if isinstance(request.target, OlderTarget):
        # Ahead of the approximate respellings, and again for the ops that any of them writes.
        respell_for_release(model, request.target, demand, demand.pinned(model))
    rules = IN_GPU_ORDER if declines else RESPELLINGS
    done = apply_rules(model, demand, admits, demand.pinned(model), rules)
    if any(rule.ops.startswith("CONV_3D") for rule in done):
        fuse_into_volumes(model, list(filter(demand.rule, model.nodes())))
        # A transposed convolution may not take the activation that it has now been given.
        if any(rule.ops == "CONV_3D_TRANSPOSE" for rule in done):
            done = apply_rules(model, demand, admits, demand.pinned(model), rules) | done
    if declines:
        merge_reshapes(model, demand.pinned(model))
        gather_in_float16(model, lambda node: demand.wanted(node) == FP16)
    if isinstance(request.target, OlderTarget):
        respell_for_release(model, request.target, demand, demand.pinned(model))
        request.target.check_model(model)
    notes = [
        f"The respelling of {name} was skipped: it adds tensors that the statistics have no range "
        "for. Give only --data."
        for name in skipped
    ]
    notes += [
        f"The respelling of {rule.ops} at {_named(nodes)} {rule.caveat}."
        for rule, nodes in done.items()
        if rule.caveat
    ]
    if masked:
        notes.append(f"The mask at {_named(masked)} is now {-MASKED:,.0f}, which float16 holds.")
    if curves := demand.curves(model):
        lacking = [n for curve in curves[::-1] for n in curve.nodes if demand.needs_segments(n)]
        notes.append(
            f"The respelling of {', '.join(dict.fromkeys(node.op for node in lacking))} at "
            f"{_named(lacking)} is approximate: straight segments, within {segments.ERROR:.2%} of "
            "the result's range for the inputs that calibration saw, and level far beyond them."
        )
    return [rule.name for rule in rules if rule in done], notes


def _spare_int64(model: Model, target: Target) -> None:
    if target.unquantized is not None or target.declines:
        drop_idle_counters(model)
        narrow_integers(model)


def _named(nodes: list[Node]) -> str:
    return first_names(dict.fromkeys(node.source_name for node in nodes), 1)


def respelled_at_best(model: Model, target: Target) -> Model:
    """With every op respelled that the target has at no precision. Only its ops are true."""
    if target.unquantized is None:
        return model
    model, demand = model.copy(), RequestDemand(Request(INT8, target))
    _spare_int64(model, target)
    apply_rules(model, demand, lambda rule, node, lack: lack == Shortfall.REFUSED)
    for curve in demand.curves(model):
        last = curve.nodes[-1]
        last.op, last.inputs, last.options, last.carried = "TANH", [curve.source], {}, {}
    prune(model)
    return model


def respell(work: WorkingCopy) -> None:
    """Apply the respellings that need ranges, and give each new op its layer's rule."""
    demand = RequestDemand(work.request)
    if work.request.rules:
        work.rules = {node: demand.rule(node) for node in work.model.nodes()}
    curves_to_segments(work, demand)
    if work.request.integer_only:
        resize_compared_values(work)
    if work.request.target.computes_in_float16:
        fit_to_float16(work)
