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
# For the histograms of a rescaled model, and for the samples of a brief fit.
_WORK_OF_HISTOGRAMS, _FEWEST_FOR_HISTOGRAMS = 2e10, 32
_WORK_OF_A_FIT, _FEWEST_FOR_A_FIT = 6e10, 48
# For one call of a model that is quick to fit.
_WORK_OF_A_LIGHT_MODEL = 1e8
MANY_REFINEMENTS = 24


class Effort:
    def __init__(self, model: Model, request: Request) -> None:
        self._scale = 4 if request.effort == "max" else 1
        self._call = 1.0 + sum(map(work, model.nodes()))
        self._is_8_bit = request.precision.static and not request.precision.weights.narrow
        self._trial_call = self._call * request.target.trial_runtime.slowdown
        weights = (tensor.data for node in model.nodes() if (tensor := weight_tensor(node)))
        self._build = _WORK_OF_AN_OP * sum(1 for _ in model.nodes())
        self._build += _WORK_OF_A_WEIGHT * sum(data.size for data in weights if data is not None)

    @property
    def fits_briefly(self) -> bool:
        """Whether the model is large, and its activations' error outweighs that of its weights."""
        return self._is_8_bit and self._call >= self._scale**2 * _WORK_OF_A_LIGHT_MODEL

    @property
    def tuning(self) -> Share:
        most = self._samples(self._trial_call)
        return Share(_TUNING_SHARE, most, most)

    @property
    def probing(self) -> int:
        """How many samples may find the ranges of tensors that a method adds."""
        return 3 * self._samples(self._call)

    @property
    def for_histograms(self) -> int:
        """How many may show how values spread within ranges that are known."""
        affordable = int(self._scale * _WORK_OF_HISTOGRAMS / self._call)
        return min(max(affordable, _FEWEST_FOR_HISTOGRAMS), self.probing)

    @property
    def for_a_brief_fit(self) -> int:
        """How many samples the weights are then fitted to."""
        return self._scale * max(int(_WORK_OF_A_FIT / self._call), _FEWEST_FOR_A_FIT)

    def affords_second_look(self, samples: int) -> bool:
        """Whether the finished plan may be built again, to settle a doubt about one method."""
        return not self.fits_briefly and self.refinements(samples) >= MANY_REFINEMENTS

    def _samples(self, call: float) -> int:
        return int(min(max(self._scale * _WORK_OF_A_TRIAL / call, 8), 512))

    def refinements(self, samples: int) -> int:
        """How many candidates one step may try, if each runs on this many samples."""
        each = self._trial_call * samples + self._build
        return int(min(max(_WORK_OF_A_STEP / each, 4), MANY_REFINEMENTS)) * self._scale
