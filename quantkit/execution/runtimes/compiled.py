"""LiteRT's CompiledModel: it alone loads constants from a separate file, or uses the GPU."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.options import CpuOptions, Options

from quantkit.execution.runtimes.session import Session
from quantkit.ir import Array


class CompiledSession(Session):
    def __init__(self, source: Path, threads: int = 1) -> None:
        self._threads = threads
        super().__init__(source)

    def _options(self) -> Any:
        return Options(cpu_options=CpuOptions(num_threads=self._threads))

    def _load(self) -> None:
        self._model: Any = None
        # As text, LiteRT takes only a name that is valid UTF-8.
        self._model = CompiledModel.from_file(os.fsencode(self.source), options=self._options())
        self._shapes = {
            (key, name): port.shape
            for key, ports in self.header.signatures.items()
            for name, port in ports.inputs.items()
        }

    def _invoke(self, signature: str, feed: dict[str, Array]) -> dict[str, Array]:
        model, ports = self._model, self.header.ports(signature)
        # LiteRT makes up a key for a file that has no signatures.
        key = (
            signature if self.header.declares_signatures else next(iter(model.get_signature_list()))
        )
        for name, value in feed.items():
            if self._shapes[signature, name] != value.shape:
                model.resize_input_tensor_by_name(key, name, value.shape)
                self._shapes[signature, name] = value.shape
        inputs = {name: model.create_input_buffer_by_name(key, name) for name in feed}
        for name, value in feed.items():
            # As bytes, because the Python buffers have no int16.
            inputs[name].write(value.reshape(-1).view(np.uint8))
        outputs = {n: model.create_output_buffer_by_name(key, n) for n in ports.outputs}
        model.run_by_name(key, inputs, outputs)
        results = {}
        for name, buffer in outputs.items():
            shape, dtype = buffer.get_tensor_details()["shape"], ports.outputs[name].dtype
            raw = buffer.read(math.prod(shape) * dtype.itemsize, np.uint8)
            results[name] = raw.view(dtype).reshape(shape)
        return results
