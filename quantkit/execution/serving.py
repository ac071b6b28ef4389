"""The program of a `Worker`. It answers calls, one at a time."""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.execution.runtimes.session import Session

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
else:
    import resource
    from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG = 1


class _Host:
    """Holds one session. Calls that it lacks go to the session."""

    def __init__(self) -> None:
        self._session: Session | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def load(self, runtime: str, *arguments: object) -> None:
        self.host(f"quantkit.execution.runtimes.{runtime}", *arguments)

    def host(self, module: str, *arguments: object) -> None:
        self.unload()
        self._session = import_module(module).open_session(*arguments)

    def peak_memory(self) -> int:
        """0 where the system does not say."""
        if sys.platform == "linux":
            # Here getrusage would report the parent's peak, which survives exec.
            status = Path("/proc/self/status").read_text()
            return int(status.split("VmHWM:")[1].split()[0]) * 1024
        return 0 if sys.platform == "win32" else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def unload(self) -> None:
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


def _serve(connection: Connection) -> None:
    host = _Host()
    while True:
        method, arguments = connection.recv()
        reply: tuple[str, object]
        try:
            reply = "result", getattr(host, method)(*arguments)
        except QuantkitError as error:
            reply = "explained", str(error)
        except Exception as error:
            reply = "failed", str(error) or type(error).__name__
        connection.send(reply)


if __name__ == "__main__":
    if sys.platform != "win32":
        # A crash is an expected answer here, and should leave no core file.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _die_with(int(sys.argv[2]), sys.argv[3] == "main")
    with suppress(EOFError, OSError):
        _serve(Connection(int(sys.argv[1])))
    os._exit(0)
