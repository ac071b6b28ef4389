"""What models gave on some samples, kept so that none runs on them twice."""

from collections.abc import Callable, Hashable, Iterable, Iterator

from quantkit.calibrator.outputs import SeenOutputs
from quantkit.data import Sample
from quantkit.ir import Array

Outputs = dict[str, Array]
Call = tuple[Sample, Outputs]

# For all candidates together. Only the last few are ever asked for again.
_MOST_BYTES = 64 << 20


class KnownOutputs:
    """For the trials of one float model, whose samples come from one dataset."""

    def __init__(self, seen: SeenOutputs | None = None) -> None:
        self.seen = seen or SeenOutputs()
        # Of the float model, by which a candidate's loop is found to circle.
        self.slowest_run_s = 0.0
        self._references: dict[Hashable, list[Call]] = {}
        self._candidates: dict[Hashable, tuple[list[Outputs], int]] = {}

    def of_float(self, key: Hashable, record: Callable[[], list[Call]]) -> list[Call]:
        if key not in self._references:
            self._references[key] = record()
        return self._references[key]

    def of_candidate(
        self, key: Hashable, run: Callable[[], Iterable[Outputs]]
    ) -> Iterator[Outputs]:
        if key in self._candidates:
            yield from self._candidates[key][0]
            return
        kept, size = [], 0
        for outputs in run():
            size += sum(values.nbytes for values in outputs.values())
            kept += [outputs] * (size <= _MOST_BYTES)
            yield outputs
        if size <= _MOST_BYTES:
            self._candidates[key] = kept, size
            while sum(size for _, size in self._candidates.values()) > _MOST_BYTES:
                del self._candidates[next(iter(self._candidates))]
