"""What sessions on every runtime have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

from quantkit.execution.division import Division
from quantkit.execution.header import read_header
from quantkit.ir import Array

_TIMING_SECONDS = 0.1
_TIMING_RUNS = range(2, 50)
# Calls are timed in runs at least this long, since the clock of CPU time may be coarse.
_SHORTEST_RUN_S = 5e-4


class Session(ABC):
    """A loaded file. Quantized inputs and outputs are converted, so callers see real values."""

    def __init__(self, source: Path | bytes) -> None:
        self.source = source
        self.header = read_header(source)
        self._used = False
        self._kept: dict[str, Array] = {}
        self._load()

    @abstractmethod
    def _load(self) -> None: ...

    @abstractmethod
    def _invoke(self, signature: str, feed: dict[str, Array]) -> dict[str, Array]: ...

    def reset(self) -> None:
        """Return to the state of a freshly loaded model."""
        # Loading again is the only reset that reaches resource variables and custom ops.
        if self._used:
            self._load()
            self._used, self._kept = False, {}

    def run(self, signature: str, feed: Mapping[str, Array]) -> dict[str, Array]:
        ports = self.header.ports(signature)
        self._used = True
        return ports.decode(self._invoke(signature, ports.encode(feed)))

    def run_keeping(
        self, signature: str, feed: Mapping[str, Array]
    ) -> tuple[dict[str, Array], float]:
        """The other outputs, and the call's milliseconds of CPU time.

        An input that the feed lacks is kept here: zeros, and then the last output of its name.
        """
        ports = self.header.ports(signature).inputs
        kept = [name for name in ports if name not in feed]
        self._kept |= {name: ports[name].zeros() for name in kept if name not in self._kept}
        start = time.process_time()
        outputs = self.run(signature, {name: self._kept[name] for name in kept} | dict(feed))
        ms = (time.process_time() - start) * 1000
        self._kept |= {name: outputs.pop(name) for name in kept}
        return outputs, ms

    def division(self) -> Division | None:
        """Of the first signature's graph. None where the runtime does not say."""
        return None

    def zeros(self, signature: str) -> dict[str, Array]:
        """A feed of zeros, with unknown sizes at their defaults."""
        return {name: port.zeros() for name, port in self.header.ports(signature).inputs.items()}

    def latency_ms(self, signature: str, feed: Mapping[str, Array]) -> float:
        """The least CPU time of several calls. They advance a model's state, as any call does."""
        encoded = self.header.ports(signature).encode(feed)
        cold, self._used = int(not self._used), True
        seconds: list[float] = []
        while len(seconds) < _TIMING_RUNS.start or (
            len(seconds) < _TIMING_RUNS.stop and sum(seconds[cold:]) < _TIMING_SECONDS
        ):
            start, spent, calls = time.process_time(), 0.0, 0
            while spent < _SHORTEST_RUN_S:
                self._invoke(signature, encoded)
                spent, calls = time.process_time() - start, calls + 1
            seconds.append(spent / calls)
        return min(seconds) * 1000
