"""Feed samples to probes in this process, and keep their statistics."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, reduce

from quantkit.calibrator.gathering.recorder import Recorder, masked_tensors
from quantkit.calibrator.gathering.untaken_arms import UntakenArms
from quantkit.calibrator.statistics.model import Statistics
from quantkit.data import Sample
from quantkit.execution.stepping.probe import Probe
from quantkit.execution.threads import is_heavy
from quantkit.ir import Model
from quantkit.ir.edges import BRIGHTEST

# More lanes than this mostly wait for Python's lock.
_MAX_LANES = 4
# Each lane holds the weights twice: in its file, and packed by XNNPACK.
_LANE_WEIGHT_BYTES = 256 << 20


class Lane:
    """One probe, which takes samples one after another."""

    def __init__(self, model: Model, model_fingerprint: str, threads: int) -> None:
        self._fingerprint, self._pixel_inputs = model_fingerprint, model.pixel_inputs
        self._probe = Probe(model, None, threads, reduces=True)
        masked = cache(lambda: masked_tensors(model))
        self._recorder = Recorder(masked)
        self._arms = UntakenArms(model, self._probe, masked)
        self._sample_count = 0

    def observe(self, sample: Sample) -> None:
        state = self._probe.state_for(sample)
        before, call = state.copy(), self._probe.start(state)
        self._recorder.record(self._probe.observe(sample, call), sample.index)
        self._arms.explore(sample, before, call)
        self._sample_count += 1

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
        return Statistics(self._fingerprint, count, seen, taken, trials, peaks)


class Collector:
    """Spreads independent samples over lanes, which keeps the cores busy during numpy's part."""

    def __init__(self, model: Model, model_fingerprint: str, cores: int) -> None:
        count = _lane_count(model, cores)
        self._lanes = [Lane(model, model_fingerprint, cores // count) for _ in range(count)]

    def observe(self, samples: Iterable[Sample]) -> None:
        if len(self._lanes) == 1:
            for sample in samples:
                self._lanes[0].observe(sample)
            return
        idle = list(self._lanes)

        def work(sample: Sample) -> None:
            lane = idle.pop()
            try:
                lane.observe(sample)
            finally:
                idle.append(lane)

        # Results are awaited in order, so an error names the first bad sample.
        running: deque[Future[None]] = deque()
        with ThreadPoolExecutor(len(self._lanes)) as pool:
            for sample in samples:
                running.append(pool.submit(work, sample))
                if len(running) > 2 * len(self._lanes):
                    running.popleft().result()
            for future in running:
                future.result()

    def replay(self, lead_in: Iterable[Sample]) -> None:
        """Start afresh, then reach the state that follows these samples without counting them."""
        self._lanes[0].replay(lead_in)

    def take(self) -> Statistics:
        """The statistics of the samples observed since the last call."""
        return reduce(Statistics.merge, (lane.take() for lane in self._lanes))


def _lane_count(model: Model, cores: int) -> int:
    nodes = list(model.nodes())
    ordered = model.has_state() or any(node.op == "CUSTOM" for node in nodes)
    if ordered or not is_heavy(nodes):
        return 1
    weights = sum(t.data.nbytes for t in model.tensors() if t.data is not None)
    return max(1, min(cores, _MAX_LANES, _LANE_WEIGHT_BYTES // max(weights, 1)))
