"""Calibrate on a whole dataset, or batch by batch."""

from collections import deque
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from quantkit import journal, progress
from quantkit.calibrator.checkpoint import Checkpoint
from quantkit.calibrator.fingerprint import fingerprint
from quantkit.calibrator.gathering.collector import Collector
from quantkit.calibrator.shards import shards
from quantkit.calibrator.sharing import calibrate_on_cluster
from quantkit.calibrator.statistics.model import Statistics, decode, encode_beside_data
from quantkit.cores import usable_cores
from quantkit.data import Dataset, Sample, open_dataset
from quantkit.errors import QuantkitError
from quantkit.execution.cluster import Cluster, on_cluster
from quantkit.execution.crew import current_crew
from quantkit.execution.stepping.crash_notice import crash_notice
from quantkit.ir import Array, Model
from quantkit.ir.running import run_with

_STAGE = "Calibrating"


def calibrate(
    model: Model,
    dataset: Dataset,
    workers: int | None = None,
    scheduler: str | None = None,
    checkpoint: str | PathLike[str] | None = None,
    storable: bool = True,
    keep: Sequence[str] = (),
) -> Statistics:
    """The statistics are the same here, on `workers` local processes, and on a Dask `scheduler`.

    Progress is saved to `checkpoint` and resumed from it. That file is removed at the end.
    Statistics that need not be `storable` have no fingerprint, which spares digesting the weights.
    The tensors named in `keep` are kept whole, for `kept_of`.
    """
    if not len(dataset):
        raise QuantkitError("There are no samples to calibrate on. Give some with --data.")
    with on_cluster(workers, scheduler):
        return journal.step(
            lambda: ("calibration", fingerprint(model), dataset.fingerprint(), storable, keep),
            partial(_calibrate, model, dataset, checkpoint, storable, keep),
            encode_beside_data,
            decode,
        )


def _calibrate(
    model: Model,
    dataset: Dataset,
    checkpoint: str | PathLike[str] | None,
    storable: bool,
    keep: Collection[str],
) -> Statistics:
    digest = fingerprint(model) if storable else ""
    saved = Checkpoint(None if checkpoint is None else Path(checkpoint), model, digest, dataset)
    if isinstance(crew := current_crew(), Cluster):
        pieces = calibrate_on_cluster(crew, model, digest, dataset, saved.done.copy(), keep)
    else:
        pieces = _calibrate_here(model, digest, dataset, saved, keep)
    progress.report(_STAGE, saved.statistics.sample_count, len(dataset))
    with closing(pieces):
        for statistics, positions in pieces:
            saved.add(statistics, positions)
            if saved.is_due():
                saved.save()
            progress.report(_STAGE, saved.statistics.sample_count, len(dataset))
    saved.discard()
    return saved.statistics


def _calibrate_here(
    model: Model, model_fingerprint: str, dataset: Dataset, saved: Checkpoint, keep: Collection[str]
) -> Generator[tuple[Statistics, Array], None, None]:
    def until_due(samples: Iterator[Sample]) -> Iterator[Sample]:
        for done, sample in enumerate(samples, saved.statistics.sample_count):
            progress.report(_STAGE, done, len(dataset))
            yield sample
            if saved.is_due():
                return

    with crash_notice():
        collector = Collector(model, model_fingerprint, usable_cores(), keep)
        for lead_in, positions in shards(dataset, saved.done, model.has_state(), None):
            collector.replay(dataset.subset(lead_in))
            samples = iter(dataset.subset(positions))
            for first in samples:
                collector.observe(until_due(chain([first], samples)))
                statistics = collector.take()
                yield statistics, positions[: statistics.sample_count]
                positions = positions[statistics.sample_count :]


class Calibrator:
    """Gathers the statistics of a model from `quantkit.load`, batch by batch.

    `state_pairs` maps an output's name to the input that it feeds on the next call.
    """

    def __init__(
        self,
        model: Model,
        *,
        state_pairs: Mapping[str, str] | None = None,
        custom_op_libraries: Sequence[str | PathLike[str]] = (),
    ) -> None:
        if not isinstance(model, Model):
            raise QuantkitError(
                f"Calibrator takes a loaded model, not {type(model).__name__}. Pass it"
                " quantkit.load(path)."
            )
        self._model = run_with(model, state_pairs, custom_op_libraries)
        self._collector = Collector(self._model, fingerprint(self._model), usable_cores())
        self._statistics = self._collector.take()
        self._sample_count = self._stream = 0
        self._intact = True

    def observe(self, batch: Any) -> None:
        """Run the samples of a batch: an array or a dict of arrays, or any other form of data.

        For a model with state, they continue the stream of the batch before.
        """
        self._check_intact()
        dataset = open_dataset(batch, self._model)
        # Reading checks the values, so bad data is refused before any of the batch is counted.
        deque(dataset, maxlen=0)
        first_index, first_stream = self._sample_count, self._stream
        self._intact = False
        self._collector.observe(
            replace(sample, index=first_index + sample.index, stream=first_stream + sample.stream)
            for sample in dataset
        )
        self._intact = True
        self._sample_count += len(dataset)
        self._stream += dataset.streams[-1]

    def reset_state(self) -> None:
        """Start a new stream: the next sample meets a freshly loaded model."""
        self._stream += 1

    def statistics(self) -> Statistics:
        """The statistics of all samples so far. Later batches do not change the result."""
        self._check_intact()
        if not self._sample_count:
            raise QuantkitError("The Calibrator has seen no samples. Call observe(batch) first.")
        self._statistics = self._statistics.merge(self._collector.take())
        return self._statistics

    def _check_intact(self) -> None:
        if not self._intact:
            raise QuantkitError(
                "An earlier observe() stopped part-way, so this Calibrator has counted part of a"
                " sample. Start again with a new one."
            )
