"""Which ops make a file slower than float, and what to use instead."""

from collections import Counter
from collections.abc import Sequence

from quantkit.ops import MULTIPLYING
from quantkit.plan import Plan
from quantkit.precision import FLOAT, PRECISIONS
from quantkit.report import wording
from quantkit.report.layers import LayerRow
from quantkit.targets.target import Target
from quantkit.verifier import Verification
from quantkit.working.request import Request


def cause_of_slowness(
    measured: Verification, plan: Plan | None, rows: Sequence[LayerRow], target: Target
) -> str:
    division, before = measured.division, measured.float_division
    if division and before:
        declined = Counter(division.declined.values()) - Counter(before.declined.values())
        if declined:
            pieces = f", which splits it into {division.pieces} pieces" * (division.pieces > 1)
            return f"XNNPACK declines {_listed(declined)}{pieces}."
    layers = plan.layers.items() if plan else ()
    dearer = Counter(
        f"{layer.precision.name} {layer.op}"
        for node, layer in layers
        if target.cost(node, layer.precision) > target.cost(node, FLOAT)
    )
    nodes = measured.quantized_model.nodes()
    dearer += Counter(
        node.op
        for node in nodes
        if node.op in ("QUANTIZE", "DEQUANTIZE") and node.input(0).data is None
    )
    causes = [f"These cost more than float would: {_listed(dearer)}."] if dearer else []
    if integer := _integer_layers(rows):
        causes.append(
            f"Integer layers ({_listed(integer)}) can lose to float where they are small, or on a "
            "CPU without 8-bit dot products."
        )
    return " ".join(causes) or "No op of it is known to be slower than in float."


def cure_for_slowness(rows: Sequence[LayerRow], request: Request | None) -> str:
    """Nothing for whoever asked for integers, a budget or narrower weights."""
    if request and (request.integer_only or request.budget):
        return ""
    if request and not request.input_type == request.output_type == "float32":
        return ""
    used = (PRECISIONS[row.precision] for row in rows if row.precision in PRECISIONS)
    if not _integer_layers(rows) or any(precision.weights.narrow for precision in used):
        return ""
    return "For a CPU, --recipe weights-int8 is about as small, and runs at float's speed."


def _integer_layers(rows: Sequence[LayerRow]) -> Counter[str]:
    return Counter(
        f"{row.precision} {row.op}"
        for row in rows
        if row.op in MULTIPLYING
        and (precision := PRECISIONS.get(row.precision))
        and (precision.static or precision.dynamic)
    )


def _listed(counts: Counter[str]) -> str:
    return wording.listed([f"{count} {op}" for op, count in counts.most_common()], most=5)
