"""The float model's outputs, as calibration saw them. They spare running a sample again."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from quantkit.calibrator.statistics.model import Kept
from quantkit.data import Dataset, Sample
from quantkit.ir import Array, Model, Tensor

_MOST_BYTES = 32 << 20


@dataclass(frozen=True)
class SeenOutputs:
    kept: Kept = field(default_factory=dict)

    def cover(self, model: Model, data: Dataset) -> bool:
        names = {s.key: {tensor.name for tensor in s.graph.outputs} for s in model.signatures}
        calls = zip(data.indices.tolist(), data.signatures, strict=True)
        return all(names[key] <= self.kept.get(index, {}).keys() for index, key in calls)

    def stream(
        self, model: Model, samples: Iterable[Sample]
    ) -> Iterator[tuple[Sample, dict[str, Array]]]:
        """As a program that runs the model would give them."""
        for sample in samples:
            outputs, kept = model.signature(sample.signature).output_tensors(), self.kept
            yield sample, {name: kept[sample.index][t.name] for name, t in outputs.items()}


def worth_keeping(model: Model, count: int) -> list[str]:
    """The outputs and their logits, if those of so many samples are small and stand alone."""
    if model.has_state() or any(node.subgraphs or node.has_effects() for node in model.nodes()):
        return []
    outputs = [tensor for signature in model.signatures for tensor in signature.graph.outputs]
    outputs += filter(None, map(softmax_input, outputs.copy()))
    if not all(t.dtype == "float32" for t in outputs):
        return []
    size = 4 * sum(math.prod(tensor.allocated_shape) for tensor in outputs)
    return sorted({tensor.name for tensor in outputs}) if count * size <= _MOST_BYTES else []


def softmax_input(output: Tensor) -> Tensor | None:
    node = output.producer
    while node and node.op in ("QUANTIZE", "DEQUANTIZE"):
        node = node.input(0).producer
    return node.input(0) if node and node.op == "SOFTMAX" else None
