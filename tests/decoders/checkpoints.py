"""Tiny seeded checkpoints, laid out as Hugging Face's are."""

import json
from pathlib import Path

import ml_dtypes  # noqa: F401  It teaches numpy bfloat16.
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WINDOW = 8
START, STOP, TURN = "<s>", "</s>", "<turn>"
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<turn>' + message['role'] + '\\n' + message['content'] + '</s>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<turn>assistant\\n' }}{% endif %}"
)
_SHARED = {
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
FAMILIES = {
    "llama": {"model_type": "llama"},
    "mistral": {"model_type": "mistral", "sliding_window": WINDOW, "tie_word_embeddings": False},
    "qwen2": {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "max_window_layers": 1,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 32},
    "gemma3": {
        "model_type": "gemma3_text",
        "head_dim": 32,
        "num_key_value_heads": 1,
        "query_pre_attn_scalar": 24,
        "sliding_window": WINDOW,
        "sliding_window_pattern": 2,
        "rope_local_base_freq": 100.0,
    },
}


def write_checkpoint(folder, family="llama", seed=0, *, dtype="float32", shards=1, **config):
    """`config` adds to config.json. Its tokenizer has a token for each byte, and a few merges."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = _SHARED | FAMILIES[family] | config
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    tensors = {name: t.astype(dtype) for name, t in random_tensors(config, seed).items()}
    write_tensors(folder, tensors, shards)
    write_tokenizer(folder)
    return folder


def random_tensors(config, seed):
    random, kind = np.random.default_rng(seed), config["model_type"]
    width, inner = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim") or width // config["num_attention_heads"]
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    tensors = {}

    def normal(deviation, *shape):
        return np.float32(deviation) * random.standard_normal(shape, np.float32)

    def matrix(name, rows, columns, biased=False):
        tensors[f"{name}.weight"] = normal(columns**-0.5, rows, columns)
        if biased:
            tensors[f"{name}.bias"] = normal(0.3, rows)

    def norm(name, length):
        tensors[f"{name}.weight"] = normal(0.2, length) + np.float32(kind != "gemma3_text")

    matrix("model.embed_tokens", config["vocab_size"], width)
    for block in range(config["num_hidden_layers"]):
        at = f"model.layers.{block}"
        for name, rows in ("q", queries), ("k", keys), ("v", keys):
            biased = kind == "qwen2" or config.get("attention_bias")
            matrix(f"{at}.self_attn.{name}_proj", rows, width, biased)
        matrix(f"{at}.self_attn.o_proj", width, queries, config.get("attention_bias"))
        for name, *shape in ("gate", inner, width), ("up", inner, width), ("down", width, inner):
            matrix(f"{at}.mlp.{name}_proj", *shape, config.get("mlp_bias"))
        norm(f"{at}.input_layernorm", width)
        norm(f"{at}.post_attention_layernorm", width)
        if kind in ("qwen3", "gemma3_text"):
            norm(f"{at}.self_attn.q_norm", size)
            norm(f"{at}.self_attn.k_norm", size)
        if kind == "gemma3_text":
            norm(f"{at}.pre_feedforward_layernorm", width)
            norm(f"{at}.post_feedforward_layernorm", width)
    norm("model.norm", width)
    if not config["tie_word_embeddings"]:
        matrix("lm_head", config["vocab_size"], width)
    return tensors


def write_tensors(folder, tensors, shards=1):
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return
    files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
    places = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file({name: t for name, t in tensors.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def write_tokenizer(folder):
    merges = [("t", "h"), ("th", "e"), ("i", "n"), ("a", "n"), ("e", "r"), ("Ġ", "the")]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [START, STOP, TURN, *alphabet, *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([START, STOP, TURN])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": START, "eos_token": STOP, "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
