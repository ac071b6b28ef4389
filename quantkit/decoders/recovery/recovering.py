"""Recover a decoder, and hold it to the file that it came from."""

from pathlib import Path

import numpy as np

from quantkit.decoders.decoder import TABLE, Decoder
from quantkit.decoders.forward import head_matrix, hidden_states
from quantkit.decoders.graph import DECODE_KEY
from quantkit.decoders.proof.cached_decoding import CachedDecoding
from quantkit.decoders.recovery.dataflow import Dataflow
from quantkit.decoders.recovery.mismatch import MismatchError, expect
from quantkit.decoders.recovery.signatures import checked_context
from quantkit.decoders.recovery.structure import find_decoder
from quantkit.errors import QuantkitError
from quantkit.execution import Program
from quantkit.importer import admission
from quantkit.importer.tflite import read_tflite

# Tokens past the longest window, and how many of them are decoded one by one and compared.
_CHECKED, _DECODED = 24, 4
_LEAST_DB = 60


def recover_decoder(path: str | Path) -> Decoder:
    """Of a file that `has_decoder_signatures`. Its `max_context` is the length of the cache."""
    path = Path(path)
    model = read_tflite(path)
    admission.check_float(model, path)
    admission.check_sound(model, path)
    try:
        context = checked_context(model)
        # A graph of another kind may answer the experiments with anything.
        with Program() as program, np.errstate(all="ignore"):
            decoder = find_decoder(Dataflow(model.signature(DECODE_KEY), program), context)
            _check_against_file(decoder, program, path)
    except MismatchError as mismatch:
        raise QuantkitError(
            f"{path} has a decoder's signatures, but is not one that quantkit can rebuild: "
            f"{mismatch}. Give its checkpoint folder instead, or quantize it as any other model, "
            "with --state 'kv_cache_*=kv_cache_*' and no --tokenizer."
        ) from None
    return decoder


def _check_against_file(decoder: Decoder, program: Program, path: Path) -> None:
    """Whatever the experiments did not look for shows here."""
    architecture = decoder.architecture
    window = max(block.window or 0 for block in architecture.blocks)
    length = min(window + _CHECKED, architecture.max_context)
    tokens = np.random.default_rng(0).integers(decoder.vocabulary, size=length, dtype=np.int32)
    prefilled = max(length - _DECODED, 0)
    theirs = np.stack(list(CachedDecoding(program, path).logits(tokens, prefilled)))
    program.close()
    if not (np.isfinite(theirs).all() and np.isfinite(decoder.read(TABLE)).all()):
        raise QuantkitError(f"{path} holds or computes NaN or infinity. Export it again.")
    try:
        ours = hidden_states(decoder, [tokens])[0][prefilled:] @ head_matrix(decoder).T
        error = np.square(ours - theirs, dtype=np.float64).sum()
    except ValueError:
        raise MismatchError("the sizes of its matrices do not fit one kind of block") from None
    decibels = 10 * np.log10(np.square(theirs, dtype=np.float64).sum() / error)
    expect(
        decibels >= _LEAST_DB,
        f"a decoder with its weights matches its logits only to {decibels:.0f} dB, so it computes "
        "something more, such as a cap on scores or a scale on a residual",
    )
