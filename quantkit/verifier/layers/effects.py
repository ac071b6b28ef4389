"""What each layer's error does to the outputs, found by adding it alone to the float model.

A layer's own SQNR cannot tell: scores rounded away beside a mask of -1e9 read 180 dB.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit import progress
from quantkit.data import Sample
from quantkit.execution import Program
from quantkit.fidelity import Tally
from quantkit.fidelity.classes import centred_error
from quantkit.fidelity.parts import all_parts
from quantkit.ir import Array, Model
from quantkit.ops import work
from quantkit.verifier.layers.twins import tap

# The work allowed for all trials, in multiplications, so that no result rests on a measured time.
_WORK = 3e11
_FEWEST_TRIALS = 24
# What moving one value, and one tensor, in and out of the runtime costs in that unit.
_VALUE_COST = 40
_TENSOR_COST = 1e6


@dataclass(frozen=True)
class Effect:
    """Noise over signal in the part of the outputs that suffers most."""

    ratio: float
    # It was measured for a group of layers, and shared out by their own noise.
    estimated: bool = False


class Disturbance:
    """Runs the disturbed twin with the errors of some tensors, and compares with no errors."""

    def __init__(
        self,
        model: Model,
        twin: Program,
        samples: Sequence[Sample],
        errors: Sequence[Mapping[str, Array]],
    ) -> None:
        self.twin, self.samples, self.errors, self.parts = twin, samples, errors, all_parts(model)
        self.zeros = {e.shape: np.zeros(e.shape, np.float32) for d in errors for e in d.values()}
        self.expected = [outputs for _, outputs in self.run(())]
        taps = sum(_TENSOR_COST + _VALUE_COST * e.size for d in errors for e in d.values())
        cost = taps + len(samples) * sum(map(work, model.nodes()))
        self.affordable = max(_FEWEST_TRIALS, int(_WORK / max(cost, 1)))

    def run(self, names: Sequence[str]) -> Iterator[tuple[Sample, dict[str, Array]]]:
        chosen, calls = set(names), []
        for sample, errors in zip(self.samples, self.errors, strict=True):
            taps = {tap(n): e if n in chosen else self.zeros[e.shape] for n, e in errors.items()}
            calls.append(replace(sample, feed={**sample.feed, **taps}))
        return self.twin.stream(calls)

    def __call__(self, names: Sequence[str]) -> float:
        tally = Tally(self.parts, centred_error)
        for expected, (sample, actual) in zip(self.expected, self.run(names), strict=True):
            tally.add(sample.signature, expected, actual)
        ratios = (part.class_ratio if part.class_signal else part.ratio for part in tally.parts)
        return max(filter(None, ratios), default=0)


def search_effects(
    trial: Callable[[Sequence[str]], float], affordable: int, noise: Mapping[str, float]
) -> dict[str, Effect]:
    """Try each tensor alone if that is affordable, or else keep halving the worst group.

    `noise` gives each tensor's own noise over signal, in the order of the network.
    """
    names = list(noise)
    total = min(len(names), affordable)
    step = 1 if len(names) <= affordable else math.ceil(3 * len(names) / affordable)
    untried = [names[start : start + step] for start in range(0, len(names), step)]
    effects: dict[str, Effect] = {}
    groups: list[tuple[float, list[str]]] = []
    done = 0
    while untried:
        group = untried.pop()
        ratio, done = trial(group), done + 1
        progress.report("Tracing errors to the outputs", done, total)
        if len(group) == 1:
            effects[group[0]] = Effect(ratio)
        else:
            heapq.heappush(groups, (-ratio, group))
        if not untried and groups and done + 2 <= affordable:
            _, group = heapq.heappop(groups)
            untried = [group[: len(group) // 2], group[len(group) // 2 :]]
    for negated, group in groups:
        effects |= share_out(-negated, {name: noise[name] for name in group})
    return effects


def share_out(ratio: float, noise: Mapping[str, float]) -> dict[str, Effect]:
    total = sum(noise.values()) or 1.0
    return {name: Effect(ratio * own / total, estimated=True) for name, own in noise.items()}
