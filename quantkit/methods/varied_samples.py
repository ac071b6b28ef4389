"""Round weights for crops and mirror images of the samples too, since few are soon overfitted."""

from quantkit.mathematics.variation import sides, varied
from quantkit.methods.compensated_rounding import COMPENSATED_ROUNDING
from quantkit.methods.method import Method, Price, has_narrow_weights
from quantkit.working.copy import WorkingCopy


def _applies(work: WorkingCopy) -> bool:
    inputs = (tensor for signature in work.model.signatures for tensor in signature.graph.inputs)
    pictures = any(tensor.is_float and sides(tensor.typical_shape) for tensor in inputs)
    return work.request.effort == "max" and has_narrow_weights(work) and pictures


VARIED_SAMPLES = Method(
    "varied-samples", Price.SLOW_TO_PLAN, _applies, needs=(COMPENSATED_ROUNDING.name,), vary=varied
)
