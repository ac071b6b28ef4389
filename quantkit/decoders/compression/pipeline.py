"""The steps of compressing a decoder, in order."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from quantkit import journal, numerics, progress
from quantkit.calibrator.fingerprint import array_digest
from quantkit.cores import side_by_side
from quantkit.decoders.compression.allocation import allocate
from quantkit.decoders.compression.candidates import (
    EIGHT_BITS,
    Candidate,
    candidates_for,
    decoded,
    encoded,
    formats_for,
    integer_tensor,
    stored_bytes,
)
from quantkit.decoders.compression.recording import Recording
from quantkit.decoders.compression.rotation import RotatedWeights
from quantkit.decoders.compression.sensitivity import Sensitivity, presumed, sensitivities
from quantkit.decoders.decoder import TABLE, Decoder, Slot
from quantkit.decoders.graph import build_model
from quantkit.errors import QuantkitError
from quantkit.exporter import export
from quantkit.files import scratch_folder
from quantkit.ir import Array, Model, Quantization, Tensor
from quantkit.mathematics.rotation import FOR_INPUTS_BESIDE
from quantkit.mathematics.rounding import Grid, round_to_nearest
from quantkit.methods.rotation import ROTATION
from quantkit.precision import FLOAT, Precision, WeightFormat

# With no limit given, `dynamic-int4` spends this much on a weight, scales included, and its
# matrices take at most this share of their time in 8 bits.
_BITS_A_WEIGHT, _MOST_TIME = 5.3, 0.74
_TOKENS = {"fast": 1024, "standard": 16_384, "max": 65_536}
_SWEEPS = {"fast": 0, "standard": 1, "max": 3}
# In 8 bits, samples only set the gains of the channels.
_TOKENS_FOR_GAINS = 2048
# Its entry among the buffers, its length and its alignment.
_BYTES_AROUND_A_MATRIX = 48
# Fitted to less, a file is worse than with no samples.
_FEWEST_TOKENS, _FEWEST_KINDS = 256, 16
_NO_SAMPLES = (
    "With no samples, or too few, weights were rounded to nearest and the bytes were shared out by "
    "rule. Some pages of varied text as --data bring a 4-bit file much closer to float."
)


@dataclass(frozen=True)
class StoredLayer:
    name: str
    format: str
    weights: int
    bytes: int
    # An estimate of what its rounding adds to the KL divergence.
    harm: float | None
    methods: tuple[str, ...]


@dataclass(frozen=True)
class Compressed:
    model: Model
    layers: list[StoredLayer]
    notes: list[str]


def compress(
    decoder: Decoder,
    runs: Sequence[Array],
    *,
    precision: Precision,
    effort: str,
    context: int,
    max_size: int | None,
    reserved: int = 0,
) -> Compressed:
    """Within `max_size`, matrices take whichever dynamic formats do the least harm.

    So many of those bytes are `reserved` for a tokenizer.
    """
    if max_size is None and not precision.dynamic:
        return _in_float(decoder, precision.weights, context)
    if max_size is not None:
        _check_within_reach(max_size, _least_size(decoder, context), reserved)
        max_size -= reserved
    tokens = _TOKENS[effort]
    wide = sum(stored_bytes(decoder.shapes[slot], EIGHT_BITS) for slot in decoder.matrices)
    if (not precision.weights.narrow) if max_size is None else wide < max_size:
        result = _in_eight_bits(decoder, _spread(runs, min(tokens, _TOKENS_FOR_GAINS)), context)
        if max_size is None or export(result.model).size <= max_size:
            return result
    with scratch_folder() as folder:
        return _in_mixture(decoder, _spread(runs, tokens), effort, context, max_size, folder)


def _in_float(decoder: Decoder, form: WeightFormat, context: int) -> Compressed:
    matrices, layers = {}, []
    for slot in decoder.matrices:
        values = decoder.read(slot)
        held = form if form.bits == 32 or numerics.fits_float16(values) else FLOAT.weights
        matrices[slot] = Tensor.constant("weights", values.astype(held.dtype, copy=False))
        layers.append(_layer(slot, values.shape, held))
    return Compressed(_model(decoder, matrices, context), layers, [])


def _in_eight_bits(decoder: Decoder, runs: Sequence[Array], context: int) -> Compressed:
    power = Recording(decoder, runs, None).input_power if runs else {}
    rotated = RotatedWeights(decoder, power, FOR_INPUTS_BESIDE[8]).decoder
    slots, grid = rotated.matrices, Grid(EIGHT_BITS)
    matrices = {
        slot: integer_tensor(round_to_nearest(rotated.read(slot), grid), EIGHT_BITS)
        for slot in progress.track(slots, "Rounding weights", len(slots))
    }
    layers = [_layer(slot, rotated.shapes[slot], EIGHT_BITS, None, ROTATION.name) for slot in slots]
    return Compressed(_model(rotated, matrices, context), layers, [])


def _in_mixture(
    decoder: Decoder,
    runs: Sequence[Array],
    effort: str,
    context: int,
    max_size: int | None,
    folder: Path,
) -> Compressed:
    recording = Recording(decoder, runs, folder) if runs else None
    power = recording.input_power if recording else {}
    rotated = RotatedWeights(decoder, power, FOR_INPUTS_BESIDE[4]).decoder
    options = _options(rotated, recording, effort, folder)
    # A table that is not also the head is only looked up.
    multiplied = [slot for slot in options if slot != TABLE or slot == rotated.head]
    room = max_size or int(_BITS_A_WEIGHT * decoder.weight_count / 8)
    while True:
        chosen = allocate(options, room, multiplied, 1.0 if max_size else _MOST_TIME)
        model = _model(rotated, {slot: each.tensor() for slot, each in chosen.items()}, context)
        if max_size is None or (size := export(model).size) <= max_size:
            break
        assert room > 0, "the smallest file is larger than was foreseen"
        room = min(room, sum(each.size for each in chosen.values())) - (size - max_size)
    layers = [
        _layer(
            slot, each.shape, each.format, each.harm if runs else None, ROTATION.name, *each.methods
        )
        for slot, each in ((slot, chosen[slot]) for slot in rotated.matrices)
    ]
    return Compressed(model, layers, [] if runs else [_NO_SAMPLES])


def _options(
    decoder: Decoder, recording: Recording | None, effort: str, folder: Path
) -> dict[Slot, list[Candidate]]:
    def rounded(item: tuple[Slot, Sensitivity]) -> list[Candidate]:
        slot, sensitivity = item
        return list(candidates_for(slot, decoder.read(slot), sensitivity, _SWEEPS[effort], folder))

    options: dict[Slot, list[Candidate]] = {}
    stages: Iterable[Mapping[Slot, Sensitivity]] = (
        sensitivities(decoder, recording, full=effort != "fast") if recording else presumed(decoder)
    )
    numbered, count = enumerate(stages), len(decoder.architecture.blocks) + 1

    def round_stage(number: int) -> dict[Slot, list[Candidate]]:
        # Its gradients come through the stages before it, also those that a checkpoint held.
        stage = next(stage for place, stage in numbered if place == number)
        return dict(zip(stage, side_by_side(rounded, list(stage.items())), strict=True))

    text = list(map(array_digest, recording.runs)) if recording else None
    for number in progress.track(range(count), "Rounding weights", count):
        causes = partial(tuple, ("candidates", effort, text, number))
        options |= journal.step(
            causes, partial(round_stage, number), encoded, partial(decoded, folder)
        )
    return options


def _model(decoder: Decoder, matrices: Mapping[Slot, Tensor], context: int) -> Model:
    weights = {
        slot: matrices.get(slot) or Tensor.constant("weights", decoder.read(slot))
        for slot in decoder.shapes
    }
    return build_model(decoder.architecture, weights, context)


def _layer(
    slot: Slot, shape: tuple[int, ...], form: WeightFormat, harm: float | None = None, *methods: str
) -> StoredLayer:
    name = form.dtype + (f" in blocks of {form.block}" if form.block else "")
    return StoredLayer(str(slot), name, math.prod(shape), stored_bytes(shape, form), harm, methods)


def _spread(runs: Sequence[Array], tokens: int) -> list[Array]:
    """Runs from all over the text, with about so many tokens in all. None if it is too scant."""
    total = sum(map(len, runs))
    if total < _FEWEST_TOKENS or len(np.unique(np.concatenate(runs))) < _FEWEST_KINDS:
        return []
    count = min(len(runs), math.ceil(len(runs) * tokens / total))
    return [runs[index] for index in np.linspace(0, len(runs) - 1, count).astype(int)]


def _least_size(decoder: Decoder, context: int) -> int:
    """Of the smallest file, or a little more. No weight is rounded to find it."""
    rotated, random = RotatedWeights(decoder, {}, 0).decoder, np.random.default_rng(0)
    weights, left_out = {}, 0
    for slot, shape in rotated.shapes.items():
        # A file holds equal arrays once, so those that will differ must differ here.
        if slot in rotated.matrices:
            form = min(formats_for(shape), key=partial(stored_bytes, shape))
            scales = Quantization.of_rows(random.random((shape[0], 1), np.float32))
            weights[slot] = Tensor("weights", form.dtype, shape, quantization=scales)
            left_out += math.prod(shape) * form.bits // 8 + _BYTES_AROUND_A_MATRIX
        else:
            values = random.random(shape, np.float32) if len(shape) == 1 else rotated.read(slot)
            weights[slot] = Tensor.constant("weights", values)
    return export(build_model(decoder.architecture, weights, context)).size + left_out


def _check_within_reach(max_size: int, least: int, reserved: int) -> None:
    if least + reserved > max_size:
        share = f", of which {reserved:,} are for its tokenizer" if reserved else ""
        raise QuantkitError(
            f"--max-size {max_size:,} is too small for this decoder. With every matrix in 4 bits, "
            f"its file needs {least + reserved:,} bytes{share}. Raise it, or use a smaller model."
        )
