"""A decoder's graphs, run on the interpreter through prefill and the cache."""

from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from quantkit.decoders.checkpoint import read_checkpoint
from quantkit.decoders.decoder import HEAD, TABLE, Slot
from quantkit.decoders.graph import build_model
from quantkit.exporter import export
from quantkit.ir import Quantization, Tensor, check
from quantkit.numerics import block_scale
from tests.decoders.checkpoints import FAMILIES, WINDOW, write_checkpoint
from tests.decoders.driving import decibels, file_logits
from tests.decoders.reference import reference_logits

CONTEXT = 48
TOKENS = np.random.default_rng(0).integers(0, 288, CONTEXT)
# A whole prefill and part of another, which end past the sliding window.
PROMPT = 2 * WINDOW + 1
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
INTEGER_FORMATS = [(8, 0), (4, 0), (4, 32), (4, 64)]


def arrays_of(decoder):
    return {slot: decoder.read(slot) for slot in decoder.shapes}


def as_floats(arrays):
    return {slot: Tensor.constant("weight", values) for slot, values in arrays.items()}


def as_integers(matrix, bits, block):
    runs = matrix.reshape(len(matrix), -1, block or matrix.shape[1])
    scale = np.abs(runs).max(-1) / np.float32(2 ** (bits - 1) - 1)
    scale = block_scale(scale) if block else scale
    integers = np.rint(runs / scale[..., None]).astype(np.int8).reshape(matrix.shape)
    stored = scale.astype(np.float16) if block else scale[:, 0]
    quantization = Quantization(stored, np.zeros(1, np.int64), block_size=block)
    return Tensor("weight", f"int{bits}", matrix.shape, integers, quantization)


def quantized(arrays, bits, block):
    matrices = {slot: as_integers(x, bits, block) for slot, x in arrays.items() if x.ndim == 2}
    return as_floats(arrays) | matrices


def save(folder, architecture, weights, context=CONTEXT):
    model = build_model(architecture, weights, context)
    check(model, "building")
    export(model).save(folder / "model.tflite")
    return folder / "model.tflite"


def logits(folder, architecture, weights):
    return file_logits(save(folder, architecture, weights), TOKENS, PROMPT)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        *((family, {}) for family in FAMILIES),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
        ("llama", {"rope_scaling": LLAMA3, "dtype": "bfloat16", "shards": 3}),
        ("llama", {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}),
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 8}, "dtype": "float16"}),
        ("mistral", {"sliding_window": 1}),
        ("mistral", {"sliding_window": CONTEXT - 1}),
        ("mistral", {"sliding_window": None}),
    ],
)
def test_a_float_file_matches_the_reference(tmp_path, family, config):
    decoder = read_checkpoint(write_checkpoint(tmp_path, family, **config))
    found = logits(tmp_path, decoder.architecture, as_floats(arrays_of(decoder)))
    assert decibels(found, reference_logits(tmp_path, TOKENS)[PROMPT:]) > 100


def test_late_positions_turn_accurately(tmp_path):
    decoder = read_checkpoint(write_checkpoint(tmp_path, "gemma3"))
    path = save(tmp_path, decoder.architecture, as_floats(arrays_of(decoder)), context=768)
    tokens = np.resize(TOKENS, 650)
    assert decibels(file_logits(path, tokens, 640), reference_logits(tmp_path, tokens)[640:]) > 90


@pytest.mark.parametrize(("context", "length"), [(2, 2), (48, 12), (512, 128), (1024, 128)])
def test_the_signatures_are_those_of_litert_lm(tmp_path, context, length):
    decoder = read_checkpoint(write_checkpoint(tmp_path))
    path = save(tmp_path, decoder.architecture, as_floats(arrays_of(decoder)), context)
    interpreter = Interpreter(str(path))
    assert set(interpreter.get_signature_list()) == {"decode", f"prefill_{length}"}

    def ports(details):
        return {name: (d["dtype"], *d["shape"]) for name, d in details.items()}

    caches = {f"kv_cache_k_{n}": (np.float32, 1, 2, context, 16) for n in (0, 1)}
    caches |= {f"kv_cache_v_{n}": (np.float32, 1, 2, 16, context) for n in (0, 1)}
    for key, count, more in (
        ("decode", 1, {"logits": (np.float32, 1, 1, 288)}),
        (f"prefill_{length}", length, {}),
    ):
        runner = interpreter.get_signature_runner(key)
        assert ports(runner.get_output_details()) == caches | more
        assert ports(runner.get_input_details()) == caches | {
            "tokens": (np.int32, 1, count),
            "input_pos": (np.int32, count),
            "mask": (np.float32, 1, 1, count, context),
        }


@pytest.mark.parametrize("family", ["qwen2", "mistral"])
@pytest.mark.parametrize(("bits", "block"), INTEGER_FORMATS)
def test_integer_weights_compute_what_they_stand_for(tmp_path, family, bits, block):
    decoder = read_checkpoint(write_checkpoint(tmp_path, family))
    weights = quantized(arrays_of(decoder), bits, block)
    real = {
        s: t.quantization.real(t.data) if t.quantization else t.data for s, t in weights.items()
    }
    expected = logits(tmp_path, decoder.architecture, as_floats(real))
    # All that is left is the rounding of activations to 8 bits.
    assert 30 < decibels(logits(tmp_path, decoder.architecture, weights), expected) < 60


def test_float16_weights_compute_what_they_stand_for(tmp_path):
    decoder = read_checkpoint(write_checkpoint(tmp_path, "qwen2", dtype="float16"))
    halves = {slot: x.astype(np.float16) for slot, x in arrays_of(decoder).items()}
    found = logits(tmp_path, decoder.architecture, as_floats(halves))
    assert decibels(found, reference_logits(tmp_path, TOKENS)[PROMPT:]) > 100
    assert (tmp_path / "model.tflite").stat().st_size < 2.5 * decoder.weight_count


@pytest.mark.parametrize(("bits", "block"), INTEGER_FORMATS)
def test_each_weight_is_stored_once(tmp_path, bits, block):
    decoder = read_checkpoint(write_checkpoint(tmp_path))
    weights = quantized(arrays_of(decoder), bits, block)
    hollow = {s: replace(t, data=None) if t.quantization else t for s, t in weights.items()}
    full, empty = (
        export(build_model(decoder.architecture, w, CONTEXT)).size for w in (weights, hollow)
    )
    stored = sum(t.data.size for t in weights.values() if t.quantization) * bits // 8
    assert stored <= full - empty < stored + 2048


def mixed(arrays, blocks):
    """Other weights for the same function, with every mixer, and with no gain on `mlp_norm`."""
    random, arrays = np.random.default_rng(1), dict(arrays)
    arrays[HEAD] = arrays[TABLE]

    def mix(block, role, size, readers):
        mixer = np.linalg.qr(random.standard_normal((size, size)))[0].astype(np.float32)
        arrays[Slot(block, role)] = mixer
        for slot in (Slot(block, reader) for reader in readers):
            arrays[slot] = (arrays[slot].reshape(-1, size) @ mixer.T).reshape(arrays[slot].shape)

    for block in range(blocks):
        gain = arrays.pop(Slot(block, "mlp_norm"))
        for slot in Slot(block, "gate"), Slot(block, "up"):
            arrays[slot] = arrays[slot] * gain
        mix(block, "attention_mixer", 32, ("query", "key", "value"))
        mix(block, "mlp_mixer", 64, ("gate", "up"))
        mix(block, "down_mixer", 32, ("down",))
    mix(None, "head_mixer", 64, ("head",))
    mix(None, "table_mixer", 64, ("table",))
    arrays[Slot(None, "table_mixer")] = arrays[Slot(None, "table_mixer")].T
    return arrays


@pytest.mark.parametrize(
    ("store", "least"),
    [
        (lambda x: Tensor.constant("mixer", x), 100),
        (lambda x: Tensor.constant("mixer", x.astype(np.float16)), 50),
        (lambda x: as_integers(x, 8, 0), 25),
    ],
)
def test_mixers_are_applied_where_their_slots_say(tmp_path, store, least):
    decoder = read_checkpoint(write_checkpoint(tmp_path, "gemma3"))
    arrays = mixed(arrays_of(decoder), blocks=2)
    mixers = {slot: store(x) for slot, x in arrays.items() if slot.role.endswith("mixer")}
    found = logits(tmp_path, decoder.architecture, as_floats(arrays) | mixers)
    assert decibels(found, reference_logits(tmp_path, TOKENS)[PROMPT:]) > least


def test_prefill_computes_only_what_a_cache_needs(tmp_path):
    decoder = read_checkpoint(write_checkpoint(tmp_path, "gemma3"))
    model = build_model(decoder.architecture, as_floats(arrays_of(decoder)), CONTEXT)
    nodes = model.signature("prefill_12").graph.nodes
    assert sum(node.op == "FULLY_CONNECTED" for node in nodes) == 7 + 2
    assert all(output.uses for node in model.nodes() for output in node.outputs)


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize(("bits", "block"), [(8, 0), (4, 32)])
def test_only_the_cache_updates_split_xnnpacks_work(tmp_path, family, bits, block):
    decoder = read_checkpoint(write_checkpoint(tmp_path, family))
    arrays = mixed(arrays_of(decoder), blocks=2)
    model = build_model(decoder.architecture, quantized(arrays, bits, block), CONTEXT)
    decode = replace(model, signatures=[model.signature("decode")])
    interpreter = Interpreter(model_content=export(decode).to_bytes())
    interpreter.allocate_tensors()
    pieces = sum(op["op_name"] == "DELEGATE" for op in interpreter._get_ops_details())
    # The lookup ends one piece too.
    assert 1 <= pieces <= 2 + 2
