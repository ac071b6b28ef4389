"""Check each decoder architecture against `transformers`, which needs PyTorch.

    python calibration/architectures.py

`transformers` makes and saves a small random checkpoint. quantkit writes it as a float file, which
runs through prefill and the cache, well past any sliding window. Exits with 1 below 80 dB.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import quantkit

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.decoders.checkpoints import write_tokenizer
from tests.decoders.driving import decibels, file_logits

LEAST_DECIBELS = 80
CONTEXT, PROMPT, WINDOW = 96, 40, 16
SIZES = {
    "vocab_size": 320,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR_ROPE = {"rope_type": "linear", "factor": 8.0}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
GEMMA = {
    "head_dim": 32,
    "query_pre_attn_scalar": 24,
    "sliding_window": WINDOW,
    "sliding_window_pattern": 2,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 28,
    "patch_size": 14,
}
# Settings are spelled as in older files. `transformers` saves them in its newer way.
CASES = {
    "Llama": {"model_type": "llama"},
    "Llama, tied, biases": {
        "model_type": "llama",
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "Llama 3 rope": {"model_type": "llama", "rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE},
    "Llama, linear rope": {"model_type": "llama", "rope_scaling": LINEAR_ROPE},
    "Mistral, window": {"model_type": "mistral", "sliding_window": WINDOW, "head_dim": 32},
    "Qwen 2": {"model_type": "qwen2", "sliding_window": WINDOW, "max_window_layers": 1},
    "Qwen 2, window": {"model_type": "qwen2", **QWEN_WINDOW},
    "Qwen 3": {"model_type": "qwen3", "tie_word_embeddings": True},
    "Qwen 3, window, biases": {"model_type": "qwen3", "attention_bias": True, **QWEN_WINDOW},
    "Gemma 3, window": {"model_type": "gemma3_text", "rope_local_base_freq": 500.0, **GEMMA},
    "Gemma 3, multimodal": {
        "model_type": "gemma3",
        "text_config": SIZES | GEMMA | {"rope_scaling": LINEAR_ROPE},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
}


def save_random_checkpoint(folder: Path, settings: dict) -> None:
    """Gains and biases start as ones and zeros, which would hide a mistake in them."""
    (folder / "config.json").write_text(json.dumps(settings))
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:
                weight += 0.3 * torch.randn_like(weight)
            else:
                weight.normal_(0, weight.shape[-1] ** -0.5)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size="300KB")
    write_tokenizer(folder)


def agreement(folder: Path) -> float:
    tokens = np.random.default_rng(0).integers(0, SIZES["vocab_size"], CONTEXT)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor(tokens[None])).logits[0, PROMPT:].numpy()
    path = folder.parent / "model.tflite"
    quantkit.quantize(folder, recipe="float", context=CONTEXT).save(path)
    return decibels(file_logits(path, tokens, PROMPT), expected)


def check(settings: dict) -> list[float]:
    """With config.json as `transformers` saves it, and as it was given."""
    settings = settings if "text_config" in settings else SIZES | settings
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "checkpoint")
        folder.mkdir()
        save_random_checkpoint(folder, settings)
        saved = agreement(folder)
        (folder / "config.json").write_text(json.dumps(settings))
        return [saved, agreement(folder)]


def main() -> int:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Checkpoint | Newer config.json, dB | Older config.json, dB |\n| --- | --- | --- |")
    figures = []
    for name, settings in CASES.items():
        figures += check(settings)
        print(f"| {name} | {figures[-2]:.1f} | {figures[-1]:.1f} |", flush=True)
    return int(not all(figure >= LEAST_DECIBELS for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
