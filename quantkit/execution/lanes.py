"""A model in several worker processes, which keep the cores busier than a runtime's threads do."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from quantkit.cores import in_lanes, usable_cores
from quantkit.execution.program import Program
from quantkit.execution.runtimes import Runtime
from quantkit.execution.threads import lanes_for, threads_for
from quantkit.ir import Array, Model

if TYPE_CHECKING:
    from quantkit.data import Sample

R = TypeVar("R")


class Lanes(Program):
    """Spreads a stream's samples, which must be independent. The first lane does all else."""

    def __init__(self, runtime: Runtime, threads: Sequence[int]) -> None:
        super().__init__(runtime, threads[0])
        self._others = [Program(runtime, count) for count in threads[1:]]
        self.cores, self._unfinished = sum(threads), False

    @property
    def _lanes(self) -> list[Program]:
        return [self, *self._others]

    def __enter__(self) -> Self:
        for other in self._others:
            other.__enter__()
        return super().__enter__()

    def close(self) -> None:
        if self._unfinished:
            # Threads may still be calling these workers, so none can serve another program.
            for lane in self._lanes:
                lane._stop()
        for other in self._others:
            other.close()
        super().close()

    def load_file(self, path: Path, like: Model | None = None, arena: int | None = None) -> None:
        def load(_: None, lane: Program) -> None:
            Program.load_file(lane, path, like, arena)

        list(self._watched(in_lanes([None] * len(self._lanes), load, self._lanes)))

    def stream(self, samples: Iterable["Sample"]) -> Iterator[tuple["Sample", dict[str, Array]]]:
        calls = in_lanes(self._lanes, lambda lane, x: (x, lane.run(x.signature, x.feed)), samples)
        return self._watched(calls)

    def peak_memory(self) -> int:
        return sum(map(Program.peak_memory, self._lanes))

    def _watched(self, results: Iterator[R]) -> Iterator[R]:
        self._unfinished = True
        yield from results
        self._unfinished = False


def on_all_cores(model: Model, runtime: Runtime) -> Program:
    """For many samples of this model, or of those made from it."""
    threads = lanes_for(model, usable_cores(), runtime.slowdown)
    # An error or Ctrl-C waits for the calls that lanes have begun, and a loop may be endless.
    if len(threads) == 1 or runtime.is_gpu or any(node.op == "WHILE" for node in model.nodes()):
        return Program(runtime, threads_for(model.nodes()))
    return Lanes(runtime, threads)
