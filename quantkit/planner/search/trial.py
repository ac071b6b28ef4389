"""Score a candidate plan by running it on the target's runtime, against the float model."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager

from quantkit.data import BoundedSamples, Dataset, Sample
from quantkit.execution import LITERT, Program, Runtime, RuntimeFailure
from quantkit.execution.failure import HostFailure
from quantkit.execution.threads import threads_for
from quantkit.fidelity import LIMIT_DB, Tally, decibels
from quantkit.fidelity.classes import softened_divergence
from quantkit.fidelity.parts import Part, all_parts
from quantkit.ir import Array, Model, Tensor
from quantkit.ir.packing import PACKED_BITS
from quantkit.plan import Plan
from quantkit.rewriter import rewrite

_REFERENCE_BYTES = 256 << 20


class Trial:
    """Holds the float model's outputs for a few samples.

    With `as_delivered`, the score is the worst part's plain SQNR. Otherwise it is steadier and
    closer to the task: a final softmax is left off, and logits count by KL divergence.
    """

    def __init__(self, program: Program, model: Model, data: Dataset, as_delivered: bool) -> None:
        self._program, self._as_delivered = program, as_delivered
        self._before_softmax = set() if as_delivered else _softmax_outputs(model)
        self._parts = all_parts(model)
        for key, name in self._before_softmax:
            parts = self._parts[key]
            parts[:] = [Part(name, name, "logits") if p.output == name else p for p in parts]
        self.samples: list[Sample] = []
        self._expected: list[dict[str, Array]] = []
        self.runs = 0
        with closing(Program(LITERT, threads_for(model.nodes()))) as litert:
            self._record(program if program.runtime == LITERT else litert, model, data)

    def score(self, plan: Plan) -> float:
        """In dB. A candidate that does not run, or gives NaN, scores minus infinity."""
        self.runs += 1
        tally = Tally(self._parts, None if self._as_delivered else softened_divergence)
        try:
            self._program.load(self._as_tried(rewrite(plan)), "candidate.tflite")
            calls = self._program.stream(self.samples)
            for expected, (sample, actual) in zip(self._expected, calls, strict=True):
                tally.add(sample.signature, expected, actual)
        except HostFailure:
            raise
        except RuntimeFailure:
            return -math.inf
        score = tally.worst_db() if self._as_delivered else self._steady_db(tally)
        return score if score > -LIMIT_DB else -math.inf

    def _record(self, litert: Program, model: Model, data: Dataset) -> None:
        outputs = [tensor for signature in model.signatures for tensor in signature.graph.outputs]
        samples = BoundedSamples(data, len(data), _REFERENCE_BYTES, outputs)
        litert.load(self._as_tried(model.copy()), "float.tflite")
        for sample, expected in litert.stream(samples.first_pass()):
            self.samples.append(sample)
            self._expected.append(expected)
            samples.spend(sample, expected.values())
        self._program.limit_loops(litert.slowest_run_s)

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
                ratios.append(sum(known) / len(known))
        return decibels(1.0, sum(ratios) / max(len(ratios), 1))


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
