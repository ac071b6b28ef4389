"""Apply the respellings that a request calls for.

Most are applied once, before calibration. Those that need ranges wait for the working copy.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace

from quantkit.errors import QuantkitError
from quantkit.ir import Model, Names, Node
from quantkit.passes import prune
from quantkit.passes.elementwise import ELEMENTWISE
from quantkit.passes.fusion.editor import Editor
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
from quantkit.passes.respelling.draft import Draft, UnspellableError
from quantkit.passes.respelling.integers import drop_idle_counters, narrow_integers
from quantkit.passes.respelling.masks import MASKED, soften_masks
from quantkit.passes.respelling.runs import Curve
from quantkit.passes.respelling.splits import slice_splits
from quantkit.passes.respelling.tables import gather_in_float16
from quantkit.planner.assign.comparisons import resize_compared_values
from quantkit.planner.assign.float16 import fit_to_float16
from quantkit.planner.assign.older_forms import respell_for_release
from quantkit.precision import FLOAT, FP16, INT8, Precision
from quantkit.targets.older import OlderTarget
from quantkit.targets.target import Target
from quantkit.working.copy import WorkingCopy
from quantkit.working.observed import Observed
from quantkit.working.request import LayerRule, Request

# How the editor names an op that it puts in front of another.
_INSERTED = re.compile(r"(.+)/[a-z0-9_]+(#\d+)?")


@dataclass(frozen=True)
class _Demand:
    request: Request

    def rule(self, node: Node) -> LayerRule | None:
        """The ops that stand for a layer follow its rule, but for the range of its result."""
        name, rules = node.name, self.request.rules
        while name not in rules and (parts := _INSERTED.fullmatch(name)):
            if (name := parts[1]) not in node.sources:
                return None
        rule = rules.get(name)
        return replace(rule, output_range=None) if rule and name != node.name else rule

    def wanted(self, node: Node) -> Precision:
        rule = self.rule(node) if self.request.rules else None
        return (rule and rule.precision) or self.request.precision

    def shortfall(self, node: Node, in_place_of: Node) -> Shortfall:
        declines = self.request.target.declines
        least = Shortfall.STRANDED if declines and declines(node) else Shortfall.NONE
        return max(least, self._of_kernels(node, in_place_of))

    def _of_kernels(self, node: Node, in_place_of: Node) -> Shortfall:
        request, wanted = self.request, self.wanted(in_place_of)
        quantized = wanted.static and any(tensor.is_float for tensor in node.tensors)
        choices = (wanted.without_narrow_weights, *([INT8] if request.wide.static else []))
        if quantized and not all(request.target.refusal(node, choice) for choice in choices):
            return Shortfall.NONE
        if request.target.refusal(node, FLOAT):
            return Shortfall.REFUSED
        return self._in_float(in_place_of) if quantized else Shortfall.NONE

    def lacks_wanted(self, node: Node) -> bool:
        wanted = self.wanted(node).without_narrow_weights
        return wanted.static and self.request.target.refusal(node, wanted) is not None

    def unquantizable(self, node: Node) -> Shortfall:
        shortfall = self._in_float(node)
        # Only the search would widen it.
        untried = shortfall == Shortfall.STAYS_FLOAT and self.request.effort == "fast"
        # What integers cannot hold, float16 cannot either.
        if untried or self.request.target.computes_in_float16:
            return max(shortfall, Shortfall.STRANDED)
        return shortfall

    def _in_float(self, node: Node) -> Shortfall:
        if not self.wanted(node).static:
            return Shortfall.NONE
        if self.request.integer_only:
            return Shortfall.REFUSED
        return Shortfall.STRANDED if self.request.wide.static else Shortfall.STAYS_FLOAT

    def pinned(self, model: Model) -> list[Node]:
        """The layers whose rules would be lost if a longer pattern took them in."""
        ruled = ((node, self.request.rules.get(node.name)) for node in model.nodes())
        return [n for n, rule in ruled if rule and (rule.output_range or not self.wanted(n).static)]

    def needs_segments(self, node: Node) -> bool:
        is_real = node.op in ELEMENTWISE and node.outputs[0].is_float and self.wanted(node).static
        return is_real and self.shortfall(node, node) == Shortfall.REFUSED

    def curves(self, model: Model) -> list[Curve]:
        """Those that only segments can stand for."""
        editor = Editor(model, Names(), self.pinned(model))
        return segments.lacking_curves(editor, self.needs_segments)


def respell_for(
    model: Model, request: Request, wanted: Collection[str], stats_given: bool
) -> tuple[list[str], list[str]]:
    """Edit the model. Returns the names of the respellings that did, and notes for the user.

    Those that are not `wanted` apply only to an op that would otherwise be refused.
    """
    demand, skipped = _Demand(request), dict[str, None]()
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
    first, *others = dict.fromkeys((node.sources or [node.name])[0] for node in nodes)
    return repr(first) + (f" and {len(others)} more" if others else "")


def respelled_at_best(model: Model, target: Target) -> Model:
    """With every op respelled that the target has at no precision. Only its ops are true."""
    if target.unquantized is None:
        return model
    model, demand = model.copy(), _Demand(Request(INT8, target))
    _spare_int64(model, target)
    apply_rules(model, demand, lambda rule, node, lack: lack == Shortfall.REFUSED)
    for curve in demand.curves(model):
        last = curve.nodes[-1]
        last.op, last.inputs, last.options, last.carried = "TANH", [curve.source], {}, {}
    prune(model)
    return model


def respell(work: WorkingCopy) -> None:
    """Apply the respellings that need ranges, and give each new op its layer's rule."""
    demand = _Demand(work.request)
    if work.request.rules:
        work.rules = {node: demand.rule(node) for node in work.model.nodes()}
    curves = demand.curves(work.model)
    if seen := [c for c in curves if {c.source.name, c.nodes[-1].name} <= work.observed.keys()]:
        editor = Editor(work.model, work.names)
        editor.run([lambda editor: _write_segments(editor, work, demand, seen)])
    if work.request.integer_only:
        resize_compared_values(work)
    if work.request.target.computes_in_float16:
        fit_to_float16(work)


def _write_segments(
    editor: Editor, work: WorkingCopy, demand: _Demand, curves: list[Curve]
) -> None:
    for curve in curves:
        last, source = curve.nodes[-1], curve.source
        result = last.outputs[0]
        if not (knots := segments.knots(curve, work.interval(source), work.interval(result))):
            lacking = next(filter(demand.needs_segments, curve.nodes))
            low, high = work.interval(source)
            raise QuantkitError(
                f"The {work.request.target.name} target has no integer kernel for {lacking.op} "
                f"{lacking.name!r}, and {segments.MOST_SEGMENTS} straight segments cannot follow "
                f"it from {low:.3g} to {high:.3g}. Narrow that range, or compute it in the app."
            )
        draft = Draft(editor, last, demand)
        try:
            added = draft.commit(segments.write_segments(draft, source, *knots))
        except UnspellableError:
            continue
        rule = _rule_for_segments(work, last)
        work.rules[last] = rule
        for node in added:
            if not node.outputs[0].is_float:
                continue
            if node.activation == "RELU6":
                seen = Observed(segments.RAMP)
            else:
                like = source if node.input(0).producer not in added else result
                seen = replace(work.observed[like.name], channels=None)
            work.observed[node.name] = seen
            work.rules[node] = rule and replace(rule, output_range=None)


def _rule_for_segments(work: WorkingCopy, last: Node) -> LayerRule | None:
    """They are widened with the ops that they replace, and their weights keep 8 bits."""
    rule, request = work.rule(last), work.request
    if rule.precision:
        return replace(rule, precision=rule.precision.without_narrow_weights)
    if last.name in work.wide:
        return replace(rule, origin="the widening of its island", precision=request.wide)
    if request.precision.weights.narrow:
        precision = request.precision.without_narrow_weights
        return replace(rule, origin="its curve, whose weights need 8 bits", precision=precision)
    return work.rules.get(last)
