"""Gather observations into statistics, refusing values that are not finite."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from quantkit.calibrator.accumulator import Accumulator
from quantkit.calibrator.tensor_statistics import TensorStatistics
from quantkit.execution.stepping.segment import Observation, ProbeError
from quantkit.ir import Tensor


class Recorder:
    """`is_masked` tells where an infinity is an attention mask's, and so no fault."""

    def __init__(self, is_masked: Callable[[Tensor], bool]) -> None:
        self._is_masked = is_masked
        self._accumulators: defaultdict[Tensor, Accumulator] = defaultdict(Accumulator)

    def record(self, observations: Iterable[Observation], sample_index: int) -> None:
        for tensor, read, reductions in observations:
            accumulator = self._accumulators[tensor]
            if not tensor.is_float or accumulator.add(read(), reductions and reductions()):
                continue
            has_nan = np.isnan(read()).any()
            if has_nan or not self._is_masked(tensor):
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
