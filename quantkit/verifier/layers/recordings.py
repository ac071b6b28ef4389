"""Record three values for each tensor that the float and the quantized model have in common.

`expected` is the float model's, `actual` the quantized model's, and `exact` what the float layer
makes of the quantized model's inputs. The models run one at a time.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import chain

import numpy as np

from quantkit import progress
from quantkit.data import BoundedSamples, Dataset, Sample
from quantkit.execution import Program
from quantkit.execution.stepping import Probe
from quantkit.ir import Array, Model, Tensor, make_names_unique
from quantkit.ops import weight_tensor
from quantkit.verifier.layers import twins
from quantkit.verifier.layers.matching import constants, match_tensors
from quantkit.verifier.layers.rescaling import Rescaling, fit_rescaling, weights_were_rescaled

_STAGE = "Analyzing layers"
_MOST_SAMPLES = 32
# Steps of a stream resemble each other, so more of them are needed.
_STEPS_PER_SAMPLE = 4
# Each array costs time however small it is, so a model with many layers gets fewer samples.
_MOST_ARRAYS = 8000
# For each of the three sets of values, unless one sample alone takes more.
_MOST_BYTES = 1 << 27

# By tensor name, one sample's values: one for each time that the tensor's graph ran.
Recording = dict[str, list[Array]]


class Recordings:
    """Everything is keyed by the float model's names, and listed in the order of `samples`."""

    def __init__(
        self, model: Model, quantized: Model, data: Dataset, program: Program, same_scales: bool
    ) -> None:
        self.model, self._program = model, program
        quantized = quantized.copy()
        make_names_unique(quantized)
        # Its tensors know their producers only while it lives.
        self._quantized = quantized
        matched = match_tensors(model, quantized)
        # An op writes an `is_variable` tensor in place, so no value can stand in for one.
        self.tensors = {
            t.name: t for t in model.tensors() if t.is_float and t in matched and not t.is_variable
        }
        self.counterparts = {name: matched[tensor] for name, tensor in self.tensors.items()}
        self.samples: list[Sample] = []
        self.expected: list[Recording] = []
        self.actual: list[Recording] = []
        self.exact: list[Recording] = []
        bodies = twins.bodies(model)
        progress.report(_STAGE, 0, 3)
        self._record_float(data, [name for body in bodies.signatures for name in body.inputs])
        progress.report(_STAGE, 1, 3)
        self._record_quantized(quantized)
        self.rescalings: dict[str, Rescaling] = {}
        if not same_scales and weights_were_rescaled(filter(None, map(self.weights, self.tensors))):
            self._undo_rescaling()
        progress.report(_STAGE, 2, 3)
        known = [e | a for e, a in zip(self.expected, self.actual, strict=True)]
        self._force_signatures(known)
        if bodies.signatures:
            self._force_bodies(bodies, known)
        progress.report(_STAGE, 3, 3)

    def runs(self, name: str) -> tuple[list[Array], list[Array], list[Array]]:
        """The expected, exact and actual values, from the samples that have all three."""
        held = [index for index in range(len(self.samples)) if self._comparable(name, index)]
        expected, exact, actual = (
            _gather(recordings, held, name)
            for recordings in (self.expected, self.exact, self.actual)
        )
        return expected, exact, actual

    def weights(self, name: str) -> tuple[Tensor, Tensor] | None:
        """The weights of the layer that computes a tensor, in both models."""
        node = self.tensors[name].producer
        other = self.counterparts[name].producer
        original = weight_tensor(node) if node else None
        stored = constants(other) if other else []
        if original is None or original.data is None or not stored:
            return None
        if other and other.op == "FULLY_CONNECTED" and original.data.ndim == 4:
            # A convolution that was written over its patches.
            rows = original.data.reshape(len(original.data), -1)
            original = replace(original, shape=rows.shape, data=rows)
        return original, next((t for t in stored if t.shape == original.shape), stored[0])

    def take_added_errors(self, index: int) -> dict[str, Array]:
        """For one sample's own graph. Its recordings are dropped, to make room for the errors."""
        errors = {}
        for tensor in self.model.signature(self.samples[index].signature).graph.tensors():
            if (name := tensor.name) in self.tensors:
                error = np.zeros_like(self.expected[index].pop(name)[0])
                if self._comparable(name, index):
                    error += self.actual[index].pop(name)[0] - self.exact[index].pop(name)[0]
                errors[name] = np.nan_to_num(error, copy=False, posinf=0, neginf=0)
        return errors

    def _comparable(self, name: str, index: int) -> bool:
        actual = self.actual[index].get(name, [])
        return bool(actual) and _shapes(actual) == _shapes(self.exact[index].get(name, []))

    def _record_float(self, data: Dataset, also: list[str]) -> None:
        most = min(_MOST_SAMPLES, max(2, _MOST_ARRAYS // max(1, len(self.tensors))))
        most *= _STEPS_PER_SAMPLE if self.model.has_state() else 1
        selection = BoundedSamples(data, most, _MOST_BYTES, self.tensors.values())
        probe = Probe(self.model, [*self.tensors, *also])
        for sample, recording in selection.first_pass(
            lambda samples: ((each, _recording(probe, each)) for each in samples),
            lambda recording: chain(*recording.values()),
        ):
            self.samples.append(sample)
            self.expected.append(recording)

    def _record_quantized(self, quantized: Model) -> None:
        probe = Probe(quantized, [t.name for t in self.counterparts.values()])
        for sample, expected in zip(self.samples, self.expected, strict=True):
            found = _recording(probe, sample)
            runs = {name: found.get(tensor.name, []) for name, tensor in self.counterparts.items()}
            # Where the models took different branches, there is nothing to compare.
            self.actual.append(
                {n: r for n, r in runs.items() if r and _shapes(r) == _shapes(expected.get(n, []))}
            )

    def _undo_rescaling(self) -> None:
        edges = {t for s in self.model.signatures for t in (*s.graph.inputs, *s.graph.outputs)}
        for name, tensor in self.tensors.items():
            held = [index for index, recording in enumerate(self.actual) if name in recording]
            pair = _gather(self.expected, held, name), _gather(self.actual, held, name)
            if held and tensor not in edges and (fit := fit_rescaling(*pair)):
                self.rescalings[name] = fit
                for index in held:
                    self.actual[index][name] = fit.undo(self.actual[index][name])

    def _force_signatures(self, known: list[Recording]) -> None:
        twin = twins.forced(self.model, self.tensors)
        calls = [
            replace(sample, feed=sample.feed | twins.tap_feed(twin, sample.signature, values, 0))
            for sample, values in zip(self.samples, known, strict=True)
        ]
        self._program.load(twin)
        for _, outputs in self._program.stream(calls):
            self.exact.append({name: [value] for name, value in twins.tapped(outputs).items()})

    def _force_bodies(self, bodies: Model, known: list[Recording]) -> None:
        computed = {tensor.name for node in bodies.nodes() for tensor in node.outputs}
        twin = twins.forced(bodies, computed & self.tensors.keys())
        self._program.load(twin)
        for body in bodies.signatures:
            taps = twins.tapped(twin.signature(body.key).outputs)
            for values, exact in zip(known, self.exact, strict=True):
                passes = min((len(values.get(n, ())) for n in (*taps, *body.inputs)), default=0)
                for index in range(passes if taps else 0):
                    feed = {name: values[name][index] for name in body.inputs}
                    feed |= twins.tap_feed(twin, body.key, values, index)
                    for name, value in twins.tapped(self._program.run(body.key, feed)).items():
                        exact.setdefault(name, []).append(value)


def _recording(probe: Probe, sample: Sample) -> Recording:
    recording = defaultdict(list)
    for name, values in probe.run(sample):
        recording[name].append(values)
    return dict(recording)


def _gather(recordings: list[Recording], indices: list[int], name: str) -> list[Array]:
    return [run for index in indices for run in recordings[index][name]]


def _shapes(runs: list[Array]) -> list[tuple[int, ...]]:
    return [run.shape for run in runs]
