"""The sentences that tell the user what the planner did."""

from collections import Counter

from quantkit.data import Splits
from quantkit.lists import first_names
from quantkit.methods import METHODS
from quantkit.methods.method import is_static
from quantkit.plan import FOR_SPEED, Plan
from quantkit.planner.assign.precisions import WIDENED
from quantkit.planner.choices import Choices
from quantkit.targets.target import Target
from quantkit.working.copy import WorkingCopy
from quantkit.working.request import Request


def aside_notes(work: WorkingCopy, only: str | None = None) -> list[str]:
    """Where each method, or `only` one, stepped aside and why."""
    notes = []
    for (method, reason), nodes in work.asides.items():
        if nodes and only in (None, method):
            names = (node.source_name for node in dict.fromkeys(nodes))
            notes.append(f"{method} left out {first_names(names, 1)}: {reason}.")
    return notes


def dropped_notes(dropped: frozenset[str], plan: Plan) -> list[str]:
    """One method may do another's work too, and the summary then lists both as used."""
    unused = dropped.difference(*(layer.methods for layer in plan.layers.values()))
    names = ", ".join(name for name in METHODS if name in unused)
    return [f"Tried and dropped, for too small a gain: {names}."] if names else []


def untried_note(work: WorkingCopy, choices: Choices, has_samples: bool) -> str:
    """For a plan that was made with no trials."""
    left = [name for name, m in METHODS.items() if name not in choices.methods and m.applies(work)]
    skipped = ", ".join(["trials of each method", *left, *["wider types"] * is_static(work)])
    if has_samples:
        return f"--effort fast skips {skipped}."
    return f"Skipped for lack of samples: {skipped}. Pass --data for a more accurate file."


def add_notes(plan: Plan, request: Request, samples: Splits | None) -> None:
    layers = list(plan.layers.values())
    if request.budget and samples and not samples.hold:
        plan.warnings.append(
            "There were too few samples to hold some out, so the budget was confirmed on those "
            "that the search used. Add samples."
        )
    widened = [layer for layer in layers if layer.reason == WIDENED]
    if widened and not widened[0].precision.static:
        plan.notes.append(
            f"{len(widened)} of {len(layers)} ops were widened to float for accuracy. An NPU "
            "cannot run them, so they split the graph; --integer-only widens to int16 instead."
        )
    if request.precision.static and (slow := sum(x.reason == FOR_SPEED for x in layers)):
        plan.notes.append(
            f"{slow} of {len(layers)} ops were left in float, since a CPU runs them faster so. "
            "For an NPU, --integer-only keeps them in integers."
        )
    if plan.as_dense and not request.budget and _outweighed_by_patches(plan, request.target):
        plan.notes.append(
            "These convolutions are so small that the ops which make them fast outweigh what 4 "
            "bits save. int8 would be no larger, and --max-size finds a smaller, slower file."
        )
    unmet = Counter(
        (rule.origin, rule.precision.name)
        for layer in layers
        if (rule := request.rules.get(layer.name))
        and rule.precision
        and layer.reason
        and rule.origin not in layer.reason
    )
    plan.warnings += [
        f"{origin} asks for {precision}, which {count} of its layers cannot take."
        for (origin, precision), count in unmet.items()
    ]


def _outweighed_by_patches(plan: Plan, target: Target) -> bool:
    narrow = [(n, x.precision) for n, x in plan.layers.items() if x.precision.weights.narrow]
    in_eight_bits = sum(target.weight_bytes(n, p.without_narrow_weights) for n, p in narrow)
    return sum(target.weight_bytes(n, p) for n, p in narrow) >= in_eight_bits
