"""Score a candidate plan by running it on the target's runtime, against the float model."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from quantkit import journal
from quantkit.calibrator.fingerprint import file_digest
from quantkit.data import BoundedSamples, Dataset, Sample
from quantkit.execution import LITERT, Program, Runtime, RuntimeFailure
from quantkit.execution.crew import current_crew
from quantkit.execution.failure import HostFailure
from quantkit.execution.threads import threads_for
from quantkit.fidelity import LIMIT_DB, Fidelity, Tally, decibels
from quantkit.fidelity.classes import log_softmax, softened_divergence
from quantkit.fidelity.estimates import GroupedTally, estimate
from quantkit.fidelity.extremes import Extremes
from quantkit.fidelity.parts import Part, all_parts
from quantkit.fidelity.tally import PartTally
from quantkit.ir import Array, Model, Tensor
from quantkit.ir.packing import PACKED_BITS
from quantkit.plan import Plan
from quantkit.rewriter import rewrite

_REFERENCE_BYTES, _EXTREME_BYTES = 256 << 20, 64 << 20
# How far the worst column may be below the whole before it sets the score. Among many columns, some
# are quiet by chance.
_FEW_COLUMNS, _SLACK_OF_FEW_DB, _SLACK_OF_MANY_DB = 64, 8.0, 16.0

_Outputs = dict[str, Array]
_Call = tuple[Sample, _Outputs]


class Trial:
    """Holds the float model's outputs for a few samples.

    With `as_delivered`, the score is the worst part's plain SQNR. Otherwise it is steadier and
    closer to the task: a final softmax is left off, and logits count by KL divergence.
    """

    def __init__(self, program: Program, model: Model, data: Dataset, as_delivered: bool) -> None:
        self._program, self._as_delivered = program, as_delivered
        self._streamer = current_crew().streamer(program)
        # The latest candidate, which is loaded only once it has to run.
        self._candidate, self._is_loaded = model, False
        self._before_softmax = set() if as_delivered else _softmax_outputs(model)
        self._parts = all_parts(model)
        for key, name in self._before_softmax:
            parts = self._parts[key]
            parts[:] = [Part(name, name, "logits") if p.output == name else p for p in parts]
        self.runs = 0
        self._calls = self._record(model, data, _REFERENCE_BYTES)
        self.samples = [sample for sample, _ in self._calls]
        self._extremes: list[_Call] = []
        self._fitted: list[_Call] = []
        self._usual = Tally(all_parts(model), by_column=True)

    def watch(self, model: Model, extremes: Dataset) -> None:
        """Keep the samples that set the extremes of the ranges, for `standouts_db`."""
        self._extremes = self._record(model, extremes, _EXTREME_BYTES)
        for sample, expected in self._calls:
            outputs = self._as_returned(sample, expected)
            self._usual.add(sample.signature, outputs, outputs)

    def recheck(self, model: Model, fitted: Dataset) -> None:
        """Keep samples that candidates are fitted to, which may lower their `fidelity`."""
        self._fitted = self._record(model, fitted, _EXTREME_BYTES)

    def score(self, plan: Plan, with_fitted: bool = False) -> float:
        """In dB. A candidate that does not run, or gives NaN, scores minus infinity.

        `with_fitted` counts the samples of `recheck` too, for candidates that gain alike by them.
        """
        # It is tried in int8, where a convolution needs no other form.
        plan = plan if self._as_delivered else replace(plan, as_dense=set())
        self._take(self._as_tried(rewrite(plan)))
        sets = [self._calls, *[self._fitted] * with_fitted]
        return journal.step(lambda: ("score", self._causes(*sets)), partial(self._score, sets))

    def _score(self, sets: list[list[_Call]]) -> float:
        searching = not self._as_delivered
        tally = Tally(self._parts, softened_divergence if searching else None, searching)
        for sums in tally.parts:
            # Logits share one scale by their nature, and a vocabulary's columns take long.
            sums.by_column &= sums.part.kind != "logits"
        with _unless_it_fails():
            for calls in sets:
                for sample, expected, actual in self._run(calls):
                    tally.add(sample.signature, expected, actual)
            score = self._steady_db(tally) if searching else tally.worst_db()
            return score if score > -LIMIT_DB else -math.inf
        return -math.inf

    def fidelity(self, plan: Plan) -> list[Fidelity]:
        """As the verdict would find it on these samples. Empty if the candidate does not run."""
        self._take(rewrite(plan))
        grouped = GroupedTally(self._parts, len(self._calls), plan.model.has_state())
        with _unless_it_fails():
            for sample, expected, actual in self._run(self._calls):
                grouped.add(sample.signature, expected, actual)
            fitted = Tally(self._parts)
            for sample, expected, actual in self._run(self._fitted):
                fitted.add(sample.signature, expected, actual)
            parts = map(estimate, grouped.by_part(), fitted.parts)
            standouts_db = self.standouts_db()
            return [replace(part, standouts_db=standouts_db) for part in parts]
        return []

    def standouts_db(self) -> float:
        """For the candidate that was scored last: how it fares on the extremes that matter."""
        return journal.step(
            lambda: ("standouts", self._causes(self._calls, self._extremes)), self._standouts_db
        )

    def _standouts_db(self) -> float:
        extremes = Extremes(self._usual)
        with _unless_it_fails():
            for sample, *outputs in self._run(self._extremes):
                extremes.add(sample.signature, *(self._as_returned(sample, y) for y in outputs))
            return extremes.worst_db
        return -math.inf

    def _take(self, candidate: Model) -> None:
        self.runs += 1
        self._candidate, self._is_loaded = candidate, False

    def _causes(self, *sets: list[_Call]) -> object:
        indices = [[sample.index for sample, _ in calls] for calls in sets]
        how = self._program.runtime.name, self._as_delivered, self._candidate.output_kinds
        return file_digest(self._candidate), how, indices

    def _run(self, calls: list[_Call]) -> Iterator[tuple[Sample, _Outputs, _Outputs]]:
        if not self._is_loaded:
            self._streamer.load(self._candidate, "candidate.tflite")
            self._is_loaded = True
        found = self._streamer.stream(sample for sample, _ in calls)
        for (sample, expected), (_, actual) in zip(calls, found, strict=True):
            yield sample, expected, actual

    def _record(self, model: Model, data: Dataset, most_bytes: int) -> list[_Call]:
        outputs = [tensor for signature in model.signatures for tensor in signature.graph.outputs]
        samples, calls = BoundedSamples(data, len(data), most_bytes, outputs), []
        with closing(Program(LITERT, threads_for(model.nodes()))) as spare:
            litert = self._program if self._program.runtime == LITERT else spare
            litert.load(self._as_tried(model.copy()), "float.tflite")
            for sample, expected in litert.stream(samples.first_pass()):
                calls.append((sample, expected))
                samples.spend(sample, expected.values())
            self._streamer.limit_loops(litert.slowest_run_s)
        self._is_loaded = False
        return calls

    def _as_returned(self, sample: Sample, outputs: _Outputs) -> _Outputs:
        return {
            name: np.exp(log_softmax(y)) if (sample.signature, name) in self._before_softmax else y
            for name, y in outputs.items()
        }

    def _as_tried(self, model: Model) -> Model:
        for key, name in self._before_softmax:
            signature = model.signature(key)
            if logits := _softmax_input(signature.output_tensors()[name]):
                signature.graph.set_output(signature.outputs[name], logits)
        for tensor in model.tensors():
            # The same integers run several times faster as int8, whose kernels XNNPACK has.
            blockwise = tensor.quantization and tensor.quantization.block_size
            if tensor.dtype in PACKED_BITS and not blockwise and not self._as_delivered:
                tensor.dtype = "int8"
        return model

    def _steady_db(self, tally: Tally) -> float:
        """The mean over parts. The size of a softmax's inputs is no part of what they say."""
        ratios = []
        for sums in tally.parts:
            inner = (sums.signature, sums.part.output) in self._before_softmax
            measures = [sums.class_ratio] if inner else [sums.ratio, sums.class_ratio]
            if known := [ratio for ratio in measures if ratio is not None]:
                ratios.append(max(sum(known) / len(known), _column_ratio(sums)))
        return decibels(1.0, sum(ratios) / max(len(ratios), 1))


def _column_ratio(sums: PartTally) -> float:
    few = sums.columns and sums.columns.width <= _FEW_COLUMNS
    return (sums.column_ratio or 0) / 10 ** ((_SLACK_OF_FEW_DB if few else _SLACK_OF_MANY_DB) / 10)


@contextmanager
def _unless_it_fails() -> Iterator[None]:
    """A candidate's own failure ends the block. The host's is an error."""
    try:
        yield
    except HostFailure:
        raise
    except RuntimeFailure:
        return


@contextmanager
def open_trial(
    model: Model, runtime: Runtime, data: Dataset, as_delivered: bool = False
) -> Iterator[Trial]:
    with Program(runtime, threads_for(model.nodes())) as program:
        yield Trial(program, model, data, as_delivered)


def _softmax_outputs(model: Model) -> set[tuple[str, str]]:
    return {
        (signature.key, name)
        for signature in model.signatures
        for name, tensor in signature.output_tensors().items()
        if name not in model.state_pairs and _softmax_input(tensor)
    }


def _softmax_input(output: Tensor) -> Tensor | None:
    node = output.producer
    while node and node.op in ("QUANTIZE", "DEQUANTIZE"):
        node = node.input(0).producer
    return node.input(0) if node and node.op == "SOFTMAX" else None
