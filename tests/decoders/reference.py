"""What a checkpoint computes, in float64, from its own files and with none of our code."""

import json

import ml_dtypes  # noqa: F401  It teaches numpy bfloat16.
import numpy as np
from safetensors.numpy import load_file


def reference_logits(folder, tokens):
    """A row for each token. It knows the settings that `write_checkpoint` writes."""
    config = json.loads((folder / "config.json").read_text())
    files = map(load_file, folder.glob("*.safetensors"))
    weights = {name: t.astype(np.float64) for file in files for name, t in file.items()}
    is_gemma = config["model_type"] == "gemma3_text"

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        if f"{name}.weight" not in weights:
            return x
        size = np.sqrt(np.mean(x**2, -1, keepdims=True) + config["rms_norm_eps"])
        return x / size * (weights[f"{name}.weight"] + is_gemma)

    def attention(x, name, window):
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        q, k, v = (
            linear(x, f"{name}.{letter}_proj").reshape(len(x), count, -1)
            for letter, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
        )
        frequencies = _frequencies(config, q.shape[-1], is_local=is_gemma and window)
        q, k = (_turn(norm(t, f"{name}.{n}_norm"), frequencies) for t, n in ((q, "q"), (k, "k")))
        k, v = (np.repeat(t, heads // kv_heads, axis=1) for t in (k, v))
        scores = np.einsum("thd,shd->hts", q, k)
        scores /= np.sqrt(config.get("query_pre_attn_scalar", q.shape[-1]))
        distance = np.subtract.outer(np.arange(len(x)), np.arange(len(x)))
        seen = (distance >= 0) & (distance < (window or np.inf))
        shares = np.exp(scores - scores.max(-1, keepdims=True)) * seen
        read = np.einsum("hts,shd->thd", shares / shares.sum(-1, keepdims=True), v)
        return linear(read.reshape(len(x), -1), f"{name}.o_proj")

    def mlp(x, name):
        gate = linear(x, f"{name}.gate_proj")
        inner = np.sqrt(8 / np.pi) * (gate + 0.044715 * gate**3) if is_gemma else gate
        hidden = gate * (1 + np.tanh(inner / 2)) / 2 * linear(x, f"{name}.up_proj")
        return linear(hidden, f"{name}.down_proj")

    table = weights["model.embed_tokens.weight"]
    stream = table[tokens] * (np.sqrt(table.shape[1]) if is_gemma else 1)
    for block in range(config["num_hidden_layers"]):
        at = f"model.layers.{block}"
        x = norm(stream, f"{at}.input_layernorm")
        x = attention(x, f"{at}.self_attn", _window(config, block))
        if is_gemma:
            stream += norm(x, f"{at}.post_attention_layernorm")
            x = mlp(norm(stream, f"{at}.pre_feedforward_layernorm"), f"{at}.mlp")
            stream += norm(x, f"{at}.post_feedforward_layernorm")
        else:
            stream += x
            stream += mlp(norm(stream, f"{at}.post_attention_layernorm"), f"{at}.mlp")
    return norm(stream, "model.norm") @ weights.get("lm_head.weight", table).T


def _window(config, block):
    match config["model_type"]:
        case "gemma3_text":
            slides = (block + 1) % config["sliding_window_pattern"]
        case "qwen2" | "qwen3":
            slides = config.get("use_sliding_window") and block >= config["max_window_layers"]
        case kind:
            slides = kind == "mistral"
    return config["sliding_window"] if slides else None


def _frequencies(config, size, is_local):
    base = config["rope_local_base_freq" if is_local else "rope_theta"]
    scaling = None if is_local else config.get("rope_scaling")
    frequencies = [base ** (-i / size) for i in range(0, size, 2)]
    return np.array([_scaled(f, scaling) if scaling else f for f in frequencies])


def _scaled(frequency, scaling):
    slow = frequency / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return slow
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    wavelength, trained = 2 * np.pi / frequency, scaling["original_max_position_embeddings"]
    if wavelength < trained / high:
        return frequency
    if wavelength > trained / low:
        return slow
    return slow + (frequency - slow) * (trained / wavelength - low) / (high - low)


def _turn(x, frequencies):
    real, imaginary = np.split(x, 2, axis=-1)
    angles = np.arange(len(x))[:, None, None] * frequencies
    turned = (real + 1j * imaginary) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], axis=-1)
