"""The sentences that tell the user what the planner did."""

from collections import Counter

from quantkit.data import Splits
from quantkit.plan import Plan
from quantkit.planner.choices import Choices
from quantkit.planner.precisions import WIDENED
from quantkit.planner.request import Request
from quantkit.precision import FLOAT, FP16


def add_notes(plan: Plan, request: Request, choices: Choices, samples: Splits | None) -> None:
    layers = list(plan.layers.values())
    if not samples and request.precision not in (FLOAT, FP16):
        plan.notes.append(
            "Skipped for lack of samples: trials of each method, smoothing, wider types and "
            "compensated rounding. Pass --data for a more accurate file."
        )
    elif request.effort == "fast" and choices.methods:
        plan.notes.append(
            "--effort fast skips trials of each method, wider types and compensated rounding."
        )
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
