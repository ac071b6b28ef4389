import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

from quantkit.decoders.checkpoint import read_checkpoint
from quantkit.decoders.compression import compress
from quantkit.decoders.compression.allocation import allocate
from quantkit.decoders.compression.candidates import DECODE_TIME, Candidate
from quantkit.decoders.decoder import Slot
from quantkit.decoders.forward import head_matrix, hidden_states
from quantkit.errors import QuantkitError
from quantkit.exporter import export
from quantkit.importer.tflite import read_tflite
from quantkit.precision import PRECISIONS
from tests.decoders.checkpoints import FAMILIES, write_checkpoint
from tests.decoders.driving import file_logits

# Few distinct tokens, so that inputs are correlated as they are in text.
*RUNS, UNSEEN = np.random.default_rng(0).integers(0, 24, (17, 64))


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    return read_checkpoint(write_checkpoint(tmp_path_factory.mktemp("llama")))


def compressed(decoder, recipe="dynamic-int4", runs=RUNS, effort="standard", max_size=None):
    options = {"effort": effort, "context": 64, "max_size": max_size}
    return compress(decoder, runs, precision=PRECISIONS[recipe], **options)


@pytest.fixture
def divergence(tmp_path):
    def measure(decoder, result):
        export(result.model).write(tmp_path / "file.tflite")
        found = log_softmax(file_logits(tmp_path / "file.tflite", UNSEEN, 8), -1)
        expected = log_softmax(hidden_states(decoder, [UNSEEN])[0] @ head_matrix(decoder).T, -1)[8:]
        return float((np.exp(expected) * (expected - found)).sum(-1).mean())

    return measure


def edited(decoder, **factors):
    """With the weights of these roles multiplied, in every block."""
    return replace(
        decoder, read=lambda slot: decoder.read(slot) * np.float32(factors.get(slot.role, 1))
    )


def matrix_types(result):
    nodes = read_tflite(export(result.model).to_bytes()).signature("decode").graph.nodes
    return {node.input(1).dtype for node in nodes if node.op == "FULLY_CONNECTED"}


def test_samples_bring_four_bits_closer_to_float(decoder, divergence):
    fitted, blind = compressed(decoder), compressed(decoder, runs=[])
    assert matrix_types(fitted) == {"int4", "int8", "float32"}
    assert sum(layer.bytes for layer in fitted.layers) * 8 <= 5.3 * decoder.weight_count
    assert divergence(decoder, fitted) < 0.6 * divergence(decoder, blind)
    assert not fitted.notes and "no samples" in blind.notes[0]


@pytest.mark.parametrize(("family", "tied"), [("qwen3", True), ("gemma3", True), ("qwen2", False)])
def test_the_estimated_harm_is_near_the_measured(tmp_path, divergence, family, tied):
    decoder = read_checkpoint(write_checkpoint(tmp_path / "c", family, tie_word_embeddings=tied))
    result = compressed(decoder)
    assert 0.4 < sum(layer.harm for layer in result.layers) / divergence(decoder, result) < 2.5


@pytest.mark.parametrize("runs", [RUNS, []], ids=["samples", "none"])
def test_outlier_channels_cost_eight_bits_little(decoder, divergence, runs):
    spikes = np.where(np.arange(64) % 16, 1, 300)
    readers = dict.fromkeys(("query", "key", "value", "gate", "up"), 1 / spikes)
    spiky = edited(decoder, attention_norm=spikes, mlp_norm=spikes, **readers)
    result = compressed(spiky, "dynamic-int8", runs)
    assert matrix_types(result) == {"int8", "float32"}
    assert divergence(spiky, result) < 3 * divergence(decoder, compressed(decoder, "dynamic-int8"))


def test_bytes_go_to_the_matrices_that_matter(decoder):
    formats = {x.name: x.format for x in compressed(edited(decoder, down=1e-3)).layers}
    assert {formats[f"blocks/1/{role}"] for role in ("gate", "up", "down")} == {"int4"}
    assert formats["blocks/0/value"] != "int4"


def test_a_size_limit_is_met_and_used(decoder, divergence):
    whole = export(compressed(decoder, "dynamic-int8").model).size
    limits = [int(whole * share) for share in (0.75, 0.9, 1.0)]
    results = [compressed(decoder, "dynamic-int8", max_size=limit) for limit in limits]
    for limit, result in zip(limits, results, strict=True):
        assert 0.96 * limit < export(result.model).size <= limit
    errors = [divergence(decoder, result) for result in results]
    assert errors[0] > errors[1] > errors[2]
    assert {layer.format for layer in results[2].layers} == {"int8"}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_size_out_of_reach_is_refused_with_one_that_is_met(tmp_path, family):
    decoder = read_checkpoint(write_checkpoint(tmp_path, family))
    with pytest.raises(QuantkitError, match="--max-size 1,000 is too small") as refusal:
        compressed(decoder, max_size=1000)
    least = int(str(refusal.value).split("needs ")[1].split()[0].replace(",", ""))
    result = compressed(decoder, effort="fast", max_size=least)
    assert 0.97 * least < export(result.model).size <= least
    assert {layer.format for layer in result.layers} <= {"int4", "int4 in blocks of 32"}


@pytest.mark.parametrize("runs", [RUNS[:1], [np.full(64, 7)] * 8], ids=["short", "one word"])
def test_scant_samples_are_left_out(decoder, runs):
    scant, blind = (compressed(decoder, runs=given) for given in (runs, []))
    assert export(scant.model).to_bytes() == export(blind.model).to_bytes()
    assert "too few" in scant.notes[0]


def test_a_dead_block_and_odd_widths_are_stored(tmp_path, divergence):
    odd = read_checkpoint(write_checkpoint(tmp_path / "c", hidden_size=48, intermediate_size=75))
    dead = edited(odd, out=0)
    result = compressed(dead)
    assert {x.format for x in result.layers if x.name.endswith("down")} == {"int8"}
    assert divergence(dead, result) < 0.05


def test_the_same_inputs_give_the_same_bytes(decoder):
    first, second = (export(compressed(decoder).model).to_bytes() for _ in range(2))
    assert first == second


@pytest.mark.parametrize("seed", range(5))
def test_allocation_is_the_best_that_fits(seed):
    random, options = np.random.default_rng(seed), {}
    for block in range(5):
        shape, harm = (int(random.integers(1, 9)) * 4, 256), random.lognormal()
        shares = zip(DECODE_TIME, (1, 0.7, 0.01), strict=True)
        options[Slot(block, "up")] = [Candidate(f, shape, harm * x, (), Path()) for f, x in shares]
    size = int(1.4 * sum(row[0].size for row in options.values()))
    fitting = (c for c in itertools.product(*options.values()) if sum(x.size for x in c) <= size)
    best = min(sum(x.harm for x in choice) for choice in fitting)
    assert sum(x.harm for x in allocate(options, size, options).values()) == pytest.approx(best)

    quick = allocate(options, size, options, most_time=0.6).values()
    times, counts = zip(*((DECODE_TIME[x.format], x.shape[0]) for x in quick), strict=True)
    assert np.average(times, weights=counts) <= 0.6
