"""Score a candidate file on the user's evaluation data, for a budget on the drop in a metric."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data import Dataset, Sample, Share, Splits
from quantkit.errors import QuantkitError
from quantkit.execution import Program
from quantkit.fidelity.parts import output_parts
from quantkit.ir import Array, Model

Outputs = dict[str, Array]
# Given each sample's outputs and its label. Higher is better.
Metric = Callable[[list[Outputs], list[Any]], float]


@dataclass
class Evaluation:
    """Runs a file on the "search" or the "confirm" half of the data, and gives its score."""

    halves: Mapping[str, Dataset]
    program: Program
    model: Model
    metric: "Metric | Top1"

    def __call__(self, path: Path, half: str) -> float:
        self.program.load_file(path, self.model)
        calls = self.program.stream(self.halves[half])
        if isinstance(self.metric, Top1):
            return self.metric.score(calls)
        pairs = [(outputs, sample.label) for sample, outputs in calls]
        return as_score(self.metric([y for y, _ in pairs], [label for _, label in pairs]))


def halves_of(samples: Dataset) -> dict[str, Dataset]:
    halves = Splits.of(samples, hold=Share(0.5, len(samples), len(samples)))
    if not halves.hold:
        raise QuantkitError(
            f"--eval-data has {len(samples)} samples: too few to search on one half and confirm on "
            "the other. Give a few hundred."
        )
    return {"search": halves.tune, "confirm": halves.hold}


def as_score(value: Any) -> float:
    try:
        score = float(value)
    except (TypeError, ValueError):
        raise QuantkitError(f"The metric must return a number, not {value!r:.60}.") from None
    # A ruined candidate can make a metric undefined, and must then miss the budget.
    return -math.inf if math.isnan(score) else score


@dataclass
class Top1:
    """The share of labels that a classifier gets right, in points."""

    # By signature: the output that holds the classes, and whether it holds probabilities.
    heads: Mapping[str, tuple[str, bool]]
    _best: float | None = field(default=None, init=False)
    _classes: int = field(default=2, init=False)

    @classmethod
    def of(cls, model: Model, samples: Dataset) -> "Top1":
        _label(next(iter(samples)))
        return cls({key: _head(model, key) for key in set(samples.signatures)})

    def score(self, calls: Iterator[tuple[Sample, Outputs]]) -> float:
        right = total = 0
        for sample, outputs in calls:
            name, probabilities = self.heads[sample.signature]
            hits = self._hits(sample, outputs[name], probabilities)
            right, total = right + int(hits.sum()), total + hits.size
        self._best = max(self._best or 0, score := 100 * right / total)
        return score

    def warnings(self) -> list[str]:
        if self._best is None or self._best > 100 / self._classes + 5:
            return []
        return [
            f"No model scored above {self._best:.1f}% on --eval-data, which is about chance, so "
            "--max-drop promises nothing. Check the labels' numbering and the preprocessing."
        ]

    def _hits(self, sample: Sample, output: Array, probabilities: bool) -> Array:
        label, width = _label(sample), output.shape[-1] if output.ndim else 1
        if output.dtype.kind != "f":
            predicted, self._classes = output, max(self._classes, int(label.max()) + 1)
        elif width == 1:
            predicted = output > (0.5 if probabilities else 0)
        else:
            predicted, self._classes = output.argmax(-1), width
            if label.size == output.size:
                label = label.reshape(output.shape).argmax(-1)
        where = f"The label of sample {sample.index} in --eval-data"
        if label.size != predicted.size:
            raise QuantkitError(
                f"{where} has shape {list(label.shape)}, and the output {list(output.shape)}. "
                "Give class numbers or one-hot rows, or a metric of your own from Python."
            )
        if (wrong := label[(label < 0) | (label >= self._classes) | (label % 1 != 0)]).size:
            raise QuantkitError(
                f"{where} is {wrong[0]}, and the model's classes are 0 to {self._classes - 1}."
            )
        return np.asarray(predicted.reshape(-1) == label.reshape(-1))


def _label(sample: Sample) -> Array:
    label = np.atleast_1d(sample.label)
    if label.dtype.kind not in "biuf":
        raise QuantkitError(
            f"Sample {sample.index} of --eval-data has no class number. Add an array or column "
            "called 'label', name yours with --data-name label=NAME, or use class subfolders."
        )
    return label


def _head(model: Model, key: str) -> tuple[str, bool]:
    parts = [part for part in output_parts(model, key) if part.output not in model.state_pairs]
    names = list(dict.fromkeys(part.output for part in parts))
    classes = [part.output for part in parts if part.like_logits or part.kind == "probabilities"]
    if len(names) != 1 and len(set(classes)) != 1:
        raise QuantkitError(
            f"Top-1 needs one output that holds the classes, and {key!r} has {names}. "
            "Use --min-sqnr, or a metric of your own from Python."
        )
    name = names[0] if len(names) == 1 else classes[0]
    tensor = model.signature(key).output_tensors()[name]
    producer = tensor.producer
    return name, producer is not None and producer.op == "LOGISTIC"
