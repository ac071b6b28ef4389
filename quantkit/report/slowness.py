"""Which ops make a file slower than float."""

from collections import Counter

from quantkit.plan import Plan
from quantkit.precision import FLOAT
from quantkit.report import wording
from quantkit.targets.target import Target
from quantkit.verifier import Verification


def cause_of_slowness(measured: Verification, plan: Plan | None, target: Target) -> str:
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
    if dearer:
        return f"These cost more than float would: {_listed(dearer)}."
    return "No op of it is known to be slower than in float."


def _listed(counts: Counter[str]) -> str:
    return wording.listed([f"{count} {op}" for op, count in counts.most_common()], most=5)
