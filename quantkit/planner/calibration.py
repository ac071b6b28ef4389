"""A run's calibration pass, which later steps and the retrials of the run draw on."""

from typing import NamedTuple

from quantkit import progress
from quantkit.calibrator import Statistics, calibrate
from quantkit.calibrator.fingerprint import fingerprint
from quantkit.calibrator.outputs import SeenOutputs, worth_keeping
from quantkit.calibrator.statistics.model import kept_of
from quantkit.data import Dataset, Splits
from quantkit.planner.prepare import Prepared


class _Pass(NamedTuple):
    prepared: Prepared
    indices: frozenset[int]
    stats: Statistics


class Calibration:
    """For samples that all come from one dataset."""

    def __init__(self) -> None:
        self._latest: _Pass | None = None

    @property
    def outputs(self) -> SeenOutputs:
        """Those that a verdict may take for the source's. A respelling may be an approximation."""
        latest = self._latest
        exact = latest and not latest.prepared.respelled
        return SeenOutputs(kept_of(latest.stats)) if latest and exact else SeenOutputs()

    def run(
        self, prepared: Prepared, samples: Splits, apart: bool
    ) -> tuple[Statistics, Statistics]:
        """Statistics without the tuning samples if those are kept `apart`, and with them."""
        model, latest = prepared.model, self._latest
        indices = frozenset(samples.seen.indices.tolist())

        def over(data: Dataset) -> Statistics:
            return calibrate(model, data, storable=False, keep=worth_keeping(model, len(data)))

        # A stream cut in two would start its second half from a state that it never had.
        if apart and samples.tune is not samples.fit and not model.has_state():
            blind = over(samples.fit)
            with progress.listen(None):
                stats = blind.merge(over(samples.tune))
        elif (
            latest
            and latest.indices == indices
            and fingerprint(latest.prepared.model) == fingerprint(model)
        ):
            blind = stats = latest.stats
        else:
            blind = stats = over(samples.seen)
        self._latest = _Pass(prepared, indices, stats)
        return blind, stats
