"""How many samples and candidates a search may use.

The amounts follow from the model's shapes, never from a clock, so that runs repeat exactly.
"""

import math
from dataclasses import dataclass

from quantkit.data import Dataset
from quantkit.data.selection import at_most
from quantkit.ir import Model
from quantkit.ops import weight_tensor
from quantkit.planner.request import Request

# In multiply-accumulates: for running one candidate, and for all the candidates of one step.
_WORK_OF_A_TRIAL, _WORK_OF_A_STEP = 6e10, 1e12
# Encoding, writing and loading a weight takes about as long as this many, and an op as this many.
_WORK_OF_A_WEIGHT, _WORK_OF_AN_OP = 1500, 3e7
_TUNING_SHARE = 0.2


@dataclass(frozen=True)
class Samples:
    all: Dataset
    # Weights are fitted to one part, and candidates are scored on the other. With too few samples
    # to divide, all three are one.
    fit: Dataset
    tuning: Dataset
    # Those that probe a rescaled model again: all that can be afforded.
    probing: Dataset


class Effort:
    def __init__(self, model: Model, request: Request) -> None:
        self._scale = 4 if request.effort == "max" else 1
        self._stateful = model.has_state()
        self._call, self._build = 1.0, 0.0
        for node in model.nodes():
            weights = weight_tensor(node)
            size = math.prod(weights.allocated_shape) if weights else 0
            self._build += _WORK_OF_AN_OP + size * _WORK_OF_A_WEIGHT
            if node.outputs and (shape := node.outputs[0].typical_shape):
                taps = 0 if node.op == "EMBEDDING_LOOKUP" else size / max(shape[-1], 1)
                self._call += math.prod(shape) * (20 + taps)

    def divide(self, data: Dataset) -> Samples:
        most = int(min(max(self._scale * _WORK_OF_A_TRIAL / self._call, 8), 512))
        fit, tuning = data.split(_TUNING_SHARE, most, self._stateful)
        fit, tuning = (fit, tuning) if tuning else (data, data)
        probing = fit.subset(at_most(fit.signatures, 3 * most, self._stateful))
        return Samples(data, fit, tuning, probing)

    def refinements(self, samples: int) -> int:
        """How many candidates one step may try, if each runs on this many samples."""
        each = self._call * samples + self._build
        return int(min(max(_WORK_OF_A_STEP / each, 4), 24)) * self._scale
