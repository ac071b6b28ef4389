"""How many samples and candidates a search may use.

The amounts follow from the model's shapes, never from a clock, so that runs repeat exactly.
"""

from quantkit.data import Share
from quantkit.ir import Model
from quantkit.ops import weight_tensor, work
from quantkit.working.request import Request

# In multiply-accumulates: for running one candidate, and for all the candidates of one step.
_WORK_OF_A_TRIAL, _WORK_OF_A_STEP = 6e10, 1e12
# Encoding, writing and loading a weight takes about as long as this many, and an op as this many.
_WORK_OF_A_WEIGHT, _WORK_OF_AN_OP = 1500, 3e7
_TUNING_SHARE = 0.2


class Effort:
    def __init__(self, model: Model, request: Request) -> None:
        self._scale = 4 if request.effort == "max" else 1
        self._call = 1.0 + sum(map(work, model.nodes()))
        self._trial_call = self._call * request.target.trial_runtime.slowdown
        weights = (tensor.data for node in model.nodes() if (tensor := weight_tensor(node)))
        self._build = _WORK_OF_AN_OP * sum(1 for _ in model.nodes())
        self._build += _WORK_OF_A_WEIGHT * sum(data.size for data in weights if data is not None)

    @property
    def tuning(self) -> Share:
        most = self._samples(self._trial_call)
        return Share(_TUNING_SHARE, most, most)

    @property
    def probing(self) -> int:
        """How many samples may probe a rescaled model again."""
        return 3 * self._samples(self._call)

    def _samples(self, call: float) -> int:
        return int(min(max(self._scale * _WORK_OF_A_TRIAL / call, 8), 512))

    def refinements(self, samples: int) -> int:
        """How many candidates one step may try, if each runs on this many samples."""
        each = self._trial_call * samples + self._build
        return int(min(max(_WORK_OF_A_STEP / each, 4), 24)) * self._scale
