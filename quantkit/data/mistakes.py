"""Warn about data that runs but will calibrate badly."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from quantkit.data.dataset import Dataset, Sample
from quantkit.data.splits import spread
from quantkit.errors import QuantkitError
from quantkit.ir import Array, Graph, Model, Node, Signature, Tensor
from quantkit.ops import WEIGHTS

_FEWEST_SAMPLES = 32
# So many are taken from the start, where neighbours repeat, and again from all over the data.
_EXAMINED = 128
_TOLERATED_SHARE = 0.1
# Streams hold silence as a matter of course.
_TOLERATED_SHARE_OF_STREAM = 0.5
# The first layer's outputs are near 1 when its input is what it was trained on. Pixels from 0 to
# 255 deviate by about 70, so that above this gain they make outputs of over 10.
_MOST_PIXEL_GAIN = 0.15
_MOVING_OPS = frozenset(
    {"ADD", "SUB", "CAST", "PAD", "PADV2", "MIRROR_PAD", "TRANSPOSE", "RESHAPE", "EXPAND_DIMS"}
    | {"SQUEEZE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SPACE_TO_DEPTH"}
)
_OUTPUT_AXIS = {op: spec.axis for op, spec in WEIGHTS.items() if spec.source == 0}


@dataclass
class _Survey:
    """What the examined samples of one signature look like."""

    count: int = 0
    constant: list[int] = field(default_factory=list)
    # A repeated sample's index, and that of its first appearance.
    repeats: list[tuple[int, int]] = field(default_factory=list)
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    _seen: dict[bytes, int] = field(default_factory=dict)

    def add(self, sample: Sample) -> None:
        self.count += 1
        flat = []
        for name, x in sample.feed.items():
            if x.dtype.kind in "fiub" and x.size:
                low, high = float(x.min()), float(x.max())
                before = self.ranges.get(name, (low, high))
                self.ranges[name] = min(low, before[0]), max(high, before[1])
                if x.size > 1:
                    flat.append(low == high)
        first = self._seen.setdefault(sample.digest(), sample.index)
        if flat and all(flat):
            self.constant.append(sample.index)
        elif first != sample.index:
            self.repeats.append((sample.index, first))


def data_warnings(dataset: Dataset, model: Model, sets_ranges: bool = True) -> list[str]:
    """Reads a few hundred samples at most, however many there are."""
    counts = Counter(dataset.signatures)
    warnings = list(dataset.notes)
    _check_masks_grow(dataset)
    for signature in model.signatures:
        if not signature.inputs:
            continue
        found = list(_signature_warnings(dataset, signature, counts[signature.key], sets_ranges))
        prefix = f"Signature {signature.key!r}: " if len(model.signatures) > 1 else ""
        warnings += [prefix + warning for warning in found]
    return warnings


def _check_masks_grow(dataset: Dataset) -> None:
    """Beside a growing cache, the runtime would fail on the second sample with no word of why."""
    pair = list(dataset.subset(np.arange(2))) if dataset.empty_caches and len(dataset) > 1 else []
    if not pair or pair[0].stream != pair[1].stream:
        return
    for name, mask in pair[0].feed.items():
        if "mask" in name and mask.size > 1 and mask.shape == np.shape(pair[1].feed.get(name, 0)):
            raise QuantkitError(
                f"The samples are steps of one stream, so {name!r} must grow with the cache, and "
                "it does not. Give each stream as a Python list of dicts, or if the samples are "
                "separate prompts, leave out --state and give each an empty cache."
            )


def _signature_warnings(
    dataset: Dataset, signature: Signature, count: int, sets_ranges: bool
) -> Iterator[str]:
    if not count:
        yield (
            f"The data has no samples for it. Add arrays named {signature.key + '/INPUT'!r}, or "
            "leave it out with --signature."
        )
        return
    if sets_ranges and count < _FEWEST_SAMPLES:
        yield (
            f"Only {count} sample{'s' * (count > 1)}: too few for the ranges to settle. "
            "Give 100 or more that cover real use."
        )
    survey = _survey(dataset, signature.key)
    tolerated = survey.count * (
        _TOLERATED_SHARE_OF_STREAM if dataset.stateful else _TOLERATED_SHARE
    )
    # A decoder's step is one token beside a mask of ones.
    if len(survey.constant) > tolerated and not dataset.empty_caches:
        yield (
            f"{len(survey.constant)} of the {survey.count} samples examined are constant, such as "
            f"sample {survey.constant[0]}. Give real inputs, not placeholders."
        )
    if len(survey.repeats) > tolerated:
        repeat, first = survey.repeats[0]
        yield (
            f"{len(survey.repeats)} of the {survey.count} samples examined are duplicates: sample "
            f"{repeat} equals sample {first}, for one. Check that the loader advances."
        )
    for name, tensor in signature.input_tensors().items():
        low, high = survey.ranges.get(name, (0, 0))
        if low >= 0 and 128 <= high <= 255 and _expects_unit_range(tensor, signature.graph):
            yield (
                f"Input {name!r} has values from {low:g} to {high:g}, like pixels in 0-255, but "
                "the model's first layer suggests that it expects about ±1. Normalize the data as "
                "in training; for a folder of images, use --preset, or --mean and --std."
            )


def _survey(dataset: Dataset, key: str) -> _Survey:
    positions = np.flatnonzero([signature == key for signature in dataset.signatures])
    chosen = np.union1d(positions[:_EXAMINED], positions[spread(len(positions), _EXAMINED)])
    survey = _Survey()
    for sample in dataset.subset(chosen):
        survey.add(sample)
    return survey


def _expects_unit_range(tensor: Tensor, graph: Graph) -> bool:
    """Follow the input through any rescaling to the first layer with weights, and judge those."""
    gains = {tensor: 1.0}
    for node in graph.nodes:
        reached = [operand for operand in node.operands if operand in gains]
        if not reached:
            continue
        gain = gains[reached[0]]
        if node.op in _OUTPUT_AXIS and (weights := node.input(1).data) is not None:
            return gain * _typical_norm(weights, _OUTPUT_AXIS[node.op]) > _MOST_PIXEL_GAIN
        if (factor := _factor(node)) is not None:
            gains[node.outputs[0]] = gain * factor
    return False


def _factor(node: Node) -> float | None:
    """By how much the op scales the deviations of its input, if it is that simple."""
    if node.op in _MOVING_OPS:
        return 1.0
    constants = [operand.data for operand in node.operands if operand.data is not None]
    if node.op not in ("MUL", "DIV") or len(constants) != 1:
        return None
    size = float(np.abs(constants[0]).mean())
    if node.op == "MUL":
        return size
    return 1 / size if size and node.input(1).data is not None else None


def _typical_norm(weights: Array, output_axis: int) -> float:
    channels = np.moveaxis(weights, output_axis, 0)[:256]
    return float(np.median(np.linalg.norm(channels.reshape(len(channels), -1), axis=1)))
