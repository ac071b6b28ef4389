"""A model in several worker processes, which keep the cores busier than a runtime's threads do."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Self

from quantkit.cores import in_lanes, usable_cores
from quantkit.execution.program import Program
from quantkit.execution.runtimes import Runtime
from quantkit.execution.threads import lanes_for, threads_for
from quantkit.ir import Array, Model

if TYPE_CHECKING:
    from quantkit.data import Sample


class Lanes(Program):
    """Spreads a stream's samples, which must be independent. The first lane does all else."""

    def __init__(self, runtime: Runtime, count: int, threads: int) -> None:
        super().__init__(runtime, threads)
        self._others = [Program(runtime, threads) for _ in range(count - 1)]
        self._lanes = [self, *self._others]
        self.cores = count * threads

    def __enter__(self) -> Self:
        for other in self._others:
            other.__enter__()
        return super().__enter__()

    def close(self) -> None:
        for other in self._others:
            other.close()
        super().close()

    def load_file(self, path: Path, like: Model | None = None, arena: int | None = None) -> None:
        def load(_: None, lane: Program) -> None:
            Program.load_file(lane, path, like, arena)

        list(in_lanes([None] * len(self._lanes), load, self._lanes))

    def stream(self, samples: Iterable["Sample"]) -> Iterator[tuple["Sample", dict[str, Array]]]:
        return in_lanes(self._lanes, lambda lane, x: (x, lane.run(x.signature, x.feed)), samples)

    def peak_memory(self) -> int:
        return sum(map(Program.peak_memory, self._lanes))


def on_all_cores(model: Model, runtime: Runtime) -> Program:
    """For many samples of this model, or of those made from it."""
    cores = usable_cores()
    # An error or Ctrl-C waits for the calls that lanes have begun, and a loop may be endless.
    alone = runtime.is_gpu or any(node.op == "WHILE" for node in model.nodes())
    count = 1 if alone else lanes_for(model, cores, runtime.slowdown)
    if count == 1:
        return Program(runtime, threads_for(model.nodes()))
    return Lanes(runtime, count, cores // count)
