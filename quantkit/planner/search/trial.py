"""Score a candidate plan by running it on the target's runtime, against the float model."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain

import numpy as np

from quantkit import journal
from quantkit.calibrator.outputs import softmax_input
from quantkit.data import BoundedSamples, Dataset, Sample
from quantkit.execution import LITERT, Program, Runtime, RuntimeFailure
from quantkit.execution.crew import current_crew
from quantkit.execution.failure import HostFailure
from quantkit.execution.lanes import on_all_cores
from quantkit.exporter import export
from quantkit.fidelity import LIMIT_DB, Fidelity, Tally, decibels
from quantkit.fidelity.classes import log_softmax, softened_divergence
from quantkit.fidelity.columns import FEWEST_ROWS
from quantkit.fidelity.estimates import GroupedTally, estimate
from quantkit.fidelity.extremes import Extremes
from quantkit.fidelity.parts import Part, all_parts
from quantkit.fidelity.tally import PartTally
from quantkit.ir import Model
from quantkit.ir.packing import PACKED_BITS
from quantkit.ops import work
from quantkit.plan import Plan
from quantkit.planner.search.outputs import Call, KnownOutputs, Outputs
from quantkit.rewriter import rewrite

_REFERENCE_BYTES, _EXTREME_BYTES = 256 << 20, 64 << 20
# How far the worst column may be below the whole before it sets the score. Among many columns, some
# are quiet by chance.
_FEW_COLUMNS, _SLACK_OF_FEW_DB, _SLACK_OF_MANY_DB = 64, 8.0, 16.0
# From so many multiply-accumulates on, a trial that has lost is worth stopping.
_WORK_FOR_LAPS = 5e9


class Trial:
    """Holds the float model's outputs for a few samples.

    With `as_delivered`, the score is the worst part's plain SQNR. Otherwise it is steadier and
    closer to the task: a final softmax is left off, and logits count by KL divergence.
    """

    def __init__(
        self, program: Program, model: Model, data: Dataset, as_delivered: bool, known: KnownOutputs
    ) -> None:
        self._program, self._as_delivered, self._known = program, as_delivered, known
        self._streamer = current_crew().streamer(program)
        # A candidate is loaded only once it has to run. This is the digest of the one that is.
        self._loaded = ""
        self._before_softmax = set() if as_delivered else _softmax_outputs(model)
        self._parts = all_parts(model)
        for key, name in self._before_softmax:
            parts = self._parts[key]
            parts[:] = [Part(name, name, "logits") if p.output == name else p for p in parts]
        self.runs = 0
        self._calls = self._record(model, data, _REFERENCE_BYTES)
        self.samples = [sample for sample, _ in self._calls]
        self._laps = _laps(model, self._calls, program.runtime)
        self._extremes: list[Call] = []
        self._fitted: list[Call] = []
        self._usual = Tally(all_parts(model), by_column=True)

    @property
    def has_laps(self) -> bool:
        """Whether running the samples takes so long that `pace` may stop early."""
        return len(self._laps) > 1

    @cached_property
    def flattery_db(self) -> float:
        """How far a score may be too high, where one sample gives most of a part's signal."""
        signals = defaultdict[int, list[float]](list)
        for sample, expected in self._calls:
            (alone := Tally(self._parts)).add(sample.signature, expected, expected)
            for number, sums in enumerate(alone.parts):
                signals[number] += [sums.signal] * (sums.signature == sample.signature)
        pairs = ((max(x), sum(sorted(x)[:-1])) for x in signals.values() if len(x) > 1)
        return max((decibels(one + rest, rest) for one, rest in pairs if one > rest), default=0)

    def watch(self, model: Model, extremes: Dataset) -> None:
        """Keep the samples that set the extremes of the ranges, for `standouts_db`."""
        for sample, expected in self._calls:
            outputs = self._as_returned(sample, expected)
            self._usual.add(sample.signature, outputs, outputs)
        calls = self._record(model, extremes, _EXTREME_BYTES)
        standing = [call for call in calls if self._standouts_of([(*call, call[1])]) < math.inf]
        # A step of a stream needs those before it.
        self._extremes = calls if standing and model.has_state() else standing

    def recheck(self, model: Model, fitted: Dataset) -> None:
        """Keep samples that candidates are fitted to, which may lower their `fidelity`."""
        self._fitted = self._record(model, fitted, _EXTREME_BYTES)

    def score(self, plan: Plan, with_fitted: bool = False) -> float:
        """In dB. A candidate that does not run, or gives NaN, scores minus infinity.

        `with_fitted` counts the samples of `recheck` too, for candidates that gain alike by them.
        """
        return self._scores(plan, [*self._laps, *[self._fitted] * with_fitted], ())[-1]

    def pace(self, plan: Plan, bars: Sequence[float] = ()) -> list[float]:
        """The score so far, after each lap of the samples. The last is the `score`.

        A candidate that is under its bar after a lap is stopped, and scores minus infinity.
        """
        return self._scores(plan, self._laps, bars)

    def _scores(self, plan: Plan, laps: list[list[Call]], bars: Sequence[float]) -> list[float]:
        self._take(self._model_to_try(plan))
        return journal.step(
            lambda: ("pace", self._causes(*laps), list(bars)), partial(self._pace, laps, bars)
        )

    def _pace(self, laps: list[list[Call]], bars: Sequence[float]) -> list[float]:
        searching = not self._as_delivered
        tally = Tally(self._parts, softened_divergence if searching else None, searching)
        for sums in tally.parts:
            # Logits share one scale by their nature, and a vocabulary's columns take long.
            sums.by_column &= sums.part.kind != "logits"
        pace = [-math.inf] * len(laps)
        with _unless_it_fails():
            for lap, calls in enumerate(laps):
                for sample, expected, actual in self._run(calls):
                    tally.add(sample.signature, expected, actual)
                score = self._steady_db(tally) if searching else tally.worst_db()
                pace[lap] = score if score > -LIMIT_DB else -math.inf
                if lap < len(bars) and score < bars[lap]:
                    break
        return pace

    def fidelity(self, plan: Plan) -> list[Fidelity]:
        """As the verdict would find it on these samples. Empty if the candidate does not run."""
        self._take(rewrite(plan))
        grouped = GroupedTally(self._parts, len(self._calls), plan.model.has_state())
        with _unless_it_fails():
            for sample, expected, actual in chain(*map(self._run, self._laps)):
                grouped.add(sample.signature, expected, actual)
            fitted = Tally(self._parts)
            for sample, expected, actual in self._run(self._fitted):
                fitted.add(sample.signature, expected, actual)
            parts = map(estimate, grouped.by_part(), fitted.parts)
            standouts_db = self.standouts_db()
            return [replace(part, standouts_db=standouts_db) for part in parts]
        return []

    def standouts_db(self, plan: Plan | None = None) -> float:
        """How it fares on the extremes that matter. By default, the candidate scored last."""
        if not self._extremes:
            return math.inf
        if plan:
            self._take(self._model_to_try(plan))
        return journal.step(
            lambda: ("standouts", self._causes(self._calls, self._extremes)), self._standouts_db
        )

    def _standouts_db(self) -> float:
        with _unless_it_fails():
            return self._standouts_of(self._run(self._extremes))
        return -math.inf

    def _standouts_of(self, results: Iterable[tuple[Sample, Outputs, Outputs]]) -> float:
        extremes = Extremes(self._usual)
        for sample, *outputs in results:
            extremes.add(sample.signature, *(self._as_returned(sample, y) for y in outputs))
        return extremes.worst_db

    def _model_to_try(self, plan: Plan) -> Model:
        # It is tried in int8, where a convolution needs no other form.
        plan = plan if self._as_delivered else replace(plan, as_dense=set())
        return self._as_tried(rewrite(plan))

    def _take(self, candidate: Model) -> None:
        self.runs += 1
        self._candidate, self._file = candidate, export(candidate)
        self._digest = self._file.digest()

    def _causes(self, *sets: list[Call]) -> object:
        indices = [[sample.index for sample, _ in calls] for calls in sets]
        how = self._program.runtime.name, self._as_delivered, self._candidate.output_kinds
        return self._digest, how, indices

    def _run(self, calls: list[Call]) -> Iterator[tuple[Sample, Outputs, Outputs]]:
        samples = [sample for sample, _ in calls]
        key = self._digest, self._program.runtime.name, tuple(sample.index for sample in samples)
        found = self._known.of_candidate(key, partial(self._stream, samples)) if calls else ()
        for (sample, expected), actual in zip(calls, found, strict=True):
            yield sample, expected, actual

    def _stream(self, samples: list[Sample]) -> Iterator[Outputs]:
        # A failure unloads it.
        loaded, self._loaded = self._loaded, ""
        if loaded != self._digest:
            self._streamer.load(self._candidate, "candidate.tflite", self._file)
        yield from (outputs for _, outputs in self._streamer.stream(samples))
        self._loaded = self._digest

    def _record(self, model: Model, data: Dataset, most_bytes: int) -> list[Call]:
        key = frozenset(self._before_softmax), tuple(data.indices), most_bytes
        calls = self._known.of_float(key, partial(self._run_float, model, data, most_bytes))
        self._streamer.limit_loops(self._known.slowest_run_s)
        return calls

    def _run_float(self, model: Model, data: Dataset, most_bytes: int) -> list[Call]:
        outputs = [tensor for signature in model.signatures for tensor in signature.graph.outputs]
        samples = BoundedSamples(data, len(data), most_bytes, outputs)
        return list(samples.first_pass(partial(self._float_stream, model, data), dict.values))

    def _float_stream(
        self, model: Model, data: Dataset, samples: Iterable[Sample]
    ) -> Iterator[Call]:
        known, model = self._known, self._as_tried(model.copy())
        if known.seen.cover(model, data):
            yield from known.seen.stream(model, samples)
            return
        self._loaded = ""
        with closing(on_all_cores(model, LITERT)) as spare:
            litert = self._program if self._program.runtime == LITERT else spare
            litert.load(model, "float.tflite")
            yield from litert.stream(samples)
            known.slowest_run_s = max(known.slowest_run_s, litert.slowest_run_s)

    def _as_returned(self, sample: Sample, outputs: Outputs) -> Outputs:
        return {
            name: np.exp(log_softmax(y)) if (sample.signature, name) in self._before_softmax else y
            for name, y in outputs.items()
        }

    def _as_tried(self, model: Model) -> Model:
        for key, name in self._before_softmax:
            signature = model.signature(key)
            if logits := softmax_input(signature.output_tensors()[name]):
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


def _laps(model: Model, calls: list[Call], runtime: Runtime) -> list[list[Call]]:
    """Half of the samples, in two laps if they are many, and the rest. A stream stays whole."""
    total = len(calls) * sum(map(work, model.nodes())) * runtime.slowdown
    if model.has_state() or len(calls) < 2 * FEWEST_ROWS or total < _WORK_FOR_LAPS:
        return [calls]
    # With fewer samples in a lap, its score would leave out the columns.
    first_half = [calls[::4], calls[2::4]] if len(calls) >= 4 * FEWEST_ROWS else [calls[::2]]
    return [*first_half, calls[1::2]]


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
    model: Model,
    runtime: Runtime,
    data: Dataset,
    as_delivered: bool = False,
    known: KnownOutputs | None = None,
) -> Iterator[Trial]:
    with on_all_cores(model, runtime) as program:
        yield Trial(program, model, data, as_delivered, known or KnownOutputs())


def _softmax_outputs(model: Model) -> set[tuple[str, str]]:
    return {
        (signature.key, name)
        for signature in model.signatures
        for name, tensor in signature.output_tensors().items()
        if name not in model.state_pairs and softmax_input(tensor)
    }
