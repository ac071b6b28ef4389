"""Gather observations into statistics. Only an attention mask may make a value infinite."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from quantkit.calibrator.gathering.accumulator import Accumulator
from quantkit.calibrator.statistics.model import Peak
from quantkit.calibrator.statistics.tensor import TensorStatistics
from quantkit.execution.stepping.segment import Observation, ProbeError
from quantkit.ir import Model, Tensor
from quantkit.ir.flow import Dependencies, state_links
from quantkit.ops import MULTIPLYING

# These give finite results from a masked input.
_UNMASKING_OPS = frozenset(
    {"SOFTMAX", "EXP", "LOGISTIC", "LOG_SOFTMAX", "MAXIMUM", "MAX_POOL_2D", "REDUCE_MAX"}
)
# No mask gets past these.
_MASK_ENDS = frozenset({"SOFTMAX", "EXP", "LOGISTIC", "BATCH_MATMUL", *MULTIPLYING})
# The sum of two masks this large overflows.
_MASK_SIZE = 1e38


class Recorder:
    """`masked` gives the tensors in which an infinity is an attention mask's, and so no fault."""

    def __init__(self, masked: Callable[[], set[Tensor]]) -> None:
        self._masked = masked
        self._accumulators: defaultdict[Tensor, Accumulator] = defaultdict(Accumulator)
        self.peaks: dict[str, Peak] = {}

    def record(self, observations: Iterable[Observation], sample_index: int) -> None:
        for tensor, read, reductions in observations:
            accumulator = self._accumulators[tensor]
            if not tensor.is_float or accumulator.add(read(), reductions and reductions()):
                peak = Peak(accumulator.peak, sample_index)
                self.peaks[tensor.name] = max(peak, self.peaks.get(tensor.name, peak))
                continue
            has_nan = np.isnan(read()).any()
            if has_nan or tensor not in self._masked():
                raise ProbeError(
                    f"Sample {sample_index} gives {'NaN' if has_nan else 'infinity'} in tensor"
                    f" {tensor.name!r} of the float model. Check that the sample is preprocessed"
                    " as in training, or leave it out."
                )
            accumulator.add(np.nan_to_num(read()))

    def take(self) -> dict[str, TensorStatistics]:
        """The statistics of what was recorded since the last call."""
        found = {tensor.name: a.statistics() for tensor, a in self._accumulators.items()}
        self._accumulators.clear()
        return {name: tensor for name, tensor in found.items() if tensor}


def masked_tensors(model: Model) -> set[Tensor]:
    """The tensors between a huge constant and an op, such as SOFTMAX, that takes it in."""
    passing = (node for node in model.nodes() if node.op not in _MASK_ENDS)
    dependencies = Dependencies(passing, state_links(model))
    takers = (t for node in model.nodes() if node.op in _UNMASKING_OPS for t in node.operands)
    ahead = dependencies.before(takers)
    return ahead & dependencies.after(filter(_is_mask, ahead))


def _is_mask(tensor: Tensor) -> bool:
    data = tensor.data
    if data is None or data.dtype.kind != "f" or not data.size:
        return False
    return max(-float(np.min(data)), float(np.max(data))) >= _MASK_SIZE
