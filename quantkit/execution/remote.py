"""A model that runs on a crew's workers, each over a part of the samples."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING
from uuid import UUID, uuid4

import numpy as np

from quantkit.execution.crew import Crew
from quantkit.execution.program import Program
from quantkit.execution.runtimes import Runtime
from quantkit.exporter import Exported
from quantkit.ir import Array, Model

if TYPE_CHECKING:
    from quantkit.data import Sample

# On a worker: the programs that wait for the next candidate, each with the one that it has loaded.
_idle: defaultdict[tuple[Runtime, int], list[tuple[Program, UUID]]] = defaultdict(list)


class RemoteProgram:
    """A model that does not load fails when it is run."""

    def __init__(self, crew: Crew, runtime: Runtime, threads: int) -> None:
        self._crew, self._kind = crew, (runtime, threads)
        self._float_run_s: float | None = None

    def load(self, model: Model, name: str, file: Exported) -> None:
        """Each worker exports the model for itself, since a `file` cannot be pickled."""
        self._loaded, self._has_state = (uuid4(), name), model.has_state()
        (self._model,) = self._crew.keep(Model.copy, [model])

    def limit_loops(self, float_run_s: float) -> None:
        self._float_run_s = float_run_s

    def stream(self, samples: Iterable["Sample"]) -> Iterator[tuple["Sample", dict[str, Array]]]:
        listed = list(samples)
        count = min(1 if self._has_state else self._crew.size(), len(listed))
        parts = np.array_split(range(len(listed)), count) if count else []
        run = partial(_outputs, self._kind, *self._loaded, self._float_run_s)
        found = self._crew.map(run, [self._model] * count, [[listed[i] for i in p] for p in parts])
        return zip(listed, chain(*found), strict=True)


def close_idle_programs() -> None:
    for programs in _idle.values():
        while programs:
            programs.pop()[0].close()


def _outputs(
    kind: tuple[Runtime, int],
    wanted: UUID,
    name: str,
    float_run_s: float | None,
    model: Model,
    samples: list["Sample"],
) -> list[dict[str, Array]]:
    try:
        program, loaded = _idle[kind].pop()
    except IndexError:
        program, loaded = Program(*kind), None
    try:
        if loaded != wanted:
            program.load(model, name)
        if float_run_s is not None:
            program.limit_loops(float_run_s)
        outputs = [found for _, found in program.stream(samples)]
    except BaseException:
        program.close()
        raise
    _idle[kind].append((program, wanted))
    return outputs
