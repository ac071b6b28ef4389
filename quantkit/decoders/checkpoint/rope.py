"""The frequencies of rotary position embeddings."""

from collections.abc import Callable

import numpy as np

from quantkit.decoders.checkpoint.families import CheckpointFamily
from quantkit.decoders.checkpoint.settings import JsonSettings
from quantkit.ir import Array


def _stretch_long_waves(frequencies: Array, rope: JsonSettings) -> Array:
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high <= low:
        raise rope.invalid("high_freq_factor", "above low_freq_factor")
    turns = frequencies * rope.count("original_max_position_embeddings") / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(frequencies * (kept + (1 - kept) / rope.number("factor")))


_SCALINGS: dict[str, Callable[[Array, JsonSettings], Array]] = {
    "default": lambda frequencies, _: frequencies,
    "linear": lambda frequencies, rope: frequencies / rope.number("factor"),
    "llama3": _stretch_long_waves,
}


def rope_frequencies(
    config: JsonSettings, family: CheckpointFamily, layer_type: str, head_size: int
) -> tuple[float, ...]:
    """Older files have `rope_theta` and `rope_scaling`, and newer ones `rope_parameters`."""
    rope, theta_setting = config.table("rope_parameters"), "rope_theta"
    if family.sliding_theta_setting or rope.has(layer_type):
        rope = rope.table(layer_type)
    if family.sliding_theta_setting and layer_type == "sliding_attention":
        theta_setting = family.sliding_theta_setting
    elif config.table("rope_scaling").values:
        inherited = rope.values if family.sliding_theta_setting else {}
        rope = config.table("rope_scaling").with_defaults(inherited)
    for settings in (config, rope):
        if settings.number("partial_rotary_factor", 1) != 1:
            raise settings.unimplemented("partial_rotary_factor", "It turns all of a head.")
    theta = rope.number("rope_theta") if rope.has("rope_theta") else config.number(theta_setting)
    scale = _SCALINGS[
        rope.choice("rope_type" if rope.has("rope_type") else "type", _SCALINGS, "default")
    ]
    longest = {"original_max_position_embeddings": config.count("max_position_embeddings")}
    frequencies = theta ** -(np.arange(0, head_size, 2) / head_size)
    return tuple(scale(frequencies, rope.with_defaults(longest)).tolist())
