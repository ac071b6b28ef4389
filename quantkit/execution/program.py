"""A model loaded on a runtime, in a worker process: an illegal graph may abort the runtime."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from quantkit.execution.division import Division
from quantkit.execution.failure import HostFailure, RuntimeFailure, one_line
from quantkit.execution.runtimes import LITERT, Runtime
from quantkit.execution.spares import give_back, take_worker
from quantkit.execution.stream import run_stream
from quantkit.execution.worker import Worker
from quantkit.exporter import Exported, export
from quantkit.files import needing_room, scratch_folder
from quantkit.ir import Array, Model

if TYPE_CHECKING:
    # Workers import this package, and start sooner without the readers of data.
    from quantkit.data import Sample

_ARENA_ALIGNMENT = 16
_RUNS = ("run", "run_main", "run_signature")
# Reference int16 kernels can take some hundred times as long as XNNPACK's float ones.
_MOST_SLOWDOWN, _LEAST_PATIENCE_S = 2000, 5.0


class Program:
    """One worker serves one model after another. After a `RuntimeFailure`, load one again."""

    def __init__(self, runtime: Runtime = LITERT, threads: int = 1, timeout_s: float = 600) -> None:
        if runtime.extra:
            runtime.extra.require()
        self.runtime, self.threads = runtime, threads
        # How many it keeps busy.
        self.cores = threads
        self._timeout_s = self._loop_timeout_s = timeout_s
        self._threads_in_use = threads
        self.slowest_run_s = 0.0
        self._worker: Worker | None = None
        self._files = ExitStack()
        self._path: Path | None = None
        self._like: Model | None = None
        self._has_state = self._has_loop = True

    def __enter__(self) -> Self:
        # Started now, it imports its modules while the caller prepares a model.
        self._worker = self._worker or self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._worker and self._leaves_no_trace():
            give_back(self._worker)
            self._worker = None
        self._stop()
        self._files.close()

    def load(self, model: Model, name: str = "model.tflite", file: Exported | None = None) -> None:
        """`name` is what errors call it. `file` spares exporting it again."""
        # The worker has the last file mapped until it has loaded this one.
        with self._files.pop_all():
            path = self._files.enter_context(scratch_file(file or export(model), name))
            self.load_file(path, model)

    def load_file(self, path: Path, like: Model | None = None, arena: int | None = None) -> None:
        """The file runs `like` that model, with its state pairs and custom op libraries."""
        self._worker = self._worker or self._start()
        self._path, self._like = Path(path).absolute(), like
        self._has_state = like is None or like.has_state()
        self._has_loop = like is None or any(node.op == "WHILE" for node in like.nodes())
        self._open(self._path, arena, self.threads)

    def run(self, signature: str, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Real values in and out, whatever the file's input and output types."""
        started = time.monotonic()
        outputs = self._run(signature, feed)
        self.slowest_run_s = max(self.slowest_run_s, time.monotonic() - started)
        return outputs

    def run_keeping(
        self, signature: str, feed: Mapping[str, Array]
    ) -> tuple[dict[str, Array], float]:
        """For state too large to send with every call. See `Session.run_keeping`."""
        outputs, ms = self._call("run_keeping", signature, dict(feed))
        return outputs, ms

    def stream(self, samples: Iterable["Sample"]) -> Iterator[tuple["Sample", dict[str, Array]]]:
        """Each sample with its outputs, run in order as an app would."""
        return run_stream(self, samples, self._like.state_pairs if self._like else {})

    def limit_loops(self, float_run_s: float) -> None:
        """Give up early on a loop that takes out of all proportion to the float model's run."""
        patience = max(_LEAST_PATIENCE_S, _MOST_SLOWDOWN * float_run_s)
        self._loop_timeout_s = min(self._timeout_s, patience)

    def zeros(self, signature: str) -> dict[str, Array]:
        """A feed of zeros, with unknown sizes at their defaults."""
        return dict(self._call("zeros", signature))

    def reset(self) -> None:
        if self._has_state:
            self._call("reset")

    def latency_ms(self, signature: str, feed: Mapping[str, Array]) -> float:
        """The least CPU time of several calls on one thread. A model's state does not survive."""
        if self._threads_in_use > 1 and self._path:
            self._open(self._path, None, threads=1)
        return float(self._call("latency_ms", signature, dict(feed)))

    def division(self) -> Division | None:
        """Of the first signature's graph. None where the runtime does not say."""
        found: Division | None = self._call("division")
        return found

    def declined(self) -> dict[str, str] | None:
        """On the GPU: its reason for leaving each kind of op to the CPU. None if it took all."""
        reasons: dict[str, str] | None = self._call("declined")
        return reasons

    def peak_memory(self) -> int:
        """The most bytes that the worker has had resident since the file was loaded."""
        return int(self._call("peak_memory"))

    def arena_bytes(self) -> int | None:
        """The smallest arena in which the file loads, if the runtime has one. Resets state."""
        if not self.runtime.has_arena:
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
        self.load_file(path, self._like)
        return int(fits * _ARENA_ALIGNMENT)

    def _loads_in(self, path: Path, blocks: int) -> bool:
        try:
            self.load_file(path, self._like, blocks * _ARENA_ALIGNMENT)
        except RuntimeFailure:
            return False
        return True

    def _start(self) -> Worker:
        return take_worker()

    def _leaves_no_trace(self) -> bool:
        """Other runtimes and custom ops load libraries, which stay in the worker."""
        return self.runtime == LITERT and not (self._like and self._like.custom_op_libraries)

    def _open(self, path: Path, arena: int | None, threads: int) -> None:
        self._threads_in_use = threads
        libraries = self._like.custom_op_libraries if self._like else ()
        self._call("load", self.runtime.name, path, threads, libraries, arena)

    def _run(self, signature: str, feed: Mapping[str, Array]) -> dict[str, Array]:
        return dict(self._call("run", signature, dict(feed)))

    def _stop(self) -> None:
        if self._worker:
            self._worker.stop()
        self._worker = self._path = None

    def _call(self, method: str, *arguments: object) -> Any:
        worker, path, product = self._worker, self._path, self.runtime.product
        if worker is None or path is None:
            raise RuntimeFailure(f"No file is loaded on {product}. Load one first.")
        may_circle = method in _RUNS and self._has_loop
        try:
            timeout_s = self._loop_timeout_s if may_circle else self._timeout_s
            outcome, value = worker.call(method, arguments, timeout_s)
        except BaseException:
            # Ctrl-C, say. The reply is still to come, so the worker is of no more use.
            self._stop()
            raise
        if outcome == "result":
            return value
        log = worker.last_words()
        # A runtime that failed halfway may have damaged its memory.
        self._stop()
        if outcome == "explained":
            raise RuntimeFailure(value)
        doing = "loading" if method == "load" else "running"
        cause = one_line(value if log in value else f"{value} {log}")
        ended = "stopped" if outcome == "killed" else outcome
        message = f"{product} {ended} while {doing} {path.name}: {cause}"
        if outcome == "hung" and may_circle:
            message += (
                " Rounding can keep a loop from meeting its condition: keep that loop's layers in "
                "float with a recipe rule, or use --recipe weights-int8."
            )
        elif outcome in ("hung", "killed"):
            raise HostFailure(f"{message} Try again when the machine has more to spare.")
        if "unresolved custom op" in cause:
            message += " Give a library that provides it with --custom-op-library."
        raise RuntimeFailure(message)


@contextmanager
def scratch_file(exported: Exported, name: str) -> Iterator[Path]:
    """Runtimes map a file, where bytes would be one more copy of the model in memory."""
    with scratch_folder() as folder:
        with needing_room():
            exported.write(folder / name)
        yield folder / name
