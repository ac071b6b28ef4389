"""Reading a Hugging Face folder, and refusing one that would give a wrong model."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

from quantkit.decoders.checkpoint import checkpoint_files, is_checkpoint, read_checkpoint
from quantkit.decoders.decoder import HEAD, TABLE, Slot
from quantkit.errors import QuantkitError
from tests.decoders.checkpoints import WINDOW, write_checkpoint, write_tensors

INDEX = "model.safetensors.index.json"
QUERY = "model.layers.1.self_attn.q_proj.weight"
FULL, SLIDING = "full_attention", "sliding_attention"
LINEAR = {"rope_type": "linear", "factor": 4.0}


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config.keys() - without}))
    return folder


def edit_tensors(folder, edit):
    write_tensors(folder, edit(load_file(folder / "model.safetensors")))
    return folder


def refusal(folder):
    with pytest.raises(QuantkitError) as caught:
        read_checkpoint(folder)
    assert str(folder) in str(caught.value)
    return str(caught.value)


def assert_same(a, b):
    assert (a.architecture, a.shapes) == (b.architecture, b.shapes)
    for slot in a.shapes:
        np.testing.assert_array_equal(a.read(slot), b.read(slot), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_shards_of_any_float_type_are_read_as_float32(tmp_path, dtype):
    whole = write_checkpoint(tmp_path / "whole", dtype=dtype)
    decoder = read_checkpoint(write_checkpoint(tmp_path / "shards", dtype=dtype, shards=3))
    assert_same(decoder, read_checkpoint(whole))
    stored = load_file(whole / "model.safetensors")[QUERY].astype(np.float32)
    np.testing.assert_array_equal(decoder.read(Slot(1, "query")), stored, strict=True)
    assert len(checkpoint_files(tmp_path / "shards")) == 5


def test_a_checkpoint_is_told_from_other_models(tmp_path):
    assert not is_checkpoint(tmp_path)
    assert is_checkpoint(write_checkpoint(tmp_path))
    assert not is_checkpoint(tmp_path / "config.json")
    (tmp_path / "model.safetensors").rename(tmp_path / "model.weights.h5")
    assert not is_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        (
            "llama",
            {"rope_scaling": {"type": "linear", "factor": 4}},
            {"rope_parameters": LINEAR | {"rope_theta": 1000}},
        ),
        ("qwen2", {}, {"layer_types": [FULL, SLIDING], "rope_parameters": {"rope_theta": 1000}}),
        (
            "gemma3",
            {"rope_scaling": LINEAR},
            {
                "layer_types": [SLIDING, FULL],
                "rope_parameters": {
                    FULL: LINEAR | {"rope_theta": 1000},
                    SLIDING: {"rope_type": "default", "rope_theta": 100},
                },
            },
        ),
    ],
)
def test_old_and_new_settings_mean_the_same(tmp_path, family, old, new):
    expected = read_checkpoint(write_checkpoint(tmp_path, family, **old)).architecture
    dropped = {"rope_theta", "rope_local_base_freq", "sliding_window_pattern", "max_window_layers"}
    edit_config(tmp_path, without=dropped | old.keys(), **new)
    assert read_checkpoint(tmp_path).architecture == expected


@pytest.mark.parametrize(
    ("family", "config", "windows"),
    [
        ("llama", {"sliding_window": WINDOW}, [None, None]),
        ("mistral", {}, [WINDOW, WINDOW]),
        ("mistral", {"layer_types": [SLIDING, FULL]}, [WINDOW, None]),
        ("qwen2", {"use_sliding_window": False}, [None, None]),
        ("qwen2", {"max_window_layers": 0}, [WINDOW, WINDOW]),
        ("gemma3", {"sliding_window_pattern": 1}, [None, None]),
    ],
)
def test_which_blocks_slide(tmp_path, family, config, windows):
    blocks = read_checkpoint(write_checkpoint(tmp_path, family, **config)).architecture.blocks
    assert [block.window for block in blocks] == windows


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_is_read_from_a_multimodal_folder(tmp_path, prefix):
    folder = write_checkpoint(tmp_path / "whole", "gemma3")
    config = {
        "model_type": "gemma3",
        "text_config": json.loads((folder / "config.json").read_text()),
    }
    (folder / "config.json").write_text(json.dumps(config))
    vision = {"vision_tower.probe": np.ones(3, np.float32)}
    edit_tensors(
        folder, lambda ts: {n.replace("model.", prefix): t for n, t in ts.items()} | vision
    )
    assert_same(read_checkpoint(folder), read_checkpoint(write_checkpoint(tmp_path, "gemma3")))


@pytest.mark.parametrize(("factor", "is_tied"), [(1, True), (2, False)])
def test_a_stored_head_is_tied_only_if_it_equals_the_table(tmp_path, factor, is_tied):
    write_checkpoint(tmp_path)
    edit_tensors(
        tmp_path, lambda ts: ts | {"lm_head.weight": factor * ts["model.embed_tokens.weight"]}
    )
    assert (HEAD not in read_checkpoint(tmp_path).shapes) == is_tied


def test_a_tied_table_may_be_stored_as_the_head(tmp_path):
    table = read_checkpoint(write_checkpoint(tmp_path)).read(TABLE)
    edit_tensors(
        tmp_path, lambda ts: {n.replace("model.embed_tokens", "lm_head"): t for n, t in ts.items()}
    )
    decoder = read_checkpoint(tmp_path)
    assert HEAD not in decoder.shapes
    np.testing.assert_array_equal(decoder.read(TABLE), table)


def test_what_changes_nothing_is_passed_over(tmp_path):
    folder = write_checkpoint(tmp_path / "other", auto_map={"AutoModel": "code.Model"})
    (folder / "code.py").write_text("raise SystemExit")
    (folder / "pytorch_model.bin").write_bytes(b"junk")
    derived = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32)}
    edit_tensors(folder, lambda tensors: tensors | derived)
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same(read_checkpoint(folder), read_checkpoint(write_checkpoint(tmp_path)))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'.*llama, mistral"),
        ({"model_type": None}, "model_type is not set"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_scaling.type is 'yarn'"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_parameters.rope_type is 'dynamic'"),
        ({"rope_scaling": {"rope_type": "linear"}}, "rope_scaling.factor is not set"),
        ({"rope_scaling": "linear"}, "rope_scaling .* JSON object"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"bits": 4}}, "quantized already"),
        ({"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"model_type": "qwen2", "layer_types": [FULL]}, "each of 2 layers"),
        ({"model_type": "qwen2", "layer_types": [FULL, "linear_attention"]}, "linear_attention"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers .* to 1,024"),
        ({"head_dim": 10**9}, "head_dim .* to 4,096"),
        ({"head_dim": 15}, "head_dim .* even"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_key_value_heads": 3}, "divisor"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is nan"),
        ({"tie_word_embeddings": "no"}, "true or false"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"attention_bias": True}, "lacks the tensor layers.0.self_attn.q_proj.bias"),
        ({"num_hidden_layers": 1}, "'model.layers.1.* no place"),
        ({"vocab_size": 300}, r"shape \[288, 64\].*\[300, 64\]"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(tmp_path, changes, words):
    assert re.search(words, refusal(edit_config(write_checkpoint(tmp_path), **changes)))


@pytest.mark.parametrize(
    ("file", "damage", "words"),
    [
        ("config.json", lambda content: content[:-9], "not valid JSON"),
        ("config.json", lambda _: b"[" * 100_000, "not valid JSON"),
        ("config.json", lambda _: b"[]", "JSON object"),
        ("config.json", None, "no config.json"),
        (INDEX, None, "index of its shards"),
        (INDEX, lambda _: b"{}", "weight_map"),
        (INDEX, lambda content: content.replace(b'"model-', b'"../model-'), "'../model-0000"),
        ("model-00002-of-00002.safetensors", None, "lacks the shard 'model-00002"),
        ("model-00002-of-00002.safetensors", lambda content: content[:-1], "00002.*cut short"),
        ("model-00002-of-00002.safetensors", lambda _: b"", "00002.*cut short"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, file, damage, words):
    path = write_checkpoint(tmp_path, shards=2) / file
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    assert re.search(words, refusal(tmp_path))


def test_a_pickle_is_not_opened(tmp_path):
    (write_checkpoint(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert "pytorch_model.bin is a pickle" in refusal(tmp_path)


def test_integer_weights_are_refused(tmp_path):
    edit_tensors(write_checkpoint(tmp_path), lambda ts: ts | {QUERY: ts[QUERY].astype(np.int8)})
    assert f"{QUERY} has the type I8" in refusal(tmp_path)


def test_a_tensor_stored_twice_is_refused(tmp_path):
    twin = QUERY.removeprefix("model.")
    edit_tensors(write_checkpoint(tmp_path), lambda ts: ts | {twin: 2 * ts[QUERY]})
    assert "stored twice" in refusal(tmp_path)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_weight_that_is_not_finite_is_named_when_read(tmp_path, value):
    def spoil(tensors):
        tensors[QUERY][3, 5] = value
        return tensors

    decoder = read_checkpoint(edit_tensors(write_checkpoint(tmp_path), spoil))
    decoder.weights_of(0)
    with pytest.raises(QuantkitError, match=f"{QUERY} holds NaN or infinity"):
        decoder.weights_of(1)
