"""Choose the calls that the C source tests a board with.

A confident classifier gives the same saturated output with damaged weights as with sound ones. So
the calls are those whose outputs lie between their extremes, where any change shows.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quantkit.data import Dataset, Sample
from quantkit.data.splits import at_most
from quantkit.execution import Program
from quantkit.execution.stream import run_stream
from quantkit.ir import Array, Model

_MOST_CANDIDATES, _MOST_CANDIDATE_BYTES = 64, 16 << 20
# The calls take flash, so large inputs get fewer.
_MOST_CALLS, _MOST_CALL_BYTES = 8, 16 << 10
# Two classes at 85% and 15% have this much play.
_ENOUGH_PLAY = 0.25
_BISECTIONS = 6


class SelfTestCall(NamedTuple):
    """Real values, by the names in the signature."""

    feed: Mapping[str, Array]
    outputs: Mapping[str, Array]


def candidates(data: Dataset) -> list[Sample]:
    """Some samples, copied so that they outlast their files."""
    each = sum(values.nbytes for values in next(iter(data)).feed.values())
    count = min(_MOST_CANDIDATES, max(2, _MOST_CANDIDATE_BYTES // max(each, 1)))
    return [
        replace(sample, feed={name: np.array(values) for name, values in sample.feed.items()})
        for sample in at_most(data, count)
    ]


def choose_calls(
    program: Program, path: Path, model: Model, samples: Sequence[Sample]
) -> list[SelfTestCall]:
    """Calls to make in this order on the freshly loaded file, which holds `model`."""
    program.load_file(path, model)
    key, recorder = samples[0].signature, _Recorder(program)
    for _ in run_stream(recorder, samples, model.state_pairs):
        pass
    calls, count = recorder.calls, _affordable(model)
    play = _Play(calls)
    if model.has_state():
        # Consecutive calls, since only a later one shows that the state was kept.
        first = max(range(max(1, len(calls) - count + 1)), key=lambda i: play.of(calls[i]).sum())
        feeds = [call.feed for call in calls[first : first + count]]
    else:
        if sum(play.of(call).sum() >= _ENOUGH_PLAY for call in calls) < count:
            pairs = islice(_unlike_pairs(calls, play), count)
            calls = calls + [_between(program, key, play, *pair) for pair in pairs]
        feeds = [call.feed for call in _covering(calls, play, count)]
    # Not a reset: a custom op may keep a state that the graph does not show.
    program.load_file(path, model)
    return [SelfTestCall(feed, program.run(key, feed)) for feed in feeds]


class _Recorder:
    """Keeps each call as it was made, with any state that was fed back."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.calls: list[SelfTestCall] = []

    def run(self, signature: str, feed: Mapping[str, Array]) -> dict[str, Array]:
        outputs = self._program.run(signature, feed)
        self.calls.append(SelfTestCall(feed, outputs))
        return outputs

    def reset(self) -> None:
        self._program.reset()

    def zeros(self, signature: str) -> dict[str, Array]:
        return self._program.zeros(signature)


class _Play:
    """How far each output value is free to move, judged by the extremes of some calls."""

    def __init__(self, calls: Sequence[SelfTestCall]) -> None:
        self._extremes = {
            name: (
                min(_flat(call.outputs[name]).min(initial=np.inf) for call in calls),
                max(_flat(call.outputs[name]).max(initial=-np.inf) for call in calls),
            )
            for name in calls[0].outputs
        }
        self._usual_spread = float(np.median([_spread(call) for call in calls]))

    def levels(self, call: SelfTestCall) -> Array:
        """Every output value, from 0 at its tensor's lowest to 1 at its highest."""
        scaled = [
            (_flat(call.outputs[name]) - low) / (high - low or 1)
            for name, (low, high) in self._extremes.items()
        ]
        return np.clip(np.concatenate(scaled), 0, 1)

    def of(self, call: SelfTestCall) -> Array:
        levels = self.levels(call)
        # Silence leaves a classifier unsure too, but multiplies the first weights by nothing.
        strength = min(1.0, _spread(call) / self._usual_spread) if self._usual_spread else 1.0
        return np.asarray(levels * (1 - levels) * strength)


def _flat(values: Array) -> Array:
    if values.dtype.kind not in "biuf":
        return np.zeros(0)
    return np.nan_to_num(values.astype(np.float64).ravel(), posinf=0, neginf=0)


def _spread(call: SelfTestCall) -> float:
    return sum(float(flat.std()) for flat in map(_flat, call.feed.values()) if flat.size)


def _affordable(model: Model) -> int:
    graph = model.signatures[0].graph
    each = sum(
        int(np.prod(tensor.allocated_shape)) * np.dtype(tensor.dtype).itemsize
        for tensor in (*graph.inputs, *graph.outputs)
        if tensor.dtype != "string"
    )
    return max(2 if model.has_state() else 1, min(_MOST_CALLS, _MOST_CALL_BYTES // max(each, 1)))


def _unlike_pairs(
    calls: Sequence[SelfTestCall], play: _Play
) -> Iterator[tuple[SelfTestCall, SelfTestCall]]:
    """Calls of real inputs whose outputs are far apart, as those of two classes are. Each once."""
    if any(values.dtype.kind != "f" for values in calls[0].feed.values()):
        return
    levels, used = [play.levels(call) for call in calls], set[int]()
    for a, b in combinations(range(len(calls)), 2):
        if not used & {a, b} and np.abs(levels[a] - levels[b]).max(initial=0) > 0.5:
            used |= {a, b}
            yield calls[a], calls[b]


def _between(
    program: Program, key: str, play: _Play, a: SelfTestCall, b: SelfTestCall
) -> SelfTestCall:
    """A blend of two inputs, near where the output turns from that of one to that of the other."""
    ends, blends = (play.levels(a), play.levels(b)), []
    for _ in range(_BISECTIONS):
        feed = {name: (values + b.feed[name]) / 2 for name, values in a.feed.items()}
        blends.append(blend := SelfTestCall(feed, program.run(key, feed)))
        from_a, from_b = (np.abs(play.levels(blend) - end).sum() for end in ends)
        a, b = (blend, b) if from_a < from_b else (a, blend)
    return max(blends, key=lambda call: play.of(call).sum())


def _covering(calls: Sequence[SelfTestCall], play: _Play, count: int) -> Iterator[SelfTestCall]:
    """The call with the most play, then those that add most where the others have little."""
    left = {index: play.of(call) for index, call in enumerate(calls)}
    covered = np.zeros_like(left[0])
    for _ in range(min(count, len(calls))):
        best = max(left, key=lambda index: np.sqrt(covered + left[index]).sum())
        covered += left.pop(best)
        yield calls[best]
