"""How far a calibration has come, saved now and then so that it can be resumed."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.archive import read_archive, write_archive
from quantkit.calibrator.statistics.model import Statistics, decode, encode
from quantkit.data import Dataset
from quantkit.errors import QuantkitError
from quantkit.files import check_writable
from quantkit.ir import Array, Model

_INTERVAL_SECONDS = 10.0
# Saving may take up this share of the time.
_SAVING_SHARE = 0.05
_REMEDY = "Delete it, or name another checkpoint file."


class Checkpoint:
    """`statistics` covers exactly the positions that are `done`. Without a path, none is saved."""

    def __init__(
        self, path: Path | None, model: Model, model_fingerprint: str, dataset: Dataset
    ) -> None:
        self._path = path
        self.done = np.zeros(len(dataset), bool)
        self.statistics = Statistics(model_fingerprint, 0, {}, frozenset(), {})
        self._next_save = time.monotonic() + _INTERVAL_SECONDS
        if path is None:
            return
        check_writable(path)
        self._job = {
            "model": model_fingerprint,
            "data": dataset.fingerprint(),
            "state pairs": [list(pair) for pair in sorted(model.state_pairs.items())],
        }
        if path.exists():
            read_archive(path, "checkpoint", self._restore, _REMEDY)

    def add(self, statistics: Statistics, positions: Array) -> None:
        self.statistics = self.statistics.merge(statistics)
        self.done[positions] = True

    def is_due(self) -> bool:
        return self._path is not None and time.monotonic() >= self._next_save

    def save(self) -> None:
        assert self._path is not None
        started = time.monotonic()
        spans = np.flatnonzero(np.diff(self.done, prepend=False, append=False)).reshape(-1, 2)
        content = {"job": self._job, "done": spans.tolist(), "statistics": encode(self.statistics)}
        write_archive(self._path, "checkpoint", content)
        now = time.monotonic()
        self._next_save = now + max(_INTERVAL_SECONDS, (now - started) / _SAVING_SHARE)

    def discard(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)

    def _restore(self, content: dict[str, Any]) -> None:
        for part, value in self._job.items():
            if content["job"][part] != value:
                raise QuantkitError(
                    f"The checkpoint {self._path} is from another calibration: it differs in the"
                    f" {part}. {_REMEDY}"
                )
        self.statistics = decode(content["statistics"])
        for start, end in content["done"]:
            self.done[start:end] = True
        if self.done.sum() != self.statistics.sample_count:
            raise ValueError("the sample counts differ")
