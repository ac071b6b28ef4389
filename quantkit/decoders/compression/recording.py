"""Run text through the float decoder, and keep on disk what each block was given."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from quantkit import progress
from quantkit.decoders.block import Block, Trace
from quantkit.decoders.decoder import READERS, Decoder, Slot
from quantkit.decoders.forward import block_of, embedded
from quantkit.execution.crew import current_crew
from quantkit.files import needing_room
from quantkit.ir import Array


class Recording:
    """With no `folder`, it keeps only `input_power`."""

    def __init__(self, decoder: Decoder, runs: Sequence[Array], folder: Path | None) -> None:
        self.runs, self._folder = runs, folder
        self.token_count = sum(map(len, runs))
        # The mean square of each input channel, by the first slot that reads it.
        self.input_power: dict[Slot, Array] = {}
        count, crew = len(decoder.architecture.blocks), current_crew()
        streams = list(map(partial(embedded, decoder, decoder.weights_of(None)), runs))
        for index in progress.track(range(count), "Calibrating", count):
            self._keep(index, streams)
            step, parts = partial(_steps, block_of(decoder, index)), crew.size()
            ends = np.linspace(0, len(streams), min(parts, len(streams)) + 1).astype(int)
            results = list(chain(*crew.map(step, [streams[a:b] for a, b in pairwise(ends)])))
            streams = [stream for stream, _ in results]
            for role in READERS:
                total = np.sum([squares[role] for _, squares in results], axis=0)
                self.input_power[Slot(index, role)] = total / self.token_count
        self._keep(count, streams)

    def streams_before(self, block: int) -> list[Array]:
        """One for each run. The block after the last is the head."""
        assert self._folder
        ends = np.cumsum([len(run) for run in self.runs])
        return np.split(np.load(self._folder / f"stream-{block}.npy"), ends[:-1])

    def batches(self, tokens: int) -> Iterator[slice]:
        """Runs of about so many tokens at a time."""
        start = size = 0
        for end, run in enumerate(self.runs, 1):
            size += len(run)
            if size >= tokens or end == len(self.runs):
                yield slice(start, end)
                start, size = end, 0

    def _keep(self, block: int, streams: Sequence[Array]) -> None:
        if self._folder:
            with needing_room():
                np.save(self._folder / f"stream-{block}.npy", np.concatenate(streams))


def _steps(block: Block, streams: Sequence[Array]) -> list[tuple[Array, dict[str, Array]]]:
    return [_step(block, stream) for stream in streams]


def _step(block: Block, stream: Array) -> tuple[Array, dict[str, Array]]:
    trace = Trace()
    stream = block.forward(stream, trace)
    return stream, {role: np.square(trace.inputs[role]).sum(0) for role in READERS}
