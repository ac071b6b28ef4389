"""Leave room for confident scores, where calibration saw only doubtful ones.

A detector's scores are nearly all tiny, and the few large ones are all that matters. A range that
ends at the largest logit of a few samples would cap every later score there, for each class and
each size of object. It already reaches far below zero, so the room costs less than a bit.
"""

from dataclasses import replace

import numpy as np

from quantkit.ir import Tensor
from quantkit.methods.method import Method, is_static
from quantkit.ops import picked_from
from quantkit.working.copy import WorkingCopy
from quantkit.working.observed import Observed

# The logit of 0.998, and that of 0.002 with its sign changed.
_CONFIDENT = 6.0


def _short_logits(work: WorkingCopy) -> list[Tensor]:
    found: list[Tensor] = []
    outputs = (t for signature in work.model.signatures for t in signature.graph.outputs)
    for node in (tensor.producer for output in outputs for tensor in picked_from(output)):
        if node and node.op == "LOGISTIC" and work.interval(node.input(0))[0] < -_CONFIDENT:
            found += [t for t in picked_from(node.input(0)) if t.name in work.observed]
    seen = {tensor: work.interval(tensor) for tensor in found}
    return [tensor for tensor, (low, high) in seen.items() if high < _CONFIDENT < -low]


def _raise_ranges(work: WorkingCopy) -> None:
    for tensor in _short_logits(work):
        channels = work.channels(tensor)
        channels = channels and replace(channels, high=np.full_like(channels.high, _CONFIDENT))
        work.observed[tensor.name] = Observed((work.interval(tensor)[0], _CONFIDENT), channels)
        if tensor.producer:
            work.credit(tensor.producer, SCORE_HEADROOM.name)


SCORE_HEADROOM: Method = Method(
    "score-headroom",
    applies=lambda work: is_static(work) and bool(_short_logits(work)),
    with_wide_types=True,
    rescale=_raise_ranges,
)
