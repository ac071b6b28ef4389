"""What config.json says: the architecture, and the name and shape of each weight."""

import math
from dataclasses import dataclass
from pathlib import Path

from quantkit.decoders.checkpoint.families import FAMILIES, MULTIMODAL_FAMILIES, CheckpointFamily
from quantkit.decoders.checkpoint.rope import rope_frequencies
from quantkit.decoders.checkpoint.settings import JsonSettings
from quantkit.decoders.decoder import (
    HEAD,
    TABLE,
    Architecture,
    BlockAttention,
    GateActivation,
    Slot,
)

_MOST_BLOCKS, _LARGEST_HEAD = 1024, 4096
_LAYER_TYPES = ("full_attention", "sliding_attention")
_ACTIVATIONS: dict[str, GateActivation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_OTHER_CHECKPOINT = "Use a checkpoint that does not set it."
_QUANTIZED = "Its weights are quantized already: start from the float checkpoint."
_NOT_CAUSAL = "Use a model that writes text token by token."
# Settings that change the result unless they are null or false, and what to try.
_UNIMPLEMENTED = {
    "quantization_config": _QUANTIZED,
    "quantization": _QUANTIZED,
    "attn_logit_softcapping": _OTHER_CHECKPOINT,
    "final_logit_softcapping": _OTHER_CHECKPOINT,
    "use_bidirectional_attention": _NOT_CAUSAL,
    "rope_interleaved": _OTHER_CHECKPOINT,
}


@dataclass(frozen=True)
class CheckpointDescription:
    family: CheckpointFamily
    architecture: Architecture
    # Each weight's name, less any leading "model.", and its shape. The head is listed even if tied.
    weights: dict[Slot, tuple[str, tuple[int, ...]]]
    is_tied: bool
    # How the names begin of tensors that text does not pass through.
    other_parts: tuple[str, ...]


def describe(path: Path) -> CheckpointDescription:
    config = outer = JsonSettings.read(path)
    model_type = outer.choice("model_type", [*FAMILIES, *MULTIMODAL_FAMILIES])
    if wrapper := MULTIMODAL_FAMILIES.get(model_type):
        config, model_type = outer.table("text_config"), wrapper.text_type
    family = FAMILIES[model_type]
    _check_class(outer, (wrapper or family).model_class)
    for settings in (outer, config):
        for key, advice in _UNIMPLEMENTED.items():
            if settings.values.get(key):
                raise settings.unimplemented(key, advice)
    if config.values.get("is_causal") is False:
        raise config.unimplemented("is_causal", _NOT_CAUSAL)
    config = config.with_defaults(family.defaults)
    architecture = _architecture(config, family)
    return CheckpointDescription(
        family,
        architecture,
        _weights(config, family, architecture),
        outer.with_defaults(family.defaults).flag("tie_word_embeddings"),
        wrapper.other_parts if wrapper else (),
    )


def _check_class(config: JsonSettings, model_class: str) -> None:
    """A classifier, or a class with code of its own, may have a known `model_type`."""
    named = config.values.get("architectures") or [model_class]
    # The first Llama checkpoints spell it LLaMA.
    if str(named).lower() != str([model_class]).lower():
        raise config.unimplemented("architectures", f"Of this type, it reads {model_class}.")


def _architecture(config: JsonSettings, family: CheckpointFamily) -> Architecture:
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_size = config.count("head_dim", width // heads, most=_LARGEST_HEAD)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if head_size % 2:
        raise config.invalid("head_dim", "even")
    layer_types = _layer_types(config, family)
    attention = {
        layer_type: BlockAttention(
            rope_frequencies(config, family, layer_type, head_size),
            config.count("sliding_window") if layer_type == "sliding_attention" else None,
        )
        for layer_type in dict.fromkeys(layer_types)
    }
    scale_setting = family.attention_scale_setting
    return Architecture(
        family=family.name,
        blocks=tuple(attention[layer_type] for layer_type in layer_types),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        attention_scale=(config.number(scale_setting) if scale_setting else head_size) ** -0.5,
        epsilon=config.number("rms_norm_eps"),
        activation=_ACTIVATIONS[config.choice(family.activation_setting, _ACTIVATIONS)],
        max_context=config.count("max_position_embeddings"),
        embedding_scale=math.sqrt(width) if family.scales_embeddings else 1.0,
    )


def _layer_types(config: JsonSettings, family: CheckpointFamily) -> list[str]:
    count = config.count("num_hidden_layers", most=_MOST_BLOCKS)
    if family.slides is None or not config.has("layer_types"):
        slides = family.slides or (lambda *_: False)
        return [_LAYER_TYPES[slides(config, block)] for block in range(count)]
    listed = config.values["layer_types"]
    if not isinstance(listed, list) or len(listed) != count:
        raise config.invalid("layer_types", f"a list with an entry for each of {count} layers")
    if any(layer_type not in _LAYER_TYPES for layer_type in listed):
        raise config.unimplemented("layer_types", f"It implements {', '.join(_LAYER_TYPES)}.")
    return listed


def _weights(
    config: JsonSettings, family: CheckpointFamily, architecture: Architecture
) -> dict[Slot, tuple[str, tuple[int, ...]]]:
    width, inner = config.count("hidden_size"), config.count("intermediate_size")
    size, table = architecture.head_size, (config.count("vocab_size"), width)
    shapes = {
        "query": (architecture.heads * size, width),
        "key": (architecture.kv_heads * size, width),
        "value": (architecture.kv_heads * size, width),
        "out": (width, architecture.heads * size),
        "gate": (inner, width),
        "up": (inner, width),
        "down": (width, inner),
        "query_norm": (size,),
        "key_norm": (size,),
    }
    biased = [role for role, key in family.biases.items() if key is None or config.flag(key)]
    weights: dict[Slot, tuple[str, tuple[int, ...]]] = {TABLE: ("embed_tokens.weight", table)}
    for block in range(len(architecture.blocks)):
        for role, module in family.modules.items():
            shape = shapes.get(role, (width,))
            weights[Slot(block, role)] = f"layers.{block}.{module}.weight", shape
            if role in biased:
                weights[Slot(block, f"{role}_bias")] = f"layers.{block}.{module}.bias", shape[:1]
    weights[Slot(None, "final_norm")] = "norm.weight", (width,)
    weights[HEAD] = "lm_head.weight", table
    return weights
