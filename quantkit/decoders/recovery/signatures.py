"""Tell a decoder's file by its signatures, without reading its graphs."""

import struct
from pathlib import Path

from quantkit.execution.header import read_header

DECODE = "decode"
_INPUTS = {"tokens", "input_pos", "kv_cache_k_0", "kv_cache_v_0"}


def has_decoder_signatures(path: str | Path) -> bool:
    """Whether it is a .tflite with LiteRT-LM's `decode` and a `prefill`, float or quantized."""
    try:
        signatures = read_header(Path(path)).signatures
    except (OSError, struct.error, ValueError, TypeError, LookupError, AttributeError):
        # The importer says what is wrong with such a file.
        return False
    decode = signatures.get(DECODE)
    return (
        decode is not None
        and decode.inputs.keys() >= _INPUTS
        and "logits" in decode.outputs
        and any(key.startswith("prefill") for key in signatures)
    )
