"""TFLite Micro's reference kernels in this process. They abort on much, so use `Program`."""

import re
from pathlib import Path
from typing import Any

from tflite_micro.python.tflite_micro import runtime

from quantkit.execution.failure import RuntimeFailure
from quantkit.execution.runtimes.session import Session
from quantkit.execution.runtimes.stderr import captured_stderr
from quantkit.ir import Array

# More than any microcontroller has. Pages that the model does not touch cost nothing.
_AMPLE_ARENA = 256 << 20


def open_session(path: Path, threads: int, libraries: object, arena: int | None) -> Session:
    return MicroSession(path, arena)


class MicroSession(Session):
    def __init__(self, source: Path | bytes, arena_bytes: int | None = None) -> None:
        self._arena_bytes = arena_bytes or _AMPLE_ARENA
        super().__init__(source)

    def _load(self) -> None:
        if self.header.has_appended_constants or self.header.has_separate_constants:
            # It would load such a file without complaint, and compute garbage.
            raise RuntimeFailure(
                "TFLite Micro reads only inline constants. Use --constants inline."
            )
        content = self.source if isinstance(self.source, bytes) else self.source.read_bytes()
        self._interpreter: Any = runtime.Interpreter.from_bytes(content, None, self._arena_bytes)

    def _invoke(self, signature: str, feed: dict[str, Array]) -> dict[str, Array]:
        header, ports = self.header, self.header.ports(signature)
        if header.subgraphs[signature] != 0:
            raise RuntimeFailure(
                f"TFLite Micro runs only a file's first signature, which is not {signature!r}. "
                "Choose it with --signature."
            )
        for name, value in feed.items():
            self._interpreter.set_input(value, header.main_inputs.index(ports.inputs[name].index))
        self._interpreter.invoke()
        return {
            name: self._interpreter.get_output(header.main_outputs.index(port.index))
            for name, port in ports.outputs.items()
        }

    def arena_in_use(self) -> int:
        """What the allocator holds now. Loading may have needed more for a moment."""
        printed = captured_stderr(self._interpreter.print_allocations)
        total = re.search(r"Arena allocation total (\d+) bytes", printed)
        if total is None:
            raise RuntimeFailure("This version of TFLite Micro does not report its arena's size.")
        return int(total[1])
