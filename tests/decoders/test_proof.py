"""What is held out, what is measured on it, and what that is called."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

from quantkit.decoders.checkpoint import read_checkpoint
from quantkit.decoders.decoder import TABLE, Slot
from quantkit.decoders.graph import build_model
from quantkit.decoders.proof import score, split_text
from quantkit.decoders.proof.held_out import ScoredRun, hold_out, scored_runs
from quantkit.decoders.text import open_tokenizer
from quantkit.errors import QuantkitError
from quantkit.exporter import export
from quantkit.fidelity import Grade
from quantkit.ir import Tensor
from tests.decoders.checkpoints import write_checkpoint
from tests.decoders.reference import reference_logits
from tests.decoders.texts import prose

CONTEXT = 64


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "gemma3")


def write_float(decoder, path):
    weights = {
        slot: Tensor(str(slot), "float32", shape, data=decoder.read(slot))
        for slot, shape in decoder.shapes.items()
    }
    export(build_model(decoder.architecture, weights, CONTEXT)).write(path)
    return path


def with_nan(decoder, where):
    def read(slot):
        return decoder.read(slot) * np.float32(np.nan if slot == where else 1)

    return replace(decoder, read=read)


def runs_of(*lengths):
    random = np.random.default_rng(0)
    return [random.integers(288, size=length, dtype=np.int32) for length in lengths]


def test_the_figures_are_those_of_an_independent_reference(checkpoint, tmp_path):
    other = write_checkpoint(tmp_path / "other", "gemma3", seed=1)
    path = write_float(read_checkpoint(other), tmp_path / "other.tflite")
    # A padded prefill, several whole ones, and a short run after a long one.
    places = np.arange(21, 39), np.arange(48, 63), np.array([1, 2, 5, 7])
    runs = list(map(ScoredRun, runs_of(40, 64, 9), places))
    expected, found = (
        log_softmax(np.concatenate([reference_logits(folder, x)[at] for x, at in runs]), -1)
        for folder in (checkpoint, other)
    )
    following = np.arange(len(found)), np.concatenate([x[at + 1] for x, at in runs])

    scores = score(read_checkpoint(checkpoint), path, runs)
    fidelity, kl = scores.fidelity, (np.exp(expected) * (expected - found)).sum(-1).mean()
    assert scores.tokens == len(found) == 37
    assert fidelity.kl == pytest.approx(kl, rel=1e-3)
    assert fidelity.kl_interval[0] < kl < fidelity.kl_interval[1]
    assert fidelity.agreement == np.mean(expected.argmax(-1) == found.argmax(-1))
    assert fidelity.perplexity == pytest.approx(np.exp(-found[following].mean()), rel=1e-3)
    assert fidelity.float_perplexity == pytest.approx(np.exp(-expected[following].mean()), rel=1e-3)


def test_nan_ruins_a_file_and_is_an_error_in_the_float_model(checkpoint, tmp_path):
    decoder, runs = read_checkpoint(checkpoint), [ScoredRun(*runs_of(20), np.arange(10, 19))]
    path = write_float(with_nan(decoder, Slot(None, "final_norm")), tmp_path / "nan.tflite")
    fidelity = score(decoder, path, runs).fidelity
    assert (fidelity.grade, fidelity.kl) == (Grade.RUINED, None)
    with pytest.raises(QuantkitError, match="float model itself"):
        score(with_nan(decoder, TABLE), path, runs)


def test_an_eighth_is_held_out_from_all_over_the_text():
    runs = runs_of(*[100] * 64)
    fit, hold = hold_out(runs * 2)
    places = [at for at, run in enumerate(runs) if any(run is x or (run == x).all() for x in hold)]
    assert [at // 8 for at in places] == list(range(8))
    assert len(fit) == 56
    assert not {run.tobytes() for run in fit} & {run.tobytes() for run in hold}


@pytest.mark.parametrize(
    ("lengths", "fitted", "held"),
    [
        ((50, 7), [7], [50]),
        ((50,), [25], [25]),
        ((4,), [4], []),
        ((2, 2), [2, 2], []),
        ((), [], []),
    ],
)
def test_a_little_text_is_still_split(lengths, fitted, held):
    assert [list(map(len, runs)) for runs in hold_out(runs_of(*lengths))] == [fitted, held]


def test_a_prompt_that_all_chats_share_is_not_scored():
    prompt, *turns = runs_of(200, 40, 40, 40)
    *fit, held = (np.concatenate([prompt, turn]) for turn in turns)
    (run,) = scored_runs([held], fit)
    assert run.places.tolist() == list(range(219, 239))


def test_text_that_repeats_itself_gives_way_to_the_built_in_passage(checkpoint):
    text = ["The quick brown fox jumps over the lazy dog. " * 300]
    assert split_text(text, open_tokenizer(checkpoint), 256, "fast").built_in


@pytest.mark.parametrize("context", [8, 512])
def test_scoring_is_bounded_however_long_the_text(checkpoint, context):
    text = split_text([prose(12_000)], open_tokenizer(checkpoint), context, "standard")
    assert not text.built_in
    assert 400 <= sum(len(run.places) for run in text.scored) <= 1100
    assert sum(len(run.tokens) for run in text.scored) <= 4200
    assert max(map(len, text.fit)) == context
