"""Workers that wait for a program, since starting one takes as long as many calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from quantkit.cores import usable_threads
from quantkit.execution.worker import Worker

_UNLOADING_SECONDS = 10

_spares: ContextVar[list[Worker] | None] = ContextVar("spares", default=None)


@contextmanager
def keeping_spares() -> Iterator[None]:
    """Within the outermost such block, a worker may serve one program after another."""
    if _spares.get() is not None:
        yield
        return
    token = _spares.set(spares := list[Worker]())
    try:
        yield
    finally:
        _spares.reset(token)
        for worker in spares:
            worker.stop()


def start_spares() -> None:
    """For a caller that is about to leave the other cores idle."""
    if (spares := _spares.get()) is not None:
        spares += [Worker() for _ in range(min(usable_threads(), 2) - len(spares))]


def take_worker() -> Worker:
    spares = _spares.get() or []
    while spares:
        # The kernel may have ended it while it waited, for want of memory.
        if (worker := spares.pop()).is_alive():
            return worker
    return Worker()


def give_back(worker: Worker) -> None:
    spares = _spares.get()
    if spares is not None and worker.call("unload", (), _UNLOADING_SECONDS)[0] == "result":
        spares.append(worker)
    else:
        worker.stop()
