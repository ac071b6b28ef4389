"""Run a file on LiteRT, as an app would."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def runner(content: bytes, key: str | None = None):
    return Interpreter(model_content=content).get_signature_runner(key)


def real_outputs(content: bytes, key: str | None = None, **feed) -> dict[str, np.ndarray]:
    """By name, with integer outputs as the real numbers that they stand for."""
    call = runner(content, key)
    found = call(**feed)
    for name, details in call.get_output_details().items():
        scale, zero_point = details["quantization"]
        if scale:
            found[name] = (found[name].astype(np.float32) - zero_point) * scale
    return found


def sqnr(expected, found) -> float:
    assert expected.shape == found.shape
    return 10 * np.log10(np.sum(expected**2) / max(np.sum((expected - found) ** 2), 1e-30))
