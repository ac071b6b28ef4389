"""Run files in a child process, where a crash is only an error."""

import fcntl
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

from quantkit.ir import Array
from quantkit.runtime import channel
from quantkit.runtime.failure import RuntimeFailure, one_line, require_extra

_PRODUCTS = {"litert": "LiteRT", "micro": "TFLite Micro"}
_ARENA_ALIGNMENT = 16
# Reference int16 kernels can take some hundred times as long as XNNPACK's float ones.
_MOST_SLOWDOWN, _LEAST_PATIENCE_S = 2000, 5.0


class Isolated:
    """One reusable child. After a `RuntimeFailure`, `load` a file again to go on.

    A call that takes longer than `timeout_s` is a failure too: rounding can keep a loop's
    condition true for ever.
    """

    def __init__(
        self,
        runtime: str = "litert",
        threads: int = 1,
        custom_op_libraries: Sequence[Path] = (),
        timeout_s: float = 600.0,
    ) -> None:
        if runtime == "micro":
            require_extra("micro")
        self._runtime, self._product = runtime, _PRODUCTS[runtime]
        self._threads, self._timeout_s = threads, timeout_s
        self._run_timeout_s, self.slowest_run_s = timeout_s, 0.0
        self._libraries = tuple(Path(path).absolute() for path in custom_op_libraries)
        self._child: _Child | None = None
        self._path: Path | None = None

    def __enter__(self) -> Self:
        # Started now, it imports its modules while the caller prepares a file.
        self._child = self._child or _Child()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._child:
            self._child.stop()
        self._child = self._path = None

    def load(self, path: Path, arena_bytes: int | None = None) -> None:
        """Replace the loaded file. On TFLite Micro, `arena_bytes` limits its memory."""
        self._child = self._child or _Child()
        self._path = Path(path).absolute()
        if self._runtime == "micro":
            self._call("load_micro", self._path, arena_bytes)
        else:
            self._call("load", self._path, self._threads, self._libraries)

    def run(self, signature: str, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Real values in and out, whatever the file's input and output types."""
        started = time.monotonic()
        outputs = self._call("run", signature, dict(feed), timeout_s=self._run_timeout_s)
        self.slowest_run_s = max(self.slowest_run_s, time.monotonic() - started)
        return dict(outputs)

    def limit_runs(self, float_run_s: float) -> None:
        """Give up early on a run that takes out of all proportion to the float model's."""
        patience = max(_LEAST_PATIENCE_S, _MOST_SLOWDOWN * float_run_s)
        self._run_timeout_s = min(self._timeout_s, patience)

    def zeros(self, signature: str) -> dict[str, Array]:
        """A feed of zeros, with unknown sizes at their defaults."""
        return dict(self._call("zeros", signature))

    def reset(self) -> None:
        self._call("reset")

    def latency_ms(self, signature: str, feed: Mapping[str, Array]) -> float:
        """The best of several calls. They advance a model's state, as any call does."""
        return float(self._call("latency_ms", signature, dict(feed)))

    def peak_memory(self) -> int:
        """The most bytes that the child has had resident since the file was loaded."""
        return int(self._call("peak_memory"))

    def arena_bytes(self) -> int | None:
        """The smallest arena in which TFLite Micro loads the file; None on LiteRT. Resets state."""
        if self._runtime != "micro":
            return None
        in_use, path = self._call("arena_in_use"), self._path
        assert path is not None
        # Planning takes scratch space that the allocator's own total leaves out, so try sizes.
        fails, step = -(-in_use // _ARENA_ALIGNMENT) - 1, 1
        while not self._loads_in(path, fails + step):
            fails, step = fails + step, step * 4
        fits = fails + step
        while fits - fails > 1:
            middle = (fits + fails) // 2
            fails, fits = (fails, middle) if self._loads_in(path, middle) else (middle, fits)
        self.load(path)
        return int(fits * _ARENA_ALIGNMENT)

    def _loads_in(self, path: Path, blocks: int) -> bool:
        try:
            self.load(path, blocks * _ARENA_ALIGNMENT)
        except RuntimeFailure:
            return False
        return True

    def _call(self, method: str, *arguments: object, timeout_s: float | None = None) -> Any:
        child, path = self._child, self._path
        if child is None or path is None:
            raise RuntimeFailure(f"No file is loaded on {self._product}. Load one first.")
        try:
            outcome, value = child.call(method, arguments, timeout_s or self._timeout_s)
        except BaseException:
            # Ctrl-C, say. The reply is still to come, so the child is of no more use.
            self.close()
            raise
        if outcome == "result":
            return value
        log = child.last_words()
        # A runtime that failed halfway may have damaged its memory.
        self.close()
        if outcome == "explained":
            raise RuntimeFailure(value)
        doing = "loading" if method.startswith("load") else "running"
        cause = one_line(value if log in value else f"{value} {log}")
        if outcome == "hung" and method == "run":
            cause += (
                " Rounding can keep a loop from meeting its condition: keep that loop's layers in "
                "float with a recipe rule, or use --recipe weights-int8."
            )
        if "unresolved custom op" in cause:
            cause += " Give a library that provides it with --custom-op-library."
        raise RuntimeFailure(f"{self._product} {outcome} while {doing} {path.name}: {cause}")


class _Child:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115
        thread = "main" if threading.current_thread() is threading.main_thread() else "other"
        self._process = subprocess.Popen(
            # -P: modules in the working folder must not stand in for ours.
            [sys.executable, "-P", "-m", "quantkit.runtime.child", str(os.getpid()), thread],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=child_environment(),
            # Ctrl-C reaches only the parent, which then stops the child.
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        files = self._requests, self._replies, self._log
        self.stop = weakref.finalize(self, _stop, self._process, files)
        for pipe in files[:2]:
            with suppress(AttributeError, OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)

    def call(self, method: str, arguments: object, timeout_s: float) -> tuple[str, Any]:
        """How the call ended, and its result or the cause."""
        self._log.truncate(0)
        try:
            channel.send(self._requests, (method, arguments))
            waiting = select.poll()
            waiting.register(self._replies, select.POLLIN)
            if not waiting.poll(timeout_s * 1000):
                return "hung", f"no answer in {timeout_s:.3g} seconds."
            outcome, value = channel.receive(self._replies)
        except (EOFError, BrokenPipeError):
            return "crashed", describe_exit(self._process.wait())
        return outcome, value

    def last_words(self) -> str:
        """The end of what the runtime printed during the last call."""
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
        lines = self._log.read().decode(errors="replace").splitlines()
        return " ".join([line for line in lines if not line.startswith("INFO")][-3:])


def child_environment() -> dict[str, str]:
    """For a Python child that finds the packages that we find, and starts no BLAS threads."""
    packages = [str(Path(p).absolute()) for p in (*sys.path, str(Path(__file__).parents[2])) if p]
    return os.environ | {"PYTHONPATH": os.pathsep.join(packages), "OPENBLAS_NUM_THREADS": "1"}


def describe_exit(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it was killed, most likely for want of memory."
    return f"{signal.strsignal(-status)}." if status < 0 else f"it exited with status {status}."


def _stop(process: subprocess.Popen[bytes], files: Sequence[IO[bytes]]) -> None:
    process.kill()
    process.wait()
    for file in files:
        with suppress(OSError):
            file.close()
