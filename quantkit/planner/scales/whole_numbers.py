"""Encode the real side of each cast at a scale of 1. Its readers rescale it as they need."""

from quantkit.ir import Node, Quantization
from quantkit.lists import first_few
from quantkit.plan import Encoding, Plan
from quantkit.working.copy import WorkingCopy

_MOST_NAMED = 3


def encode_casts(plan: Plan, work: WorkingCopy, casts: list[Node]) -> None:
    for node in casts:
        source, result, dtype = node.input(0), node.outputs[0], work.precision(node).activations
        if source.is_float:
            plan.read[node, 0] = _whole(dtype)
        elif (source.dtype, dtype) == ("uint8", "int8"):
            plan.written[source] = plan.read[node, 0] = _whole("uint8")
            plan.written[result] = _whole("int8", zero_point=-128)
        else:
            plan.written[result] = _whole(dtype)
    if casts and (unseen := work.unseen_integers.items()):
        named = [f"{name!r} {low:g} to {high:g}" for name, (low, high) in unseen]
        plan.warnings.append(
            "Integers that are cast to or from real numbers may saturate beyond what calibration "
            f"saw: {first_few(named, _MOST_NAMED, '; ')}. Calibrate on the largest values and "
            "input sizes that the app will use."
        )


def _whole(dtype: str, zero_point: int = 0) -> Encoding:
    return Encoding(dtype, Quantization.per_tensor(1.0, zero_point))
