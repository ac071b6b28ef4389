"""The process behind `Isolated`. It answers calls from its standard input, one at a time."""

import ctypes
import os
import resource
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.runtime import channel
from quantkit.runtime.base import BaseSession
from quantkit.runtime.header import read_header

_PR_SET_PDEATHSIG = 1


class _Host:
    """Holds one session. Calls that it lacks go to the session."""

    def __init__(self) -> None:
        self._session: BaseSession | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def load(self, path: Path, threads: int, libraries: tuple[Path, ...]) -> None:
        self._unload()
        # Each runtime is imported only by a child that uses it, to start sooner.
        if read_header(path).has_separate_constants:
            from quantkit.runtime.compiled import CompiledSession

            self._session = CompiledSession(path, threads)
        else:
            from quantkit.runtime.litert import Session

            self._session = Session(path, threads, libraries)

    def load_micro(self, path: Path, arena_bytes: int | None) -> None:
        from quantkit.runtime.micro import MicroSession

        self._unload()
        self._session = MicroSession(path, arena_bytes)

    def peak_memory(self) -> int:
        if sys.platform != "linux":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # On Linux getrusage would report the parent's peak, which survives exec.
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024

    def _unload(self) -> None:
        self._session = None
        with suppress(OSError):
            # Starts the peak afresh.
            Path("/proc/self/clear_refs").write_text("5")


def _die_with(parent: int, from_main_thread: bool) -> None:
    """End when the parent does, even in the middle of an endless loop in a model."""
    # The kernel's signal needs no GIL, but comes as soon as the thread that started us ends.
    if sys.platform == "linux" and from_main_thread:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _serve() -> None:
    # Whatever a runtime prints to standard output joins the log, and leaves the replies alone.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    host = _Host()
    while True:
        method, arguments = channel.receive(sys.stdin.buffer)
        reply: tuple[str, object]
        try:
            reply = "result", getattr(host, method)(*arguments)
        except QuantkitError as error:
            reply = "explained", str(error)
        except Exception as error:
            reply = "failed", str(error) or type(error).__name__
        channel.send(replies, reply)


if __name__ == "__main__":
    # A crash is an expected answer here, and should leave no core file.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _die_with(int(sys.argv[1]), sys.argv[2] == "main")
    with suppress(EOFError, BrokenPipeError):
        _serve()
    os._exit(0)
