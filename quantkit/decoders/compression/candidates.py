"""Round one matrix in each format that it could be stored in, and measure the harm."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from quantkit.decoders.compression.sensitivity import Sensitivity
from quantkit.decoders.decoder import Slot
from quantkit.files import needing_room
from quantkit.ir import Array, Quantization, Tensor
from quantkit.mathematics.compensation import WeightedRounding
from quantkit.mathematics.rounding import Grid, Rounded, round_to_nearest, row_chunks
from quantkit.methods.compensated_rounding import COMPENSATED_ROUNDING
from quantkit.methods.scale_search import SCALE_SEARCH
from quantkit.precision import DYNAMIC_INT4, DYNAMIC_INT4_PER_CHANNEL, DYNAMIC_INT8, WeightFormat

EIGHT_BITS = DYNAMIC_INT8.weights
# What a weight costs XNNPACK to decode a token, over int8's cost, with AVX2.
DECODE_TIME = {DYNAMIC_INT4_PER_CHANNEL.weights: 0.52, DYNAMIC_INT4.weights: 0.99, EIGHT_BITS: 1.0}
# A checkpoint knows each by its place here.
_FORMATS = list(DECODE_TIME)


@dataclass(frozen=True)
class Candidate:
    format: WeightFormat
    shape: tuple[int, ...]
    # What it would add to the KL divergence.
    harm: float
    methods: tuple[str, ...]
    # Its integers and scales wait there, since most candidates are not chosen.
    path: Path

    @property
    def size(self) -> int:
        return stored_bytes(self.shape, self.format)

    def rounded(self) -> Rounded:
        with np.load(self.path) as stored:
            return Rounded(stored["integers"], stored["scale"])

    def tensor(self) -> Tensor:
        return integer_tensor(self.rounded(), self.format)


def stored_bytes(shape: tuple[int, ...], form: WeightFormat) -> int:
    rows, columns = shape
    scales = 4 * rows if form.integer and not form.block else 0
    return int(rows * columns * form.stored_bits) // 8 + scales


def formats_for(shape: tuple[int, ...]) -> list[WeightFormat]:
    """A row must fill whole blocks and whole bytes."""
    return [form for form in _FORMATS if shape[1] % (form.block or 8 // form.bits) == 0]


def integer_tensor(rounded: Rounded, form: WeightFormat) -> Tensor:
    quantization = Quantization.of_rows(rounded.scale, form.block)
    return Tensor("weights", form.dtype, rounded.integers.shape, rounded.integers, quantization)


def candidates_for(
    slot: Slot, matrix: Array, sensitivity: Sensitivity, sweeps: int, folder: Path
) -> Iterator[Candidate]:
    inputs, outputs, rounding = sensitivity.inputs, sensitivity.outputs, None
    if inputs.ndim == 2:
        # Inputs that never vary can leave a moment of nothing but rounding error.
        with suppress(np.linalg.LinAlgError):
            linked = outputs if outputs.ndim == 2 else None
            rounding = WeightedRounding(matrix, inputs, linked, sensitivity.count)
            # Damped, it does not credit the rounding with its fit to the samples' noise.
            inputs = rounding.hessian
    for form in formats_for(matrix.shape):
        methods: tuple[str, ...] = (SCALE_SEARCH.name,) if form.narrow else ()
        # In a block, rounding to 8 bits adds less error than the kernel's rounding of its input.
        if rounding and (form.narrow or slot.block is None):
            rounded = rounding.round(Grid(form), sweeps)
            methods += (COMPENSATED_ROUNDING.name,)
        else:
            rounded = round_to_nearest(matrix, Grid(form), search_scales=True)
        yield _stored(folder, form, rounded, _harm(matrix, rounded, inputs, outputs), methods)


def encoded(options: Mapping[Slot, list[Candidate]]) -> list[Any]:
    """For the journal."""

    def entry(candidate: Candidate) -> list[Any]:
        rounded, number = candidate.rounded(), _FORMATS.index(candidate.format)
        return [number, rounded.integers, rounded.scale, candidate.harm, candidate.methods]

    return [[slot, list(map(entry, candidates))] for slot, candidates in options.items()]


def decoded(folder: Path, entries: list[Any]) -> dict[Slot, list[Candidate]]:
    return {
        Slot(*slot): [
            _stored(folder, _FORMATS[number], Rounded(integers, scale), harm, methods)
            for number, integers, scale, harm, methods in candidates
        ]
        for slot, candidates in entries
    }


def _stored(
    folder: Path, form: WeightFormat, rounded: Rounded, harm: float, methods: Iterable[str]
) -> Candidate:
    path = folder / f"{uuid4().hex}.npz"
    with needing_room():
        np.savez(path, integers=rounded.integers, scale=rounded.scale)
    return Candidate(form, rounded.integers.shape, harm, tuple(methods), path)


def _harm(matrix: Array, rounded: Rounded, inputs: Array, outputs: Array) -> float:
    total = 0.0
    for rows in row_chunks(matrix) if outputs.ndim == 1 else [slice(None)]:
        error = matrix[rows] - Rounded(rounded.integers[rows], rounded.scale[rows]).real()
        by_inputs = error @ inputs if inputs.ndim == 2 else error * inputs
        by_outputs = outputs @ error if outputs.ndim == 2 else outputs[rows, None] * error
        total += float(np.sum(by_inputs * by_outputs, dtype=np.float64))
    return total / 2
