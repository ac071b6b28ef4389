"""Keep a source's TFLITE_METADATA true of the file that is written, or leave it out.

Its schema has an app normalize an input and then quantize it. MediaPipe Tasks and the Task Library
instead copy raw pixels into a uint8 image. Both are right only if a step of it is one of a pixel.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantkit import numerics
from quantkit.api.source import LoadedModel
from quantkit.exporter.description import (
    KEY,
    Description,
    Entry,
    Scaling,
    StoredRange,
    UnreadableError,
)
from quantkit.importer.tflite import read_tflite
from quantkit.ir import Quantization, Signature, Tensor
from quantkit.ir.edges import BRIGHTEST, Edges, Normalization
from quantkit.plan import Encoding, Plan

_RAW = Scaling(np.zeros(1), np.ones(1))
# The calibrated range of an image, as a share of the one that its metadata implies.
_NARROWEST, _WIDEST = 0.125, 2.0


class _UntrueError(Exception):
    """Why no rewriting would do, and what to try."""


def keep_metadata_true(plan: Plan, loaded: LoadedModel) -> list[str]:
    """Edits the plan's metadata and the scale of a uint8 image. Returns warnings."""
    if KEY not in plan.model.metadata:
        return []
    graph, warnings = plan.model.signatures[0].graph, list[str]()
    encodings = [plan.written.get(tensor) for tensor in graph.inputs]
    encodings += [plan.read.get((graph, index)) for index in range(len(graph.outputs))]
    retyped = any(encoding and encoding.quantization for encoding in encodings)
    if not (retyped or loaded.edges != Edges() or loaded.source.signatures):
        return []
    try:
        plan.model.metadata[KEY] = _rewritten(plan, loaded, warnings)
    except _UntrueError as reason:
        del plan.model.metadata[KEY]
        return [f"{KEY} was left out, since {reason}."]
    return warnings


def _rewritten(plan: Plan, loaded: LoadedModel, warnings: list[str]) -> bytes:
    try:
        described = Description(plan.model.metadata[KEY])
    except UnreadableError:
        raise _UntrueError("it cannot be read, and the inputs or outputs have changed") from None
    source, signature = read_tflite(loaded.source.path).signatures[0], plan.model.signatures[0]
    if source.key != signature.key:
        raise _UntrueError(f"it describes the signature {source.key!r}, and not {signature.key!r}")
    for entries, tensors in (
        (described.inputs, source.graph.inputs),
        (described.outputs, source.graph.outputs),
    ):
        if len(entries) not in (0, len(tensors)):
            raise _UntrueError("it does not describe as many tensors as the source has")
    inputs, outputs, graph = list[Entry](), list[Entry](), signature.graph
    written = dict(plan.written)
    known = _positions(source.graph.inputs, source.inputs)
    for name, tensor in _named(graph.inputs, signature.inputs):
        entry = described.inputs[known[name]] if described.inputs and name in known else Entry(name)
        if loaded.edges.folded and tensor.name in plan.model.pixel_inputs:
            entry = _folded(entry, name, loaded.edges.folded)
        if encoding := plan.written.get(tensor):
            if encoding.dtype == "uint8" and tensor.is_float and _is_image(entry, tensor):
                entry, encoding = _as_pixels(entry, name, encoding)
                written[tensor] = encoding
            elif encoding.dtype in ("int8", "int16"):
                warnings.append(
                    f"MediaPipe Tasks and the Task Library take no {encoding.dtype} input, as "
                    f"{name!r} is. For them, use --input-type uint8 or float32."
                )
        inputs.append(_stored_as(entry, encoding))
    if described.outputs:
        outputs = _output_entries(described.outputs, source, signature, warnings)
        outputs = [_stored_as(x, plan.read.get((graph, index))) for index, x in enumerate(outputs)]
    plan.written.update(written)
    return described.rewritten(inputs, outputs)


def _positions(tensors: Sequence[Tensor], names: Mapping[str, int]) -> dict[str, int]:
    """By a tensor's own name, and by its signature's name for it."""
    return {**{tensor.name: index for index, tensor in enumerate(tensors)}, **names}


def _named(tensors: Sequence[Tensor], names: Mapping[str, int]) -> list[tuple[str, Tensor]]:
    by_position = {index: name for name, index in names.items()}
    return [(by_position.get(index, tensor.name), tensor) for index, tensor in enumerate(tensors)]


def _is_image(entry: Entry, tensor: Tensor) -> bool:
    shape = tensor.shape or ()
    unstated = entry.is_image is None and entry.scaling and len(shape) == 4 and shape[-1] in (3, 4)
    return bool(entry.is_image or unstated)


def _folded(entry: Entry, name: str, folded: Normalization) -> Entry:
    for stated, given in zip(entry.scaling or (), (folded.mean, folded.std), strict=False):
        size = max(len(stated), len(given))
        if not np.allclose(np.resize(stated, size), np.resize(given, size), rtol=0.01, atol=0.01):
            raise _UntrueError(
                f"it normalizes {name!r} with {_flags(entry)}, and {folded} was folded in"
            )
    return replace(entry, scaling=_RAW, extremes=StoredRange(np.full(1, BRIGHTEST), np.zeros(1)))


def _as_pixels(entry: Entry, name: str, planned: Encoding) -> tuple[Entry, Encoding]:
    """A zero point is whole, so the mean moves by up to half a pixel's step."""
    means, stds = (np.unique(values) for values in entry.scaling or _RAW)
    copied = f"apps that follow it copy raw pixels into the uint8 input {name!r}"
    if len(means) != 1 or len(stds) != 1 or not (0 <= means[0] <= BRIGHTEST and stds[0] > 0):
        raise _UntrueError(
            f"{copied}, and no one scale and zero point can normalize those. "
            f"Add --fold-normalization {_flags(entry)}"
        )
    assert planned.quantization is not None
    scale, zero_point = 1 / float(stds[0]), round(float(means[0]))
    middle = (BRIGHTEST / 2 - int(planned.quantization.zero_point[0])) * planned.scale
    low, high = numerics.covered_interval(scale, zero_point, "uint8")
    if not (_NARROWEST * scale <= planned.scale <= _WIDEST * scale and low < middle < high):
        raise _UntrueError(
            f"{copied}, and the samples do not look normalized with its {_flags(entry)}. "
            "Check the samples, or use --input-type float32"
        )
    scaling = entry.scaling and Scaling(
        np.full(len(entry.scaling.mean), zero_point), entry.scaling.std
    )
    extremes = StoredRange(np.full(1, high), np.full(1, low))
    pixels = Encoding("uint8", Quantization.per_tensor(scale, zero_point))
    return replace(entry, scaling=scaling, extremes=extremes), pixels


def _flags(entry: Entry) -> str:
    mean, std = (",".join(f"{x:.6g}" for x in values) for values in entry.scaling or _RAW)
    return f"--mean {mean} --std {std}"


def _stored_as(entry: Entry, encoding: Encoding | None) -> Entry:
    if not (entry.extremes and encoding and encoding.quantization):
        return entry
    zero_point, limits = encoding.quantization.zero_point[0], numerics.LIMITS[encoding.dtype]
    steps = (np.rint(np.float64(x) / encoding.scale + zero_point) for x in entry.extremes)
    return replace(entry, extremes=StoredRange(*(np.clip(x, *limits) for x in steps)))


def _output_entries(
    entries: list[Entry], source: Signature, signature: Signature, warnings: list[str]
) -> list[Entry]:
    """A part of a split output keeps the labels of the last axis, if it has the whole of that."""
    known = _positions(source.graph.outputs, source.outputs)
    found, used = [], set()
    for name, tensor in _named(signature.graph.outputs, signature.outputs):
        whole, _, part = name.rpartition("_")
        shape = source.graph.outputs[known[whole]].shape if whole in known else None
        if (index := known.get(name, known.get(tensor.name))) is not None:
            found.append(entries[index])
        elif part.isdigit() and shape and shape[-1:] == (tensor.shape or ())[-1:]:
            index = known[whole]
            found.append(replace(entries[index], name=f"{entries[index].name}_{part}"))
        else:
            found.append(Entry(name))
        used.add(index)
    if [entry.name for entry in found] != [entry.name for entry in entries]:
        lost = [repr(x.name) for at, x in enumerate(entries) if x.has_files and at not in used]
        labels = f" The labels of {', '.join(lost)} fit none of them." if lost else ""
        warnings.append(
            f"{KEY} now lists the file's own outputs, which a ready-made task of MediaPipe or the "
            f"Task Library may not take in place of the source's.{labels}"
        )
    return found
