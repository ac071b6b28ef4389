"""Run the float model and the quantized file on the same samples, one after the other.

Both run in a child process, since an illegal graph may abort the runtime. The float outputs wait
on disk, so memory holds one model and one sample's outputs at a time.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from quantkit import progress
from quantkit.data import Dataset, Sample, synthetic_dataset
from quantkit.errors import QuantkitError
from quantkit.exporter import export
from quantkit.exporter.placement import weights_path
from quantkit.importer.tflite import read_tflite
from quantkit.ir import Array, Model
from quantkit.runtime import Isolated, RuntimeFailure, run_stream
from quantkit.runtime.header import read_header
from quantkit.verifier.fidelity import Fidelity, Tally
from quantkit.verifier.interface import with_names_of
from quantkit.verifier.parts import output_parts
from quantkit.verifier.sampling import Selection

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
    runtime: str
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
    # The most that the child process had resident, with either model.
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
    runtime: str = "litert",
    held_out: bool | None = True,
) -> Verification:
    """Measure the file on `runtime` against the float model on LiteRT. A crash or NaN raises."""
    with ExitStack() as stack:
        # Children start first, to import their modules while the files are prepared.
        children = {
            name: stack.enter_context(Isolated(name, 1, float_model.custom_op_libraries))
            for name in dict.fromkeys(["litert", runtime])
        }
        progress.report("Verifying")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="quantkit-")))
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
        try:
            float_path = _write(float_model, folder / "float.tflite")
            result.float_size = float_path.stat().st_size
            if result.quantized_model is not as_written:
                quantized_path = _write(result.quantized_model, folder / quantized_path.name)
            with (folder / "outputs").open("w+b") as spool:
                run = _Run(result, spool)
                if run.reference(children["litert"], float_path):
                    if runtime != "litert":
                        children["litert"].close()
                    children[runtime].limit_runs(children["litert"].slowest_run_s)
                    run.time_float(children[runtime], float_path)
                    run.measure(children[runtime], quantized_path)
                else:
                    children[runtime].load(quantized_path)
                result.arena_bytes = children[runtime].arena_bytes()
        except OSError as error:
            raise QuantkitError(
                f"Cannot write the files for verification in {folder.parent}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from error
    return result


def _write(model: Model, path: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=path.parent))
    export(model).write(folder / path.name)
    return folder / path.name


def _stored_size(path: Path) -> int:
    separate = read_header(path).has_separate_constants and weights_path(path).is_file()
    return path.stat().st_size + (weights_path(path).stat().st_size if separate else 0)


class _Run:
    """Fills in a `Verification`."""

    def __init__(self, result: Verification, spool: IO[bytes]) -> None:
        self.result, self.spool = result, spool
        model, data = result.float_model, result.samples
        # TFLite Micro runs only the first subgraph.
        self.signatures = model.signatures[: 1 if result.runtime == "micro" else None]
        keys = {signature.key for signature in self.signatures}
        data = data.subset([i for i, key in enumerate(data.signatures) if key in keys])
        stateful = model.has_state()
        outputs = [tensor for signature in self.signatures for tensor in signature.graph.outputs]
        most = _MOST_STEPS if stateful else _MOST_SAMPLES
        self.selection = Selection(data, stateful, most, _MOST_DISK_BYTES, outputs)
        self.first_call: tuple[str, Values] | None = None

    def reference(self, child: Isolated, path: Path) -> bool:
        """Spool the float outputs. False if made-up inputs are not ones that the model accepts."""
        try:
            child.load(path)
            for sample, outputs in self.calls(child, self.selection.first_pass()):
                for name in sorted(outputs):
                    self.check_reference(sample, name, outputs[name])
                    np.save(self.spool, _plain(outputs[name]), allow_pickle=False)
                    self.selection.spend(outputs[name].nbytes)
        except RuntimeFailure as failure:
            if not self.result.synthetic:
                raise RuntimeFailure(f"The float model does not run. {failure}") from failure
            self.result.warnings.append(
                "The file was loaded but not run, since the float model fails on synthetic inputs "
                f"({failure}). Give samples with --data."
            )
            return False
        self.result.sample_count = len(self.selection)
        self.result.peak_memory = child.peak_memory()
        return True

    def check_reference(self, sample: Sample, name: str, value: Array) -> None:
        if not self.result.synthetic and value.dtype.kind == "f" and np.isnan(value).any():
            raise QuantkitError(
                f"The float model gives NaN in output {name!r} for sample {sample.index}, so there "
                "is nothing to compare with. Check the model and that sample."
            )

    def time_float(self, child: Isolated, path: Path) -> None:
        """On the runtime that the quantized file is timed on, which may lack a float kernel."""
        with suppress(RuntimeFailure):
            if self.result.runtime != "litert":
                child.load(path)
            if self.first_call:
                self.result.float_latency_ms = child.latency_ms(*self.first_call)

    def measure(self, child: Isolated, path: Path) -> None:
        result = self.result
        tallies = {
            s.key: [Tally(part, s.key) for part in output_parts(result.float_model, s.key)]
            for s in self.signatures
        }
        ran: set[str] = set()
        self.spool.seek(0)
        child.load(path)
        samples = progress.track(self.selection, "Verifying", len(self.selection))
        for sample, outputs in self.calls(child, samples):
            if self.first_call and not ran:
                result.test_vector = self.first_call[1], outputs
            ran.add(sample.signature)
            for name in sorted(outputs):
                expected, actual = np.load(self.spool), _plain(outputs[name])
                _check_finite(sample, name, expected, actual)
                for tally in tallies[sample.signature]:
                    if tally.part.output == name:
                        tally.add(expected, actual)
        found = [tally.fidelity() for key in tallies if key in ran for tally in tallies[key]]
        result.fidelity = [part for part in found if part.measured]
        if not result.synthetic:
            result.warnings += _gaps([key for key in tallies if key not in ran], found)
        if self.first_call:
            result.latency_ms = child.latency_ms(*self.first_call)
        result.peak_memory = max(result.peak_memory, child.peak_memory())

    def calls(self, child: Isolated, samples: Iterable[Sample]) -> Iterator[tuple[Sample, Values]]:
        current: list[Sample] = []

        def noted() -> Iterator[Sample]:
            for sample in samples:
                current[:] = [sample]
                yield sample

        for outputs in run_stream(child, noted(), self.result.float_model.state_pairs):
            (sample,) = current
            if self.first_call is None:
                state = child.zeros(sample.signature) if self.result.float_model.state_pairs else {}
                self.first_call = sample.signature, state | dict(sample.feed)
            yield sample, outputs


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
