"""LiteRT in this process."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from quantkit.ir import Array


class Session:
    """A loaded file. Quantized inputs and outputs are converted, so callers see real values."""

    def __init__(self, source: Path | bytes, threads: int = 1) -> None:
        self._source, self._threads = source, threads
        self.reset()

    def reset(self) -> None:
        """Return to the state of a freshly loaded model."""
        if isinstance(self._source, bytes):
            self._interpreter = Interpreter(model_content=self._source, num_threads=self._threads)
        else:
            self._interpreter = Interpreter(str(self._source), num_threads=self._threads)
        self._runners: dict[str, tuple[Any, Any, Any]] = {}

    def run(self, signature: str, feed: Mapping[str, Array]) -> dict[str, Array]:
        if signature not in self._runners:
            call = self._interpreter.get_signature_runner(signature)
            self._runners[signature] = call, call.get_input_details(), call.get_output_details()
        call, inputs, outputs = self._runners[signature]
        results = call(**{name: _encode(x, inputs[name]) for name, x in feed.items()})
        return {name: _decode(y, outputs[name]) for name, y in results.items()}


def _encode(x: Array, detail: dict[str, Any]) -> Array:
    scale, zero_point = detail["quantization"]
    if scale and x.dtype.kind == "f":
        limits = np.iinfo(detail["dtype"])
        x = np.clip(np.rint(x / scale) + zero_point, limits.min, limits.max)
    return np.asarray(x, detail["dtype"], order="C")


def _decode(y: Array, detail: dict[str, Any]) -> Array:
    scale, zero_point = detail["quantization"]
    return (y.astype(np.float32) - zero_point) * np.float32(scale) if scale else y
