"""Score a candidate plan by running it on the real runtime beside the float model."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from quantkit.calibrator.probe import is_heavy, usable_cores
from quantkit.data import Dataset, Sample
from quantkit.exporter import export
from quantkit.ir import Array, Model, Tensor
from quantkit.plan import Plan
from quantkit.planner.request import Request
from quantkit.rewriter import rewrite
from quantkit.runtime import Isolated, RuntimeFailure, run_stream
from quantkit.verifier.fidelity import decibels, energy
from quantkit.verifier.parts import Part, output_parts

_REFERENCE_BYTES = 256 << 20


class Trial:
    """Holds the float model's outputs for a few samples.

    With `as_delivered`, the score is the worst part's plain SQNR. Otherwise it is steadier and
    closer to the task: a final softmax is left off, and logits count by KL divergence.
    """

    def __init__(
        self, runner: Isolated, path: Path, model: Model, request: Request, as_delivered: bool
    ) -> None:
        self._runner, self._path, self._pairs = runner, path, model.state_pairs
        self._as_delivered = as_delivered
        self._before_softmax = set() if as_delivered else _softmax_outputs(model)
        self._parts = {s.key: output_parts(model, s.key) for s in model.signatures}
        self.samples: list[Sample] = []
        self._expected: list[dict[str, Array]] = []
        self.runs = 0

    def record(self, model: Model, data: Dataset) -> None:
        """Keep samples, and the float model's outputs for them, while those fit in memory."""
        spent = dict.fromkeys(self._parts, 0)

        def affordable() -> Iterator[Sample]:
            for sample in data:
                if spent[sample.signature] < _REFERENCE_BYTES / len(spent):
                    self.samples.append(sample)
                    yield sample

        self._load(model.copy())
        for outputs in run_stream(self._runner, affordable(), self._pairs):
            self._expected.append(outputs)
            spent[self.samples[-1].signature] += sum(value.nbytes for value in outputs.values())
        self._runner.limit_runs(self._runner.slowest_run_s)

    def score(self, plan: Plan) -> float:
        """In dB. A candidate that does not run, or gives NaN, scores minus infinity."""
        self.runs += 1
        errors = {(key, part): np.zeros(4) for key, parts in self._parts.items() for part in parts}
        try:
            self._load(rewrite(plan))
            actual = run_stream(self._runner, self.samples, self._pairs)
            for sample, expected, outputs in zip(self.samples, self._expected, actual, strict=True):
                for part in self._parts[sample.signature]:
                    pair = expected[part.output], outputs[part.output]
                    errors[sample.signature, part] += self._errors(sample.signature, part, *pair)
        except RuntimeFailure:
            return -math.inf
        ratios = [
            np.mean([noise / signal for noise, signal in sums.reshape(2, 2) if signal])
            for sums in errors.values()
            if sums[1::2].any()
        ]
        ratio = float((np.max if self._as_delivered else np.mean)(ratios or [0]))
        return decibels(1.0, ratio) if math.isfinite(ratio) else -math.inf

    def _load(self, model: Model) -> None:
        for key, name in self._before_softmax:
            signature = model.signature(key)
            if logits := _softmax_input(model, key, name):
                signature.graph.set_output(signature.outputs[name], logits)
        for tensor in model.tensors():
            # The same integers run several times faster as int8, whose kernels XNNPACK has.
            blockwise = tensor.quantization and tensor.quantization.block_size
            if tensor.dtype == "int4" and not blockwise and not self._as_delivered:
                tensor.dtype = "int8"
        # The runtime still has the last file mapped, so that one must not be written over.
        self._path.unlink(missing_ok=True)
        export(model).write(self._path)
        self._runner.load(self._path)

    def _errors(self, key: str, part: Part, expected: Array, actual: Array) -> list[float]:
        """Noise and signal of the values, then of the distribution that they stand for."""
        if expected.shape != actual.shape:
            return [energy(expected), energy(expected), 0, 0]
        if (key, part.output) in self._before_softmax:
            return [0, 0, *_divergence(expected, actual)]
        expected, actual = part.select(expected), part.select(actual)
        if part.kind == "indices":
            # A tie broken the other way is no disaster: all wrong counts as 10 dB.
            return [0.1 * np.count_nonzero(expected != actual), expected.size, 0, 0]
        plain = [energy(actual - expected), energy(expected)]
        by_class = part.kind == "logits" and not self._as_delivered
        return plain + (list(_divergence(expected, actual)) if by_class else [0, 0])


@contextmanager
def open_trial(
    model: Model, request: Request, data: Dataset, as_delivered: bool = False
) -> Iterator[Trial]:
    threads = usable_cores() if is_heavy(model.nodes()) else 1
    settings = "litert", threads, model.custom_op_libraries
    with tempfile.TemporaryDirectory(prefix="quantkit-") as folder, Isolated(*settings) as runner:
        trial = Trial(runner, Path(folder) / "candidate.tflite", model, request, as_delivered)
        trial.record(model, data)
        yield trial


def _softmax_outputs(model: Model) -> set[tuple[str, str]]:
    return {
        (signature.key, name)
        for signature in model.signatures
        for name in signature.outputs
        if name not in model.state_pairs and _softmax_input(model, signature.key, name)
    }


def _softmax_input(model: Model, key: str, output: str) -> Tensor | None:
    signature = model.signature(key)
    node = signature.output_tensors()[output].producer
    while node and node.op in ("QUANTIZE", "DEQUANTIZE"):
        node = node.input(0).producer
    return node.input(0) if node and node.op == "SOFTMAX" else None


def _divergence(expected: Array, actual: Array) -> tuple[float, float]:
    """Twice the KL divergence, to second order, and the logits' variance to compare it with.

    Confident rows are softened, or a few close calls would decide the whole score.
    """
    if not expected.size:
        return 0.0, 0.0
    logits = np.maximum(expected - expected.max(-1, keepdims=True), -100)
    variance = logits.var(-1, keepdims=True)
    weights = np.exp(logits / np.maximum(np.sqrt(variance) / 2, 1))
    weights /= weights.sum(-1, keepdims=True)
    error = np.where(logits > -100, actual - expected, 0)
    error -= np.einsum("...c,...c->...", weights, error)[..., None]
    noise = np.einsum("...c,...c,...c->...", weights, error, error)
    return float(noise.sum(dtype=np.float64)), float(variance.sum(dtype=np.float64))
