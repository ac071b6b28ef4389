import numpy as np
import pytest

from quantkit.decoders.block import Block, Trace
from quantkit.decoders.checkpoint import read_checkpoint
from quantkit.decoders.compression.recording import Recording
from quantkit.decoders.compression.rotation import RotatedWeights
from quantkit.decoders.forward import greedy_reply, head_matrix, hidden_states
from tests.decoders.checkpoints import FAMILIES, write_checkpoint
from tests.decoders.driving import decibels
from tests.decoders.reference import reference_logits

TOKENS = np.random.default_rng(0).integers(0, 288, 24)


def logits(decoder, tokens=TOKENS):
    return hidden_states(decoder, [np.asarray(tokens)])[0] @ head_matrix(decoder).T


def rotated(decoder):
    return RotatedWeights(decoder, Recording(decoder, [TOKENS], None).input_power, 0.5).decoder


@pytest.mark.parametrize("family", FAMILIES)
def test_a_decoder_matches_the_reference_before_and_after_rotation(tmp_path, family):
    decoder = read_checkpoint(write_checkpoint(tmp_path, family))
    expected = reference_logits(tmp_path, TOKENS)
    for each in (decoder, rotated(decoder), RotatedWeights(decoder, {}, 0.25).decoder):
        assert logits(each).dtype == np.float32
        assert decibels(logits(each), expected) > 100
    for slot in decoder.matrices:
        assert decibels(rotated(decoder).read(slot), decoder.read(slot)) < 3


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_match_finite_differences(tmp_path, family):
    decoder, random = (
        rotated(read_checkpoint(write_checkpoint(tmp_path, family))),
        np.random.default_rng(1),
    )
    weights = {role: np.float64(x) for role, x in decoder.weights_of(0).items()}
    stream, pull, nudge = random.normal(size=(3, 12, 64))

    def block(**changed):
        return Block(decoder.architecture, decoder.architecture.blocks[0], weights | changed)

    def slope(loss):
        return pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-5)

    trace = Trace()
    block().forward(stream, trace)
    found = np.vdot(block().backward(pull, trace), nudge)
    assert found == slope(lambda step: np.vdot(block().forward(stream + step * nudge), pull))
    assert len(trace.gradients) == 7
    for role, gradient in trace.gradients.items():
        error = random.normal(size=weights[role].shape)

        def loss(step, role=role, error=error):
            return np.vdot(block(**{role: weights[role] + step * error}).forward(stream), pull)

        assert np.vdot(gradient, trace.inputs[role] @ error.T) == slope(loss)


def test_a_reply_through_the_cache_is_that_of_whole_runs(tmp_path):
    decoder = read_checkpoint(write_checkpoint(tmp_path, "mistral"))
    tokens = list(TOKENS[:6])
    for _ in range(8):
        tokens.append(int(logits(decoder, tokens)[-1].argmax()))
    assert greedy_reply(decoder, tokens[:6], (), 8) == tokens[6:]
    stop = tokens[-1]
    assert greedy_reply(decoder, tokens[:6], [stop], 8) == tokens[6 : tokens.index(stop, 6)]
