"""How each family of checkpoints differs from Llama, as `transformers` defines them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from quantkit.decoders.checkpoint.settings import JsonSettings

_LLAMA_MODULES = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
}
_HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
_ATTENTION_BIASES = dict.fromkeys(("query", "key", "value", "out"), "attention_bias")


@dataclass(frozen=True)
class CheckpointFamily:
    name: str
    # The class that config.json names, if it names one.
    model_class: str
    # For what config.json leaves out.
    defaults: Mapping[str, Any]
    # Each role in a block, to the module that holds its weight.
    modules: Mapping[str, str]
    # Each matrix that may have a bias, to the setting that says so. With None it always has one.
    biases: Mapping[str, str | None] = field(default_factory=dict)
    # Whether a block has a sliding window, where `layer_types` is not set. None if none ever has.
    slides: Callable[[JsonSettings, int], bool] | None = None
    activation_setting: str = "hidden_act"
    # The setting whose square root divides attention's scores, in place of the head's size.
    attention_scale_setting: str | None = None
    # The setting for the base of sliding blocks' frequencies, if those have their own.
    sliding_theta_setting: str | None = None
    # Added to a norm's stored weight to give its gain.
    gain_offset: float = 0.0
    # Whether embeddings are multiplied by the square root of their width.
    scales_embeddings: bool = False


def _always_slides(config: JsonSettings, block: int) -> bool:
    return config.has("sliding_window")


def _slides_when_late(config: JsonSettings, block: int) -> bool:
    has_window = config.flag("use_sliding_window") and config.has("sliding_window")
    return has_window and block >= config.count("max_window_layers", least=0)


def _slides_in_pattern(config: JsonSettings, block: int) -> bool:
    return (block + 1) % config.count("sliding_window_pattern") != 0


_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000,
}
_MISTRAL = _LLAMA | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}
_QWEN = _LLAMA | {
    "vocab_size": 151_936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GEMMA = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000,
    "rope_local_base_freq": 10_000,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
}

# By `model_type`.
FAMILIES = {
    "llama": CheckpointFamily(
        "llama",
        "LlamaForCausalLM",
        _LLAMA,
        _LLAMA_MODULES,
        biases=_ATTENTION_BIASES | dict.fromkeys(("gate", "up", "down"), "mlp_bias"),
    ),
    "mistral": CheckpointFamily(
        "mistral", "MistralForCausalLM", _MISTRAL, _LLAMA_MODULES, slides=_always_slides
    ),
    "qwen2": CheckpointFamily(
        "qwen2",
        "Qwen2ForCausalLM",
        _QWEN,
        _LLAMA_MODULES,
        biases=dict.fromkeys(("query", "key", "value")),
        slides=_slides_when_late,
    ),
    "qwen3": CheckpointFamily(
        "qwen3",
        "Qwen3ForCausalLM",
        _QWEN | {"head_dim": 128},
        _LLAMA_MODULES | _HEAD_NORMS,
        biases=_ATTENTION_BIASES,
        slides=_slides_when_late,
    ),
    "gemma3_text": CheckpointFamily(
        "gemma3",
        "Gemma3ForCausalLM",
        _GEMMA,
        {
            **_LLAMA_MODULES,
            **_HEAD_NORMS,
            "after_attention_norm": "post_attention_layernorm",
            "mlp_norm": "pre_feedforward_layernorm",
            "after_mlp_norm": "post_feedforward_layernorm",
        },
        biases=_ATTENTION_BIASES,
        slides=_slides_in_pattern,
        activation_setting="hidden_activation",
        attention_scale_setting="query_pre_attn_scalar",
        sliding_theta_setting="rope_local_base_freq",
        gain_offset=1.0,
        scales_embeddings=True,
    ),
}


@dataclass(frozen=True)
class MultimodalFamily:
    """A model with a decoder inside it, whose settings are under `text_config`."""

    model_class: str
    text_type: str
    # How the names of the other parts' tensors begin.
    other_parts: tuple[str, ...]


MULTIMODAL_FAMILIES = {
    "gemma3": MultimodalFamily(
        "Gemma3ForConditionalGeneration", "gemma3_text", ("vision_tower.", "multi_modal_projector.")
    ),
}
