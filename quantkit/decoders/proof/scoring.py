"""KL divergence, agreement and perplexity of a file on LiteRT, against the float decoder."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantkit import progress
from quantkit.decoders.decoder import Decoder
from quantkit.decoders.forward import head_matrix, hidden_states
from quantkit.decoders.graph import DECODE_KEY
from quantkit.decoders.proof.cached_decoding import CachedDecoding
from quantkit.decoders.proof.grades import TextFidelity
from quantkit.decoders.proof.held_out import ScoredRun
from quantkit.errors import QuantkitError
from quantkit.execution import Program
from quantkit.execution.ports import Ports
from quantkit.fidelity.classes import log_softmax
from quantkit.fidelity.estimates import GroupedTally, estimate
from quantkit.fidelity.parts import Part
from quantkit.ir import Array

_LOGITS = Part("logits", "logits", "logits")
# A large vocabulary's logits take a megabyte for each token.
_TOKENS_AT_ONCE = 32
# Past this, a perplexity is no longer a float.
_MOST_SURPRISE = 700


@dataclass(frozen=True)
class TextScores:
    fidelity: TextFidelity
    tokens: int
    runs: int
    decode_ms: float
    peak_memory: int
    signatures: Mapping[str, Ports]


def score(decoder: Decoder, path: Path, runs: Sequence[ScoredRun]) -> TextScores:
    progress.report("Running the float model")
    expected = _float_logits(decoder, runs)
    following = np.concatenate([run.tokens[run.places + 1] for run in runs])
    with Program() as program:
        file = CachedDecoding(program, path)
        found = (row for run in runs for row in _file_logits(file, run))
        steps = zip(expected, found, following, strict=True)
        fidelity = _fidelity(progress.track(steps, "Verifying", len(following)), len(following))
        peak = program.peak_memory()
    return TextScores(fidelity, len(following), len(runs), file.decode_ms, peak, file.signatures)


def _file_logits(file: CachedDecoding, run: ScoredRun) -> Iterator[Array]:
    rows = enumerate(file.logits(run.tokens[:-1], run.prefilled), run.prefilled)
    return (row for place, row in rows if place in run.places)


def _float_logits(decoder: Decoder, runs: Sequence[ScoredRun]) -> Iterator[Array]:
    """The blocks run now, before a worker takes memory too. The head runs as rows are read."""
    with np.errstate(all="ignore"):
        states = hidden_states(decoder, [run.tokens[:-1] for run in runs])
    hidden = np.concatenate([x[run.places] for x, run in zip(states, runs, strict=True)])
    if not np.isfinite(hidden).all():
        raise QuantkitError(
            "The float model itself gives NaN or infinity, so no file can be compared with it. "
            "Check its weights and its settings."
        )
    head, starts = head_matrix(decoder), range(0, len(hidden), _TOKENS_AT_ONCE)
    return (row for at in starts for row in hidden[at : at + _TOKENS_AT_ONCE] @ head.T)


def _fidelity(steps: Iterator[tuple[Array, Array, int]], count: int) -> TextFidelity:
    """Each step has float's logits, the file's, and the token that really came next."""
    # Neighbouring tokens are alike, as a stream's steps are.
    tally, surprise = GroupedTally({DECODE_KEY: [_LOGITS]}, count, stream=True), np.zeros(2)
    for expected, found, token in steps:
        if not np.isfinite(found).all():
            return TextFidelity(DECODE_KEY, _LOGITS.label, _LOGITS.kind, None)
        surprise -= [log_softmax(logits)[token] for logits in (found, expected)]
        # A shift of all logits changes no probability.
        tally.add(DECODE_KEY, *({_LOGITS.output: x - x.mean()} for x in (expected, found)))
    (groups,) = tally.by_part()
    measured = estimate(groups)
    ours, theirs = (math.exp(min(total / count, _MOST_SURPRISE)) for total in surprise)
    return TextFidelity(
        DECODE_KEY,
        measured.label,
        measured.kind,
        measured.sqnr_db,
        measured.agreement,
        measured.kl,
        sqnr_interval_db=measured.sqnr_interval_db,
        agreement_interval=measured.agreement_interval,
        kl_interval=measured.kl_interval,
        perplexity=ours,
        float_perplexity=theirs,
    )
