"""Feed samples to probes in this process, and keep their statistics."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache, reduce

from quantkit.calibrator.gathering.recorder import Recorder, masked_tensors
from quantkit.calibrator.gathering.untaken_arms import UntakenArms
from quantkit.calibrator.statistics.model import Statistics
from quantkit.cores import in_lanes
from quantkit.data import Sample
from quantkit.execution.stepping.probe import Probe
from quantkit.execution.stepping.segment import Observation
from quantkit.execution.threads import lanes_for
from quantkit.ir import Array, Model
from quantkit.ir.edges import BRIGHTEST


class Lane:
    """One probe, which takes samples one after another."""

    def __init__(
        self, model: Model, model_fingerprint: str, threads: int, keep: Collection[str]
    ) -> None:
        self._fingerprint, self._pixel_inputs = model_fingerprint, model.pixel_inputs
        self._probe = Probe(model, None, threads, reduces=True)
        masked = cache(lambda: masked_tensors(model))
        self._recorder = Recorder(masked)
        self._arms = UntakenArms(model, self._probe, masked)
        self._sample_count = 0
        self._keep, self._kept = keep, dict[int, dict[str, Array]]()

    def observe(self, sample: Sample) -> None:
        state = self._probe.state_for(sample)
        before, call = state.copy(), self._probe.start(state)
        observations = self._probe.observe(sample, call)
        self._recorder.record(self._keeping(observations, sample.index), sample.index)
        self._arms.explore(sample, before, call)
        self._sample_count += 1

    def _keeping(self, observations: Iterable[Observation], index: int) -> Iterator[Observation]:
        for observation in observations:
            tensor, read, _ = observation
            # Whoever asked has reckoned with that size.
            if tensor.name in self._keep and read().size <= math.prod(tensor.allocated_shape):
                self._kept.setdefault(index, {})[tensor.name] = read().copy()
            yield observation

    def replay(self, samples: Iterable[Sample]) -> None:
        self._probe.end_stream()
        last = None
        for sample in samples:
            state = self._probe.state_for(sample)
            last = sample, state.copy(), self._probe.start(state)
            deque(self._probe.observe(sample, last[2]), maxlen=0)
        if last:
            self._arms.explore(*last)
            self._arms.take()

    def take(self) -> Statistics:
        count, self._sample_count = self._sample_count, 0
        taken, trials = self._arms.take()
        peaks, seen = dict(self._recorder.peaks), self._recorder.take()
        # With every pixel value in range, 8 bits hold each exactly.
        for name in seen.keys() & self._pixel_inputs:
            seen[name] = replace(seen[name], min=0.0, max=BRIGHTEST)
        kept, self._kept = self._kept, {}
        return Statistics(self._fingerprint, count, seen, taken, trials, peaks, kept)


class Collector:
    """Spreads independent samples over lanes, which keeps the cores busy during numpy's part."""

    def __init__(
        self, model: Model, model_fingerprint: str, cores: int, keep: Collection[str] = ()
    ) -> None:
        """The tensors named in `keep` are kept whole, for each sample."""
        self._lanes = [Lane(model, model_fingerprint, n, keep) for n in lanes_for(model, cores)]

    def observe(self, samples: Iterable[Sample]) -> None:
        deque(in_lanes(self._lanes, Lane.observe, samples), maxlen=0)

    def replay(self, lead_in: Iterable[Sample]) -> None:
        """Start afresh, then reach the state that follows these samples without counting them."""
        self._lanes[0].replay(lead_in)

    def take(self) -> Statistics:
        """The statistics of the samples observed since the last call."""
        return reduce(Statistics.merge, (lane.take() for lane in self._lanes))
