"""Answers a `GuestProgram`. It needs only numpy and a runtime, of any age, and Python 3.8.

Arrays travel as .npy bytes, since a pickle from numpy 2 does not open in numpy 1.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
import threading
import time
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import connection
from typing import Any

_MODULES = {"litert": "ai_edge_litert", "tflite": "tflite_runtime"}


def packed(arrays: dict[Any, Any]) -> dict[Any, bytes]:
    import numpy as np

    found = {}
    for key, array in arrays.items():
        buffer = io.BytesIO()
        np.save(buffer, array.astype(bytes) if array.dtype.kind == "O" else array)
        found[key] = buffer.getvalue()
    return found


def unpacked(contents: dict[Any, bytes]) -> dict[Any, Any]:
    import numpy as np

    return {key: np.load(io.BytesIO(content)) for key, content in contents.items()}


class _Guest:
    def greet(self) -> tuple[str, str] | None:
        """The runtime's family and version, or None if there is none."""
        for family, name in _MODULES.items():
            if find_spec(name):
                self._module = import_module(f"{name}.interpreter")
                return family, import_module(name).__version__
        return None

    def load(self, path: str, xnnpack: bool) -> None:
        kinds = self._module.OpResolverType
        kind = kinds.AUTO if xnnpack else kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self._interpreter: Any = None
        # LiteRT 1.1.0 fails on `num_threads`.
        self._interpreter = self._module.Interpreter(path, experimental_op_resolver_type=kind)
        # The size that stands in for an unknown one may be too small to prepare.
        if all(-1 not in port["shape_signature"] for port in self._interpreter.get_input_details()):
            self._interpreter.allocate_tensors()

    def run_signature(self, key: str, feed: dict[str, bytes]) -> dict[str, bytes]:
        return packed(self._interpreter.get_signature_runner(key)(**unpacked(feed)))

    def run_main(self, feed: dict[int, bytes]) -> dict[int, bytes]:
        """By the indices of tensors."""
        import numpy as np

        interpreter, values = self._interpreter, unpacked(feed)
        for port in interpreter.get_input_details():
            if tuple(port["shape"]) != values[port["index"]].shape:
                interpreter.resize_tensor_input(port["index"], values[port["index"]].shape)
        interpreter.allocate_tensors()
        for index, value in values.items():
            interpreter.set_tensor(index, value)
        interpreter.invoke()

        def read(port: dict[str, Any]) -> Any:
            if 0 in port["shape"]:
                return np.zeros(port["shape"], port["dtype"])
            return np.asarray(interpreter.get_tensor(port["index"]))

        return packed({int(port["index"]): read(port) for port in interpreter.get_output_details()})


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _serve(channel: Any) -> None:
    guest = _Guest()
    while True:
        method, arguments = channel.recv()
        try:
            reply = "result", getattr(guest, method)(*arguments)
        except Exception as error:
            reply = "failed", str(error) or type(error).__name__
        channel.send(reply)


if __name__ == "__main__":
    if sys.platform == "win32":
        _open = connection.PipeConnection
    else:
        import resource

        # A crash is an expected answer here, and should leave no core file.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _open = connection.Connection
    threading.Thread(target=_die_with, args=[os.getppid()], daemon=True).start()
    with contextlib.suppress(EOFError, OSError):
        _serve(_open(int(sys.argv[1])))
    os._exit(0)
