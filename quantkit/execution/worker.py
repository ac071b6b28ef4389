"""A child process that answers calls, in which a crash is only an error.

It starts as a module of its own, since `multiprocessing.Process` would run the user's script again.
"""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any, Literal

from quantkit.files import needing_room

Outcome = Literal["result", "explained", "failed", "crashed", "killed", "hung"]

# The status that the kernel leaves, on POSIX, when it ends a process for want of memory.
_KILLED = -9
# -P: modules in the working folder must not stand in for ours.
_OUR_OWN = (sys.executable, "-P", "-m", "quantkit.execution.serving")


class Worker:
    def __init__(self, command: Sequence[str] = _OUR_OWN) -> None:
        with needing_room():
            self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        self._connection, theirs = Pipe()
        thread = "main" if threading.current_thread() is threading.main_thread() else "other"
        arguments = [str(theirs.fileno()), str(os.getpid()), thread]
        with theirs:
            self._process = subprocess.Popen(
                [*command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=child_environment(),
                **_inheriting(theirs.fileno()),
            )
        self.stop = weakref.finalize(self, _stop, self._process, self._connection, self._log)

    def call(self, method: str, arguments: object, timeout_s: float) -> tuple[Outcome, Any]:
        """How the call ended, and its result or the cause."""
        self._log.truncate(0)
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(timeout_s):
                return "hung", f"no answer in {timeout_s:.3g} seconds."
            outcome, value = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            return "killed" if status == _KILLED else "crashed", describe_exit(status)
        return outcome, value

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def last_words(self) -> str:
        """The end of what the runtime printed during the last call."""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        # The child writes on from where it was, which leaves zeros in the truncated file.
        lines = self._log.read().lstrip(b"\0").decode(errors="replace").splitlines()
        return " ".join([line for line in lines if not line.startswith("INFO")][-3:])


def child_environment() -> dict[str, str]:
    """For a Python child that finds the packages that we find, and starts no BLAS threads."""
    packages = [str(Path(p).absolute()) for p in (*sys.path, str(Path(__file__).parents[2])) if p]
    return os.environ | {"PYTHONPATH": os.pathsep.join(packages), "OPENBLAS_NUM_THREADS": "1"}


def describe_exit(status: int) -> str:
    if status == _KILLED:
        return "it was killed, most likely for want of memory."
    return f"{signal.strsignal(-status)}." if status < 0 else f"it exited with status {status}."


def _inheriting(handle: int) -> dict[str, Any]:
    """For a child that gets this end of a pipe, and that Ctrl-C does not reach: we stop it."""
    if sys.platform == "win32":
        os.set_handle_inheritable(handle, True)
        startup = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
        return {"startupinfo": startup, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"pass_fds": [handle], "start_new_session": True}


def _stop(process: subprocess.Popen[bytes], *files: Any) -> None:
    process.kill()
    process.wait()
    for file in files:
        with suppress(OSError):
            file.close()
