"""Run the float model and the quantized file on the same samples, one after the other.

Both run in a worker process, since an illegal graph may abort the runtime. The float outputs wait
on disk, so memory holds one model and one sample's outputs at a time.
"""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from quantkit import progress
from quantkit.data import BoundedSamples, Dataset, Sample, synthetic_dataset
from quantkit.errors import QuantkitError
from quantkit.execution import LITERT, Program, Runtime, RuntimeFailure, scratch_file
from quantkit.execution.header import read_header
from quantkit.exporter import export, weights_path
from quantkit.fidelity import Fidelity, Tally
from quantkit.fidelity.classes import kl_divergence
from quantkit.fidelity.parts import all_parts
from quantkit.files import no_room
from quantkit.importer.tflite import read_tflite
from quantkit.ir import Array, Model
from quantkit.verifier.interface import with_names_of

_MOST_SAMPLES = 256
_MOST_STEPS = 2048
_MOST_DISK_BYTES = 1 << 30
_SYNTHETIC_SAMPLES = 2

Values = dict[str, Array]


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
    fidelity: list[Fidelity] = field(default_factory=list)
    # Of the first sample's call, on one thread.
    latency_ms: float | None = None
    float_latency_ms: float | None = None
    arena_bytes: int | None = None
    # The most that the worker had resident, with either model.
    peak_memory: int = 0
    # The first call's inputs and the quantized file's outputs, as real values.
    test_vector: tuple[Values, Values] | None = field(default=None, repr=False)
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
    held_out: bool | None = True,
) -> Verification:
    """Measure the file on `runtime` against the float model on LiteRT. A crash or NaN raises."""
    with ExitStack() as stack:
        # Workers start first, to import their modules while the files are prepared.
        litert = stack.enter_context(Program(LITERT))
        program = litert if runtime == LITERT else stack.enter_context(Program(runtime))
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
            size=_stored_size(quantized_path),
        )
        float_path = stack.enter_context(scratch_file(export(float_model), "float.tflite"))
        result.float_size = float_path.stat().st_size
        if result.quantized_model is not as_written:
            renamed = export(result.quantized_model)
            quantized_path = stack.enter_context(scratch_file(renamed, quantized_path.name))
        try:
            measurement = _Measurement(result, stack.enter_context(tempfile.TemporaryFile()))
            if measurement.run_float(litert, float_path):
                if program is not litert:
                    litert.close()
                program.limit_loops(litert.slowest_run_s)
                measurement.time_float(program, float_path)
                measurement.run_quantized(program, quantized_path)
            else:
                program.load_file(quantized_path, result.quantized_model)
        except OSError as error:
            raise no_room(error) from error
        result.arena_bytes = program.arena_bytes()
    return result


def _stored_size(path: Path) -> int:
    separate = read_header(path).has_separate_constants and weights_path(path).is_file()
    return path.stat().st_size + (weights_path(path).stat().st_size if separate else 0)


class _Measurement:
    """Fills in a `Verification`."""

    def __init__(self, result: Verification, spool: IO[bytes]) -> None:
        self.result, self.spool = result, spool
        model, data = result.float_model, result.samples
        self.signatures = model.signatures[: None if result.runtime.several_signatures else 1]
        keys = {signature.key for signature in self.signatures}
        data = data.subset([i for i, key in enumerate(data.signatures) if key in keys])
        outputs = [tensor for signature in self.signatures for tensor in signature.graph.outputs]
        most = _MOST_STEPS if model.has_state() else _MOST_SAMPLES
        self.samples = BoundedSamples(data, most, _MOST_DISK_BYTES, outputs)
        self.first_call: tuple[str, Values] | None = None

    def run_float(self, program: Program, path: Path) -> bool:
        """Spool the float outputs. False if made-up inputs are not ones that the model accepts."""
        model = self.result.float_model
        try:
            program.load_file(path, model)
            for sample, outputs in program.stream(self.samples.first_pass()):
                if self.first_call is None:
                    state = program.zeros(sample.signature) if model.state_pairs else {}
                    self.first_call = sample.signature, state | dict(sample.feed)
                for name in sorted(outputs):
                    self.check_reference(sample, name, outputs[name])
                    np.save(self.spool, _plain(outputs[name]), allow_pickle=False)
                self.samples.spend(sample, outputs.values())
        except RuntimeFailure as failure:
            if not self.result.synthetic:
                raise RuntimeFailure(f"The float model does not run. {failure}") from failure
            self.result.warnings.append(
                "The file was loaded but not run, since the float model fails on synthetic inputs "
                f"({failure}). Give samples with --data."
            )
            return False
        self.result.sample_count = len(self.samples)
        self.result.peak_memory = program.peak_memory()
        return True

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

    def run_quantized(self, program: Program, path: Path) -> None:
        result = self.result
        tally, ran = Tally(all_parts(result.float_model), kl_divergence), set[str]()
        self.spool.seek(0)
        program.load_file(path, result.quantized_model)
        samples = progress.track(self.samples, "Verifying", len(self.samples))
        for sample, outputs in program.stream(samples):
            if self.first_call and not ran:
                result.test_vector = self.first_call[1], outputs
            ran.add(sample.signature)
            expected = {name: np.load(self.spool) for name in sorted(outputs)}
            actual = {name: _plain(value) for name, value in outputs.items()}
            for name in expected:
                _check_finite(sample, name, expected[name], actual[name])
            tally.add(sample.signature, expected, actual)
        found = [part.fidelity() for part in tally.parts if part.signature in ran]
        result.fidelity = [part for part in found if part.measured]
        if not result.synthetic:
            result.warnings += _gaps([s.key for s in self.signatures if s.key not in ran], found)
        if self.first_call:
            result.latency_ms = program.latency_ms(*self.first_call)
        result.peak_memory = max(result.peak_memory, program.peak_memory())


def _gaps(uncalled: list[str], parts: list[Fidelity]) -> Iterator[str]:
    for key in uncalled:
        yield f"Signature {key!r} was not verified: no sample called it."
    if silent := [repr(part.label) for part in parts if not part.measured]:
        yield f"Not verified, as the float model gives only zeros there: {', '.join(silent)}."


def _plain(value: Array) -> Array:
    """Strings come as objects, which only pickle could store."""
    return value.astype(bytes) if value.dtype.kind == "O" else value


def _check_finite(sample: Sample, name: str, expected: Array, actual: Array) -> None:
    if actual.dtype.kind != "f" or (finite := np.isfinite(actual)).all():
        return
    excused = ~np.isfinite(expected) if expected.shape == actual.shape else False
    if not (finite | excused).all():
        what = "NaN" if np.isnan(actual).any() else "infinity"
        raise QuantkitError(
            f"The quantized model gives {what} in output {name!r} for sample {sample.index}, where "
            "the float model does not. Try a wider recipe, or a rule that keeps the layers ahead "
            "of a division, root or logarithm in float."
        )
