"""Separate the error that each layer adds from the error that it inherits.

Three values are taken for a layer's output: the float model's, the quantized model's, and what
the float layer makes of the quantized model's inputs. The third less the first is inherited. The
second less the third is added, by the layer's weights, its range or its kernel.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from quantkit import progress
from quantkit.calibrator import Probe
from quantkit.calibrator.probe import usable_cores
from quantkit.data import Dataset, Sample
from quantkit.exporter import export
from quantkit.ir import Array, Model, Node, Tensor, make_names_unique
from quantkit.ops import weight_tensor
from quantkit.runtime import run_stream
from quantkit.runtime.litert import Session
from quantkit.verifier import twins
from quantkit.verifier.diagnosis import UNEVEN, Grid, cause, channel_spread, distribution
from quantkit.verifier.effects import Effect, Trials, search_effects, share_out
from quantkit.verifier.fidelity import decibels, energy
from quantkit.verifier.layer_error import LayerError, with_blame
from quantkit.verifier.matching import Wiring, match_tensors
from quantkit.verifier.rescaling import undo_rescaling, weight_sqnr, weights_were_rescaled
from quantkit.verifier.sampling import Selection

_MOST_SAMPLES = 32
_MOST_STEPS = 128
# For each of the three sets of values, unless one sample alone takes more.
_MOST_BYTES = 1 << 27
# Noise over signal that float arithmetic alone can cause.
_ROUND_OFF = 1e-10
# On even inputs, a layer's output is about as accurate as its weights. This far below, it is not.
_MAGNIFIED_DB = 15

# By tensor name, one sample's values: one for each time that the tensor's graph ran.
Recording = dict[str, list[Array]]


@dataclass(frozen=True)
class Analysis:
    sample_count: int
    # By the float model's tensor names. A tensor that the file lacks counts toward its readers.
    errors: dict[str, LayerError]
    # The quantized model seems to hold rescaled tensors, which were fitted to the float ones.
    rescaled: bool


def analyze_layers(
    float_model: Model,
    quantized_model: Model,
    samples: Dataset,
    state_pairs: Mapping[str, str] | None = None,
    custom_op_libraries: Sequence[Path] = (),
) -> Analysis:
    """The models have the same signatures. They run in this process, one at a time."""
    study = _Study(float_model, quantized_model, state_pairs or {}, custom_op_libraries)
    study.record(samples)
    rescaled = study.undo_rescaling()
    study.force()
    errors = {name: error for name in study.pairs if (error := study.local_error(name))}
    effects = study.effects(errors) if errors else {}
    errors = with_blame(errors, effects, study.tensors, study.ours)
    return Analysis(len(study.samples), errors, rescaled)


class _Study:
    def __init__(
        self, model: Model, quantized: Model, pairs: Mapping[str, str], libraries: Sequence[Path]
    ) -> None:
        self.model, self.quantized = model, quantized.copy()
        self.state_pairs, self.libraries = pairs, libraries
        make_names_unique(self.quantized)
        self.ours, self.theirs = Wiring(model), Wiring(self.quantized)
        matched = match_tensors(model, self.quantized)
        self.tensors = {t.name: t for t in model.tensors() if t.is_float and t in matched}
        self.pairs = {name: matched[tensor] for name, tensor in self.tensors.items()}
        self.bodies = twins.bodies(model)
        self.samples: list[Sample] = []
        self.expected: list[Recording] = []
        self.actual: list[Recording] = []
        # What the float layers make of the quantized inputs.
        self.exact: list[Recording] = []

    def record(self, data: Dataset) -> None:
        stateful = self.model.has_state() or bool(self.state_pairs)
        most = _MOST_STEPS if stateful else _MOST_SAMPLES
        selection = Selection(data, stateful, most, _MOST_BYTES, self.tensors.values())
        body_inputs = (name for body in self.bodies.signatures for name in body.inputs)
        progress.report("Analyzing layers", 0, 3)
        probe = self.probe(self.model, [*self.pairs, *body_inputs])
        for sample in selection.first_pass():
            self.samples.append(replace(sample, feed={n: x.copy() for n, x in sample.feed.items()}))
            self.expected.append(_recording(probe, sample))
            selection.spend(sum(x.nbytes for runs in self.expected[-1].values() for x in runs))
        del probe
        progress.report("Analyzing layers", 1, 3)
        probe = self.probe(self.quantized, [tensor.name for tensor in self.pairs.values()])
        for sample, expected in zip(self.samples, self.expected, strict=True):
            found = _recording(probe, sample)
            runs = {name: found.get(tensor.name, []) for name, tensor in self.pairs.items()}
            # Where the models took different branches, there is nothing to compare.
            self.actual.append(
                {n: r for n, r in runs.items() if r and _shapes(r) == _shapes(expected.get(n, []))}
            )

    def probe(self, model: Model, names: Iterable[str]) -> Probe:
        return Probe(model, list(dict.fromkeys(names)), self.state_pairs, self.libraries)

    def session(self, model: Model) -> Session:
        return Session(export(model).to_bytes(), usable_cores(), self.libraries)

    def weights(self, name: str) -> tuple[Tensor, Tensor] | None:
        """The layer's weights in both models."""
        node, other = (
            self.ours.producers.get(self.tensors[name]),
            self.theirs.producers.get(self.pairs[name]),
        )
        original = weight_tensor(node) if node else None
        stored = self.theirs.constants(other) if other else []
        if original is None or not stored:
            return None
        return original, next((t for t in stored if t.shape == original.shape), stored[0])

    def undo_rescaling(self) -> bool:
        if not weights_were_rescaled(filter(None, map(self.weights, self.pairs))):
            return False
        edges = {t for s in self.model.signatures for t in (*s.graph.inputs, *s.graph.outputs)}
        for name, tensor in self.tensors.items():
            held = [i for i, recording in enumerate(self.actual) if name in recording]
            if held and tensor not in edges:
                expected, actual = (
                    [run for i in held for run in recordings[i][name]]
                    for recordings in (self.expected, self.actual)
                )
                restored = iter(undo_rescaling(expected, actual))
                for i in held:
                    self.actual[i][name] = [next(restored) for _ in self.actual[i][name]]
        return True

    def force(self) -> None:
        """Fill in `exact`, for the signatures' own graphs and then for those that they call."""
        progress.report("Analyzing layers", 2, 3)
        twin = twins.forced(self.model, self.pairs)
        known = [e | a for e, a in zip(self.expected, self.actual, strict=True)]
        calls = [
            replace(sample, feed={**sample.feed, **self.taps(twin, sample.signature, values, 0)})
            for sample, values in zip(self.samples, known, strict=True)
        ]
        self.exact = [defaultdict(list) for _ in calls]
        outputs = run_stream(self.session(twin), calls, self.state_pairs)
        for exact, found in zip(self.exact, outputs, strict=True):
            self.keep(exact, found)
        if self.bodies.signatures:
            self.force_bodies(known)
        progress.report("Analyzing layers", 3, 3)

    def force_bodies(self, known: list[Recording]) -> None:
        computed = {t.name for node in self.bodies.nodes() for t in node.outputs}
        twin = twins.forced(self.bodies, computed & self.pairs.keys())
        session = self.session(twin)
        for body in self.bodies.signatures:
            names = [t.name for t in body.graph.tensors() if t.name in self.pairs]
            for values, exact in zip(known, self.exact, strict=True):
                passes = min((len(values.get(n, ())) for n in (*names, *body.inputs)), default=0)
                for index in range(passes if twin.signature(body.key).outputs else 0):
                    feed = {name: values[name][index] for name in body.inputs}
                    feed |= self.taps(twin, body.key, values, index)
                    self.keep(exact, session.run(body.key, feed))

    def taps(self, twin: Model, key: str, values: Recording, index: int) -> dict[str, Array]:
        inputs = twin.signature(key).inputs
        return {twins.tap(n): values[n][index] for n in self.pairs if twins.tap(n) in inputs}

    def keep(self, exact: Recording, outputs: Mapping[str, Array]) -> None:
        for name in self.pairs:
            if twins.tap(name) in outputs:
                exact[name].append(outputs[twins.tap(name)])

    def comparable(self, name: str, index: int) -> bool:
        actual = self.actual[index].get(name)
        return bool(actual) and _shapes(actual or []) == _shapes(self.exact[index].get(name, []))

    def local_error(self, name: str) -> LayerError | None:
        held = [i for i in range(len(self.samples)) if self.comparable(name, i)]
        if not held:
            return None
        expected, exact, actual = (
            [run for i in held for run in recordings[i][name]]
            for recordings in (self.expected, self.exact, self.actual)
        )
        signal, grid = sum(map(energy, expected)), Grid.of(self.pairs[name])
        added_db, weights = decibels(signal, _distance(actual, exact)), self.weights(name)
        source = cause(exact, actual, grid, weights is not None)
        if source == "weights" and weights and added_db < weight_sqnr(*weights) - _MAGNIFIED_DB:
            source = "uneven input" if self.input_spread(name) >= UNEVEN else source
        return LayerError(
            decibels(signal, _distance(actual, expected)),
            decibels(signal, _distance(exact, expected)),
            added_db,
            source,
            distribution(expected, grid),
        )

    def input_spread(self, name: str) -> float:
        inputs = self.ours.activations(self.ours.producers[self.tensors[name]])[-1:]
        runs = [run for t in inputs for values in self.expected for run in values.get(t.name, ())]
        return channel_spread(runs) if runs else 1.0

    def effects(self, errors: Mapping[str, LayerError]) -> dict[str, Effect]:
        """Uses up the recordings, whose memory the errors take over."""
        noise = {n: 10 ** (-e.added_db / 10) for n, e in errors.items()}
        top = {s.key: {t.name for t in s.graph.tensors()} for s in self.model.signatures}
        added = [self.added(i, top[s.signature]) for i, s in enumerate(self.samples)]
        noisy = {name for found in added for name, error in found.items() if error.any()}
        added = [{n: e for n, e in found.items() if n in noisy} for found in added]
        session = self.session(twins.disturbed(self.model, noisy))
        trials = Trials(self.model, session, self.samples, added, self.state_pairs)
        effects = search_effects(
            trials, trials.affordable, {n: noise[n] for n in noise if n in noisy}
        )
        for signature in self.model.signatures:
            for node in signature.graph.nodes:
                inside = {name: noise[name] for name in _computed_within(node) if name in noise}
                if any(own > _ROUND_OFF for own in inside.values()):
                    outer = [effects.pop(t.name) for t in node.outputs if t.name in effects]
                    effects |= share_out(sum(effect.ratio for effect in outer), inside)
        return effects

    def added(self, index: int, names: set[str]) -> dict[str, Array]:
        """The error that each of these tensors' layers added, in one sample."""
        errors = {}
        for name in names & self.pairs.keys():
            error = np.zeros_like(self.expected[index].pop(name)[0])
            if self.comparable(name, index):
                error += self.actual[index].pop(name)[0] - self.exact[index].pop(name)[0]
            errors[name] = np.nan_to_num(error, copy=False, posinf=0, neginf=0)
        return errors


def _computed_within(node: Node) -> list[str]:
    inner = (inner for graph in node.subgraphs for inner in graph.nodes)
    return [name for n in inner for name in (*(t.name for t in n.outputs), *_computed_within(n))]


def _recording(probe: Probe, sample: Sample) -> Recording:
    recording = defaultdict(list)
    for name, values in probe.run(sample):
        recording[name].append(values)
    return dict(recording)


def _shapes(runs: list[Array]) -> list[tuple[int, ...]]:
    return [run.shape for run in runs]


def _distance(a: list[Array], b: list[Array]) -> float:
    return sum(energy(x - y) for x, y in zip(a, b, strict=True))
