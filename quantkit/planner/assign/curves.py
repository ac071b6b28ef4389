"""Follow with straight segments the curves that have no integer kernel."""

from dataclasses import replace

from quantkit.errors import QuantkitError
from quantkit.ir import Node
from quantkit.passes.fusion.editor import Editor
from quantkit.passes.respelling import segments
from quantkit.passes.respelling.draft import Draft, UnspellableError
from quantkit.passes.respelling.runs import Curve
from quantkit.planner.assign.demand import RequestDemand
from quantkit.working.copy import WorkingCopy
from quantkit.working.observed import Observed
from quantkit.working.request import LayerRule


def curves_to_segments(work: WorkingCopy, demand: RequestDemand) -> None:
    curves = demand.curves(work.model)
    if seen := [c for c in curves if {c.source.name, c.nodes[-1].name} <= work.observed.keys()]:
        editor = Editor(work.model, work.names)
        editor.run([lambda editor: _write_segments(editor, work, demand, seen)])


def _write_segments(
    editor: Editor, work: WorkingCopy, demand: RequestDemand, curves: list[Curve]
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
