"""Run the float model and the quantized file on the same samples, one after the other.

Both run in worker processes, since an illegal graph may abort the runtime. The float outputs wait
on disk, so each worker holds one model and one sample's outputs at a time.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np

from quantkit import progress
from quantkit.calibrator.outputs import SeenOutputs
from quantkit.data import BoundedSamples, Dataset, Sample, synthetic_dataset
from quantkit.errors import QuantkitError
from quantkit.execution import LITERT, Program, Runtime, RuntimeFailure, scratch_file
from quantkit.execution.division import Division
from quantkit.execution.failure import HostFailure
from quantkit.execution.guest.program import Guest, GuestProgram
from quantkit.execution.header import read_header
from quantkit.exporter import export, weights_path
from quantkit.fidelity import Fidelity, Tally
from quantkit.fidelity.estimates import GroupedTally, estimate, sqnr_db
from quantkit.fidelity.extremes import Extremes
from quantkit.fidelity.parts import all_parts
from quantkit.fidelity.tally import PartTally
from quantkit.files import no_room
from quantkit.importer.tflite import read_tflite
from quantkit.ir import Array, Model
from quantkit.ops import work
from quantkit.verifier.cpu_ops import OpOnCpu, ops_on_cpu
from quantkit.verifier.guest import GuestRun, guest_failure, lowest_sqnr_db
from quantkit.verifier.interface import with_names_of
from quantkit.verifier.reference import program_for, reference_program

_MOST_SAMPLES = 256
_MOST_STEPS = 2048
_MOST_DISK_BYTES = 1 << 30
_SYNTHETIC_SAMPLES = 2
# Fitted samples make up this many with the held-out ones, within so many multiply-accumulates.
_ENOUGH_SAMPLES, _WORK_OF_FITTED = 128, 2e10
# A GPU may be emulated. It runs what fits in so much work, but no fewer samples than a grade takes.
_WORK_ON_GPU, _FEWEST_ON_GPU, _EXTREMES_ON_GPU = 2e11, 12, 2

_WIDEN = (
    "Try a wider recipe, or a rule that keeps the layers ahead of a division, root or logarithm "
    "in float."
)
_KEEP_IN_FLOAT16 = (
    "In every recipe the GPU computes in float16, which holds magnitudes from 6.1e-5 to 65,504. "
    "`quantize --target gpu` rescales what it can, if its --data has such samples. It cannot "
    "rescale an input, an output or the result of an EXP: bound those in the model, or use "
    "--target cpu."
)

Values = dict[str, Array]
_Stream = Callable[[Iterable[Sample]], Iterator[tuple[Sample, Values]]]


@dataclass
class Verification:
    """What was measured, and what a closer look at the layers needs."""

    float_model: Model = field(repr=False)
    # Under the float model's signature names.
    quantized_model: Model = field(repr=False)
    samples: Dataset = field(repr=False)
    runtime: Runtime
    # With synthetic inputs, `fidelity` can show that a file is broken, but not that it is good.
    synthetic: bool
    # Whether no method was fitted to the samples; None where that is not known.
    held_out: bool | None
    size: int
    float_size: int = 0
    sample_count: int = 0
    # Of the signature that had the fewest, leaving out those that repeat another.
    fewest_samples: int = 0
    # Whether the file was fitted to too few samples for its error to be steady.
    scarce: bool = False
    # How many fitted samples were run as well. They can only lower a figure.
    fitted_count: int = 0
    fidelity: list[Fidelity] = field(default_factory=list)
    # Of the first sample's call, on one thread.
    latency_ms: float | None = None
    float_latency_ms: float | None = None
    # How the runtime divides each file between its delegate and its own kernels.
    division: Division | None = None
    float_division: Division | None = None
    arena_bytes: int | None = None
    # On the GPU, those that it leaves to the CPU.
    cpu_ops: list[OpOnCpu] | None = None
    # With one, each part of `fidelity` is the worse of the two runtimes'.
    guest_run: GuestRun | None = None
    has_separate_constants: bool = False
    # The most that the worker had resident, with either model.
    peak_memory: int = 0
    warnings: list[str] = field(default_factory=list)

    @property
    def worst(self) -> Fidelity | None:
        return min(self.fidelity, key=Fidelity.badness, default=None)


def verify(
    float_model: Model,
    quantized_path: Path,
    samples: Dataset | None,
    *,
    runtime: Runtime = LITERT,
    guest: Guest | None = None,
    held_out: bool | None = True,
    extremes: Dataset | None = None,
    fitted: Dataset | None = None,
    seen: SeenOutputs | None = None,
    scarce: bool = False,
) -> Verification:
    """Measure the file on `runtime` against the float model on LiteRT. A crash or NaN raises.

    `extremes` are the samples that set the extremes of the ranges, which are scored apart.
    `fitted` are those that the file was made from, which are run too where `samples` are few.
    The float model is not run on either if calibration has `seen` its outputs.
    """
    with ExitStack() as stack:
        # Workers start first, to import their modules while the files are prepared.
        litert = program = stack.enter_context(reference_program(float_model, samples))
        if runtime != litert.runtime:
            program = stack.enter_context(program_for(float_model, samples, runtime))
        progress.report("Verifying")
        as_written = read_tflite(quantized_path)
        as_written.state_pairs = float_model.state_pairs
        as_written.custom_op_libraries = float_model.custom_op_libraries
        result = Verification(
            float_model,
            with_names_of(float_model, as_written),
            samples or synthetic_dataset(float_model, _SYNTHETIC_SAMPLES),
            runtime,
            synthetic=not samples,
            held_out=held_out,
            scarce=scarce,
            size=_stored_size(quantized_path),
            has_separate_constants=read_header(quantized_path).has_separate_constants,
        )
        float_path = stack.enter_context(scratch_file(export(float_model), "float.tflite"))
        result.float_size = float_path.stat().st_size
        if result.quantized_model is not as_written:
            renamed = export(result.quantized_model)
            quantized_path = stack.enter_context(scratch_file(renamed, quantized_path.name))
        try:
            spool = stack.enter_context(tempfile.TemporaryFile())
            measurement = _Measurement(result, extremes, fitted, seen or SeenOutputs(), spool)
            if measurement.run_float(litert, float_path):
                program.limit_loops(litert.slowest_run_s)
                if not runtime.is_gpu:
                    measurement.time_float(litert if runtime == LITERT else program, float_path)
                if program is not litert:
                    litert.close()
                measurement.run_quantized(program, quantized_path)
            else:
                program.load_file(quantized_path, result.quantized_model)
            if guest:
                measurement.run_on_guest(guest, quantized_path, litert.slowest_run_s)
        except OSError as error:
            raise no_room(error) from error
        result.arena_bytes = program.arena_bytes()
        if runtime.is_gpu:
            result.cpu_ops = ops_on_cpu(program, result.quantized_model)
    return result


def fitted_to_check(model: Model, others: int, runtime: Runtime) -> int:
    """How many fitted samples are run beside so many others, to show their rare errors."""
    more = int(min(_ENOUGH_SAMPLES - others, _WORK_OF_FITTED / _work_of_call(model, runtime)))
    return 0 if model.has_state() else max(more, 0)


def _work_of_call(model: Model, runtime: Runtime) -> float:
    return (1 + sum(map(work, model.nodes()))) * runtime.slowdown


def _stored_size(path: Path) -> int:
    separate = read_header(path).has_separate_constants and weights_path(path).is_file()
    return path.stat().st_size + (weights_path(path).stat().st_size if separate else 0)


class _Measurement:
    """Fills in a `Verification`."""

    def __init__(
        self,
        result: Verification,
        extremes: Dataset | None,
        fitted: Dataset | None,
        seen: SeenOutputs,
        spool: IO[bytes],
    ) -> None:
        self.result, self.spool = result, spool
        model, data = result.float_model, result.samples
        self.signatures = model.signatures[: None if result.runtime.several_signatures else 1]
        keys = {signature.key for signature in self.signatures}
        data = data.subset([i for i, key in enumerate(data.signatures) if key in keys])
        outputs = [tensor for signature in self.signatures for tensor in signature.graph.outputs]
        most = _MOST_STEPS if model.has_state() else _MOST_SAMPLES
        self.stateful = model.has_state()
        extremes = extremes or data.subset([])
        most_extremes = len(extremes)
        if result.runtime.is_gpu and not self.stateful:
            affordable = int(_WORK_ON_GPU / _work_of_call(model, result.runtime))
            most = min(most, max(_FEWEST_ON_GPU * len(keys), affordable))
            most_extremes = min(most_extremes, _EXTREMES_ON_GPU)
        self.samples = BoundedSamples(data, most, _MOST_DISK_BYTES, outputs)
        self.extremes = BoundedSamples(extremes, most_extremes, _MOST_DISK_BYTES // 4, outputs)
        more = fitted_to_check(model, len(data) // len(keys), result.runtime)
        if not (fitted and more and result.held_out):
            fitted = data.subset([])
        self.fitted = BoundedSamples(fitted, more, _MOST_DISK_BYTES // 4, outputs)
        self.seen = seen if all(seen.cover(model, x) for x in (extremes, fitted)) else None
        self.first_call: tuple[str, Values] | None = None
        # The signature of each distinct sample, by its digest.
        self.distinct: dict[bytes, str] = {}

    def run_float(self, program: Program, path: Path) -> bool:
        """Spool the float outputs. False if made-up inputs are not ones that the model accepts."""
        model = self.result.float_model
        try:
            program.load_file(path, model)
            for sample in self.spooled(self.samples, program.stream):
                self.distinct[sample.digest()] = sample.signature
                if self.first_call is None:
                    state = program.zeros(sample.signature) if model.state_pairs else {}
                    self.first_call = sample.signature, state | dict(sample.feed)
            stream = partial(self.seen.stream, model) if self.seen else program.stream
            for sample in chain(*(self.spooled(x, stream) for x in (self.extremes, self.fitted))):
                self.distinct.pop(sample.digest(), None)
        except RuntimeFailure as failure:
            if not self.result.synthetic:
                raise RuntimeFailure(f"The float model does not run. {failure}") from failure
            self.result.warnings.append(
                "The file was loaded but not run, since the float model fails on synthetic inputs "
                f"({failure}). Give samples with --data."
            )
            return False
        self.result.sample_count, self.result.fitted_count = len(self.samples), len(self.fitted)
        self.result.peak_memory = program.peak_memory()
        return True

    def spooled(self, samples: BoundedSamples, stream: _Stream) -> Iterator[Sample]:
        for sample, outputs in samples.first_pass(stream, dict.values):
            for name in sorted(outputs):
                self.check_reference(sample, name, outputs[name])
                np.save(self.spool, _plain(outputs[name]), allow_pickle=False)
            yield sample

    def check_reference(self, sample: Sample, name: str, value: Array) -> None:
        if not self.result.synthetic and value.dtype.kind == "f" and np.isnan(value).any():
            raise QuantkitError(
                f"The float model gives NaN in output {name!r} for sample {sample.index}, so there "
                "is nothing to compare with. Check the model and that sample."
            )

    def time_float(self, program: Program, path: Path) -> None:
        """On the runtime that the quantized file is timed on, which may lack a float kernel."""
        with suppress(RuntimeFailure):
            if self.result.runtime != LITERT:
                program.load_file(path, self.result.float_model)
            if self.first_call:
                self.result.float_latency_ms = program.latency_ms(*self.first_call)
                self.result.float_division = program.division()

    def measure(self, program: Program, path: Path) -> tuple[list[Fidelity], Mapping[str, int]]:
        """The parts of the signatures that were called, and how often each was."""
        result = self.result
        parts = all_parts(result.float_model)
        grouped = GroupedTally(parts, len(self.samples), self.stateful)
        self.spool.seek(0)
        program.load_file(path, result.quantized_model)
        samples = progress.track(self.samples, "Verifying", len(self.samples))
        for call in self.compared(program, samples):
            grouped.add(*call)
        by_part, counts, usual = grouped.by_part(), grouped.calls, Tally(parts)
        usual.parts = [reduce(PartTally.merged, part) for part in by_part]
        extremes = Extremes(usual)
        for call in self.compared(program, self.extremes):
            extremes.add(*call)
        fitted = usual.emptied()
        for call in self.compared(program, self.fitted):
            fitted.add(*call)
        found = [
            replace(estimate(part, more), extremes_db=sqnr_db(rare), standouts_db=standouts_db)
            for part, more, rare, standouts_db in zip(
                by_part, fitted.parts, extremes.tally.parts, extremes.standouts_db, strict=True
            )
            if rare.signature in counts
        ]
        return found, counts

    def run_on_guest(self, guest: Guest, path: Path, slowest_run_s: float) -> None:
        result, found = self.result, list[Fidelity]()
        with GuestProgram(guest) as program:
            program.limit_loops(slowest_run_s)
            try:
                if result.sample_count:
                    found = [part for part in self.measure(program, path)[0] if part.measured]
                else:
                    program.load_file(path, result.quantized_model)
            except HostFailure:
                raise
            except QuantkitError as error:
                raise guest_failure(error, guest, result.quantized_model) from error
        result.guest_run = GuestRun(guest, lowest_sqnr_db(found), lowest_sqnr_db(result.fidelity))
        theirs = {(part.signature, part.label): part for part in found}
        result.fidelity = [
            min(part, theirs.get((part.signature, part.label), part), key=Fidelity.badness)
            for part in result.fidelity
        ]

    def run_quantized(self, program: Program, path: Path) -> None:
        result = self.result
        found, counts = self.measure(program, path)
        result.fidelity = [part for part in found if part.measured]
        # The same input gives a model with state another output.
        distinct = counts if self.stateful else Counter(self.distinct.values())
        result.fewest_samples = min((distinct[key] for key in counts), default=0)
        if not result.synthetic:
            result.warnings += _gaps([s.key for s in self.signatures if s.key not in counts], found)
        result.peak_memory = max(result.peak_memory, program.peak_memory())
        if self.first_call and not result.runtime.is_gpu:
            result.latency_ms = program.latency_ms(*self.first_call)
            result.division = program.division()

    def compared(
        self, program: Program, samples: Iterable[Sample]
    ) -> Iterator[tuple[str, Values, Values]]:
        """Each call's signature, with the float model's outputs and the file's."""
        for sample, outputs in program.stream(samples):
            expected = {name: np.load(self.spool) for name in sorted(outputs)}
            actual = {name: _plain(value) for name, value in outputs.items()}
            for name in expected:
                _check_finite(sample, name, expected[name], actual[name], self.result.runtime)
            yield sample.signature, expected, actual


def _gaps(uncalled: list[str], parts: list[Fidelity]) -> Iterator[str]:
    for key in uncalled:
        yield f"Signature {key!r} was not verified: no sample called it."
    if silent := [repr(part.label) for part in parts if not part.measured]:
        yield f"Not verified, as the float model gives only zeros there: {', '.join(silent)}."


def _plain(value: Array) -> Array:
    """Strings come as objects, which only pickle could store."""
    return value.astype(bytes) if value.dtype.kind == "O" else value


def _check_finite(
    sample: Sample, name: str, expected: Array, actual: Array, runtime: Runtime
) -> None:
    if actual.dtype.kind != "f" or (finite := np.isfinite(actual)).all():
        return
    excused = ~np.isfinite(expected) if expected.shape == actual.shape else False
    if not (finite | excused).all():
        what = "NaN" if np.isnan(actual).any() else "infinity"
        raise QuantkitError(
            f"The quantized model gives {what} in output {name!r} for sample {sample.index}, where "
            f"the float model does not. {_KEEP_IN_FLOAT16 if runtime.is_gpu else _WIDEN}"
        )
