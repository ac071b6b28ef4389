"""How much an error in each matrix would add to the KL divergence from float.

To second order, that is half the mean square of its effect on the log-probability of a token drawn
from the model's own prediction. One backward pass gives that for every matrix, with no labels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from quantkit.decoders.block import Block, Trace, rms_norm_gradient
from quantkit.decoders.compression.recording import Recording
from quantkit.decoders.decoder import HEAD, PROJECTIONS, TABLE, Decoder, Slot
from quantkit.decoders.forward import block_of, head_input
from quantkit.execution.crew import current_crew
from quantkit.ir import Array
from quantkit.mathematics.rotation import mixed

# The outputs of the others are nearly independent in their effect.
_LINKED_OUTPUTS = ("query", "key", "out", "down")
# Every token attends to the first, so its key and value must count in full. Elsewhere a few
# surprising tokens would drown the rest, and a token counts by the root of its effect.
_IN_FULL = ("key", "value")
_LOGITS_AT_ONCE = 1 << 24
# Batches run side by side. Full sums are costly to merge, so theirs are larger.
_TOKENS_AT_ONCE, _TOKENS_OF_FULL_SUMS = 512, 2048
_TINY = 1e-30


@dataclass(frozen=True)
class Sensitivity:
    """An error E costs tr(outputs E inputs E') / 2. A factor of one axis is a diagonal."""

    inputs: Array
    outputs: Array
    # The tokens that it rests on.
    count: int


def sensitivities(
    decoder: Decoder, recording: Recording, full: bool
) -> Iterator[dict[Slot, Sensitivity]]:
    """For each block from the last, then for the table and the head. Diagonals unless `full`."""
    architecture, count = decoder.architecture, recording.token_count
    head = _Head(decoder, recording, full)
    gradients, crew = head.gradients, current_crew()
    batches = list(recording.batches(_TOKENS_OF_FULL_SUMS if full else _TOKENS_AT_ONCE))
    for index in reversed(range(len(architecture.blocks))):
        sums = {role: _Sums(role, full) for role in PROJECTIONS}
        through = partial(_back_through, block_of(decoder, index), full)
        streams, at_once = recording.streams_before(index), crew.size()
        for start in range(0, len(batches), at_once):
            some = batches[start : start + at_once]
            results = crew.map(through, [streams[x] for x in some], [gradients[x] for x in some])
            for batch, (earlier, more) in zip(some, results, strict=True):
                gradients[batch] = earlier
                for role in PROJECTIONS:
                    sums[role].merge(more[role])
        yield {Slot(index, role): sums.pop(role).result(count) for role in PROJECTIONS}

    rows = np.concatenate(gradients) * architecture.embedding_scale
    looked_up = _moment(mixed(rows, head.table_mixer.T), full) / count
    # Tokens that this text lacks are not lacking from all text.
    shares = (head.shares + head.shares.mean()) / 2
    if HEAD in decoder.shapes:
        yield {
            TABLE: Sensitivity(looked_up, shares, count),
            HEAD: Sensitivity(head.inputs, shares, count),
        }
    else:
        yield {TABLE: Sensitivity(looked_up + head.inputs, shares, count)}


def presumed(decoder: Decoder) -> Iterator[dict[Slot, Sensitivity]]:
    """With no samples: each matrix's relative error counts alike, and a table's as much as all."""

    def of(slot: Slot) -> Sensitivity:
        matrix = decoder.read(slot)
        importance = len(decoder.matrices) if slot.block is None else 1
        outputs = np.full(len(matrix), importance / (float(np.vdot(matrix, matrix)) + _TINY))
        return Sensitivity(np.ones(matrix.shape[1], np.float32), outputs, 0)

    for block in (*range(len(decoder.architecture.blocks)), None):
        yield {slot: of(slot) for slot in decoder.matrices if slot.block == block}


class _Head:
    """Draws a next token at each position, and starts the gradients from it."""

    def __init__(self, decoder: Decoder, recording: Recording, full: bool) -> None:
        ends, generator = decoder.weights_of(None), np.random.default_rng(0)
        self.table_mixer, matrix = ends["table_mixer"], ends[decoder.head.role]
        streams = recording.streams_before(len(decoder.architecture.blocks))
        stream = np.concatenate(streams)
        hidden = head_input(decoder, ends, stream)
        step = max(1, _LOGITS_AT_ONCE // decoder.vocabulary)
        # The mean probability of each token.
        self.shares = np.zeros(decoder.vocabulary)
        pulls, doubts = [], []
        for start in range(0, len(hidden), step):
            pull, doubt = self._draw(hidden[start : start + step], matrix, generator)
            pulls.append(pull)
            doubts.append(doubt)
        self.shares /= len(hidden)
        self.inputs = _moment(hidden, full, np.concatenate(doubts)) / len(hidden)
        pull = mixed(np.concatenate(pulls), ends["head_mixer"].T) * ends.get("final_norm", 1)
        gradient = rms_norm_gradient(pull, stream, decoder.architecture.epsilon)
        self.gradients = np.split(gradient, np.cumsum([len(x) for x in streams])[:-1])

    def _draw(
        self, hidden: Array, matrix: Array, generator: np.random.Generator
    ) -> tuple[Array, Array]:
        """The gradient of `hidden`, and the chance that two draws would differ."""
        chances = hidden @ matrix.T
        chances -= chances.max(1, keepdims=True)
        np.exp(np.maximum(chances, -50, out=chances), out=chances)
        chances /= chances.sum(1, keepdims=True)
        self.shares += chances.sum(0)
        below = chances.cumsum(1)
        drawn = (below < generator.random((len(below), 1), np.float32) * below[:, -1:]).sum(1)
        return matrix[drawn] - chances @ matrix, np.maximum(1 - np.vecdot(chances, chances), 0)


class _Sums:
    def __init__(self, role: str, full: bool) -> None:
        self._full, self._linked = full, full and role in _LINKED_OUTPUTS
        self._exponent = 1.0 if role in _IN_FULL else 0.5
        self._inputs = self._outputs = np.zeros((), np.float32)
        self._weight = self._effect = _TINY

    def add(self, inputs: Array, gradients: Array) -> None:
        effects = np.vecdot(gradients, gradients) + np.float32(_TINY)
        weights = effects**self._exponent
        self._inputs = self._inputs + _moment(inputs, self._full, weights)
        self._outputs = self._outputs + _moment(gradients, self._linked, weights / effects)
        self._weight += float(weights.sum())
        self._effect += float(effects.sum())

    def merge(self, other: "_Sums") -> None:
        self._inputs, self._outputs = self._inputs + other._inputs, self._outputs + other._outputs
        self._weight += other._weight
        self._effect += other._effect

    def result(self, count: int) -> Sensitivity:
        outputs = self._outputs * (self._effect / count / self._weight)
        return Sensitivity(self._inputs / self._weight, outputs, count)


def _back_through(
    block: Block, full: bool, streams: Sequence[Array], gradients: Sequence[Array]
) -> tuple[list[Array], dict[str, _Sums]]:
    """The gradients of some runs before the block, and their sums for each of its projections."""
    traces, earlier = [Trace() for _ in streams], []
    for stream, gradient, trace in zip(streams, gradients, traces, strict=True):
        block.forward(stream, trace)
        earlier.append(block.backward(gradient, trace))
        trace.kept.clear()
    sums = {role: _Sums(role, full) for role in PROJECTIONS}
    for role in PROJECTIONS:
        sums[role].add(
            np.concatenate([trace.inputs[role] for trace in traces]),
            np.concatenate([trace.gradients[role] for trace in traces]),
        )
    return earlier, sums


def _moment(rows: Array, full: bool, weights: Array | None = None) -> Array:
    rows = rows if weights is None else rows * np.sqrt(weights)[:, None]
    return rows.T @ rows if full else np.square(rows).sum(0)
