"""What each layer's error does to the outputs, found by adding it alone to the float model.

A layer's own SQNR cannot tell: scores rounded away beside a mask of -1e9 read 180 dB.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit import progress
from quantkit.data import Sample
from quantkit.ir import Array, Model
from quantkit.ops import OPS, weight_tensor
from quantkit.runtime import run_stream
from quantkit.runtime.litert import Session
from quantkit.verifier.fidelity import energy
from quantkit.verifier.parts import Part, output_parts
from quantkit.verifier.twins import tap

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


class Trials:
    """Runs the disturbed twin with the errors of some tensors, and compares with no errors."""

    def __init__(
        self,
        model: Model,
        session: Session,
        samples: Sequence[Sample],
        errors: Sequence[Mapping[str, Array]],
    ) -> None:
        self.session, self.samples, self.errors = session, samples, errors
        self.state_pairs = model.state_pairs
        self.stateful = model.has_state()
        self.parts = {s.key: output_parts(model, s.key) for s in model.signatures}
        self.zeros = {e.shape: np.zeros(e.shape, np.float32) for d in errors for e in d.values()}
        self.expected = self.run(())
        taps = sum(_TENSOR_COST + _VALUE_COST * e.size for d in errors for e in d.values())
        cost = taps + len(samples) * _multiplications(model, errors[0])
        self.affordable = max(_FEWEST_TRIALS, int(_WORK / max(cost, 1)))

    def run(self, names: Sequence[str]) -> list[dict[str, Array]]:
        chosen, calls = set(names), []
        for sample, errors in zip(self.samples, self.errors, strict=True):
            taps = {tap(n): e if n in chosen else self.zeros[e.shape] for n, e in errors.items()}
            calls.append(replace(sample, feed={**sample.feed, **taps}))
        if self.stateful:
            return list(run_stream(self.session, calls, self.state_pairs))
        # A stream starts by loading the model again, which is wasted where it has no state.
        return [self.session.run(call.signature, call.feed) for call in calls]

    def __call__(self, names: Sequence[str]) -> float:
        sums: dict[tuple[str, Part], Array] = defaultdict(lambda: np.zeros(2))
        for sample, expected, actual in zip(
            self.samples, self.expected, self.run(names), strict=True
        ):
            for part in self.parts[sample.signature]:
                pair = expected[part.output], actual[part.output]
                sums[sample.signature, part] += _signal_and_noise(part, *pair)
        return max((float(noise / signal) for signal, noise in sums.values() if signal), default=0)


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


def _signal_and_noise(part: Part, expected: Array, actual: Array) -> tuple[float, float]:
    same_size = expected.shape == actual.shape
    if part.kind == "indices":
        return expected.size, int(np.sum(expected != actual)) if same_size else expected.size
    expected = _comparable(part, expected)
    signal = energy(expected)
    return signal, energy(_comparable(part, actual) - expected) if same_size else signal


def _comparable(part: Part, output: Array) -> Array:
    values = part.select(output)
    if not np.isfinite(values).all():
        values = np.nan_to_num(values, posinf=0, neginf=0)
    # A shift of all logits changes no probability, and a language model's sit far from zero.
    centred = part.kind == "logits" and values.size
    return values - values.mean(-1, keepdims=True) if centred else values


def _multiplications(model: Model, values: Mapping[str, Array]) -> float:
    """Roughly, for one call. `values` show the sizes that dynamic shapes took."""
    total = 0.0
    for node in model.nodes():
        weights, spec = weight_tensor(node), OPS.get(node.op)
        if weights and weights.shape and spec and spec.weights and spec.weights.source is not None:
            output = values.get(node.name)
            size = math.prod(node.outputs[0].allocated_shape) if output is None else output.size
            total += size * math.prod(weights.shape) / max(1, weights.shape[spec.weights.axis])
    return total
