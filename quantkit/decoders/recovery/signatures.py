"""Tell a decoder's file by its signatures."""

import re
import struct
from pathlib import Path

from quantkit.decoders.graph import DECODE_KEY
from quantkit.decoders.recovery.mismatch import expect
from quantkit.execution.header import read_header
from quantkit.ir import Model

_INPUTS = {"tokens", "input_pos", "mask"}
_CACHE = re.compile(r"kv_cache_[kv]_\d+")


def has_decoder_signatures(path: str | Path) -> bool:
    """Whether it is a .tflite with LiteRT-LM's `decode` and a `prefill`, float or quantized."""
    try:
        signatures = read_header(Path(path)).signatures
    except (OSError, struct.error, ValueError, TypeError, LookupError, AttributeError):
        # The importer says what is wrong with such a file.
        return False
    decode = signatures.get(DECODE_KEY)
    return (
        decode is not None
        and {"input_pos", "kv_cache_k_0", "kv_cache_v_0"} <= decode.inputs.keys()
        and "logits" in decode.outputs
        and any(key.startswith("prefill") for key in signatures)
    )


def checked_context(model: Model) -> int:
    """The length of the cache, which every signature must agree on."""
    lengths = set()
    for signature in model.signatures:
        key, inputs = signature.key, signature.input_tensors()
        others = {name for name in inputs if not _CACHE.fullmatch(name)}
        expect(others == _INPUTS, f"{key!r} takes {sorted(others)}, not {sorted(_INPUTS)}")
        is_fixed = all(tensor.shape and min(tensor.shape) > 0 for tensor in inputs.values())
        expect(is_fixed, f"{key!r} has inputs of unknown size")
        tokens = inputs["tokens"].allocated_shape
        is_one_text = len(tokens) == 2 and tokens[0] == 1 and (key != DECODE_KEY or tokens[1] == 1)
        expect(is_one_text, f"{key!r} takes tokens of shape {list(tokens)}")
        lengths.add(inputs["mask"].allocated_shape[-1])
    expect(len(lengths) == 1, f"it has caches of several lengths, {sorted(lengths)}")
    return lengths.pop()
