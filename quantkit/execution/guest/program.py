"""A `Program` whose worker is another Python."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.execution.failure import one_line
from quantkit.execution.guest import script
from quantkit.execution.header import read_header
from quantkit.execution.program import Program
from quantkit.execution.runtimes import Runtime
from quantkit.execution.worker import Worker
from quantkit.exporter.releases.history import Release, release_of
from quantkit.ir import Array

_PACKAGES = {"litert": "ai-edge-litert", "tflite": "tflite-runtime"}
_GREETING_S = 60


@dataclass(frozen=True)
class Guest:
    """A Python that has a runtime."""

    # Links are not followed: a virtual environment's Python is one.
    python: str
    family: str
    version: str

    def __str__(self) -> str:
        return f"{_PACKAGES[self.family]} {self.version}"

    @property
    def release(self) -> Release | None:
        """None if it is older than any that is known."""
        return release_of(self.family, self.version)

    @classmethod
    def at(cls, given: object) -> "Guest":
        if not isinstance(given, str | os.PathLike) or not (found := shutil.which(given)):
            raise QuantkitError(
                f"--runtime-python {given} is not a program. Give the path of a Python, such as "
                "ENV/bin/python."
            )
        python = str(Path(found).absolute())
        worker, greeting = _greeted(python)
        worker.stop()
        return cls(python, *greeting)


def _greeted(python: str) -> tuple[Worker, tuple[str, str]]:
    wanted = f"It needs numpy, and {' or '.join(_PACKAGES.values())}."
    try:
        # -E: our PYTHONPATH leads to our own runtime.
        worker = Worker([python, "-E", script.__file__])
    except OSError as error:
        raise QuantkitError(f"Cannot start --runtime-python {python}: {error.strerror}.") from error
    outcome, value = worker.call("greet", (), _GREETING_S)
    if outcome == "result" and value:
        return worker, (value[0], one_line(value[1]))
    cause = one_line(value if outcome == "failed" else f"{value} {worker.last_words()}")
    worker.stop()
    if outcome == "result":
        raise QuantkitError(f"--runtime-python {python} has no runtime. {wanted}")
    raise QuantkitError(
        f"--runtime-python {python} could not import a runtime: {cause.rstrip('.')}. {wanted} "
        "tflite-runtime 2.14 works only with numpy 1."
    )


class GuestProgram(Program):
    """It loads, runs and resets. Values are converted on our side, by the file's header."""

    def __init__(self, guest: Guest, xnnpack: bool = True) -> None:
        super().__init__(Runtime("guest", str(guest)))
        self.guest, self._xnnpack = guest, xnnpack

    def _start(self) -> Worker:
        return _greeted(self.guest.python)[0]

    def _open(self, path: Path, arena: int | None, threads: int) -> None:
        self._header = read_header(path)
        self._call("load", str(path), self._xnnpack)

    def _run(self, signature: str, feed: Mapping[str, Array]) -> dict[str, Array]:
        ports = self._header.ports(signature)
        encoded = ports.encode(feed)
        if self._header.subgraphs[signature]:
            results = self._call("run_signature", signature, script.packed(encoded))
            return ports.decode(script.unpacked(results))
        # LiteRT 1.0's signature runner crashes on a scalar input.
        by_index = {ports.inputs[name].index: value for name, value in encoded.items()}
        results = script.unpacked(self._call("run_main", script.packed(by_index)))
        return ports.decode({name: results[port.index] for name, port in ports.outputs.items()})

    def zeros(self, signature: str) -> dict[str, Array]:
        return {name: port.zeros() for name, port in self._header.ports(signature).inputs.items()}

    def reset(self) -> None:
        if self._has_state and self._path:
            self._open(self._path, None, self.threads)
