"""A crew of Dask workers. The work of one that dies is done again by the others."""

import asyncio
import logging
import pickle
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from itertools import cycle
from typing import Any, TypeVar

from quantkit.cores import one_blas_thread, usable_cores
from quantkit.errors import QuantkitError
from quantkit.execution.crew import Crew, employing
from quantkit.execution.program import Program
from quantkit.execution.remote import RemoteProgram, close_idle_programs
from quantkit.execution.stream import Streamer

R = TypeVar("R")
_CONNECT_SECONDS = 10
_WORKERLESS_SECONDS = 60.0
_PATIENCE_SECONDS, _POLL_SECONDS = 1.0, 0.01
# By default a worker hands memory back to the system at once, so each array costs its page faults.
WORKER_SETTINGS = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}


def check_cluster(workers: int | None, scheduler: str | None) -> None:
    if workers is not None and scheduler:
        raise QuantkitError("Give --workers for a local cluster or --scheduler, not both.")
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise QuantkitError(f"--workers must be a whole number above 0, not {workers!r}.")


class Cluster(Crew):
    """It connects, or starts its workers, when it is first given work."""

    def __init__(self, workers: int | None, scheduler: str | None, resources: ExitStack) -> None:
        self._workers, self._scheduler, self._resources = workers, scheduler, resources
        # For each call.
        self.cores = max(usable_cores() // workers, 1) if workers else 1
        self.was_used = False

    @cached_property
    def _client(self) -> Any:
        self.was_used = True
        return self._resources.enter_context(_client(self._workers, self._scheduler))

    def size(self) -> int:
        return max(len(self._seats()), 1)

    def _seats(self) -> list[str]:
        """A worker's address for each of its threads, with the workers taking turns."""
        client = self._client
        try:
            if not (threads := client.nthreads()):
                client.wait_for_workers(1, _WORKERLESS_SECONDS)
        except TimeoutError as error:
            raise QuantkitError(
                f"The Dask scheduler has had no workers for {_WORKERLESS_SECONDS:g} seconds."
                " Start some with `dask worker ADDRESS`."
            ) from error
        except (Exception, asyncio.CancelledError) as error:  # It depends on when the link broke.
            raise _lost_scheduler() from error
        seats = sorted((turn, at) for at, count in threads.items() for turn in range(count))
        return [address for _, address in seats]

    def map(self, function: Callable[..., R], *columns: Sequence[Any]) -> list[R]:
        futures = self.keep(partial(_pickled, function), *columns)
        for future in futures:
            while not self.finished([future]):
                self.size()
        return [pickle.loads(self.result(future, "a part of the work")) for future in futures]

    def keep(self, function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        rows = list(zip(*columns, strict=True))
        # Sent with each call, a function ties no call to the worker that happens to hold it.
        packed = pickle.dumps(function)
        # Left to itself, Dask queues the calls that share an argument on the worker that has it.
        seats = zip(rows, cycle(self._seats() or [None]))
        return [self.submit(packed, *row, at=seat) for row, seat in seats]

    def streamer(self, own: Program) -> Streamer:
        self._resources.callback(_close_programs, self._client)
        return RemoteProgram(self, own.runtime, min(own.cores, self.cores))

    def shared(self, function: Callable[..., Any]) -> Any:
        """For many calls of `submit`. As a task, unlike scattered data, it outlives its workers."""
        return self._submit(bytes, pickle.dumps(function))

    def submit(self, function: Any, *arguments: Any, at: str | None = None) -> Any:
        """On the worker `at` that address, for as long as it lives."""
        from distributed import Future

        # Pickled here, since Dask would look through every list for futures.
        packed = (x if isinstance(x, Future) else pickle.dumps(x) for x in arguments)
        place = {"workers": [at], "allow_other_workers": True} if at else {}
        return self._submit(_call, function, *packed, **place)

    def finished(self, futures: list[Any]) -> list[Any]:
        """Gives up after a while, so that the caller can notice a cluster with no workers left."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not any(future.done() for future in futures) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return [future for future in futures if future.done()]

    def result(self, future: Any, what: str) -> Any:
        from distributed import KilledWorker

        try:
            result = future.result()
        except KilledWorker as error:
            raise QuantkitError(
                f"Each worker that took {what} died: LiteRT or a custom op library crashed, or"
                " memory ran out. Check that the float model runs by itself."
            ) from error
        except (Exception, asyncio.CancelledError) as error:
            if future.status != "error":  # It was fetching the result that failed.
                raise _lost_scheduler() from error
            raise QuantkitError(
                f"A Dask worker failed with {type(error).__name__}: {error}. Every worker needs"
                " this version of quantkit, and the data at the same path."
            ) from error
        if isinstance(result, QuantkitError):
            raise result
        return result

    def _submit(self, function: Any, *arguments: Any, **place: Any) -> Any:
        client = self._client
        from distributed.client import ClosedClientError

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            try:
                return client.submit(function, *arguments, pure=False, **place)
            except (CancelledError, ClosedClientError) as error:
                raise _lost_scheduler() from error


@contextmanager
def on_cluster(workers: int | None, scheduler: str | None) -> Iterator[Cluster | None]:
    """Within the block it is the current crew. With neither argument, the crew stays as it is."""
    check_cluster(workers, scheduler)
    if not (workers or scheduler):
        yield None
        return
    with ExitStack() as resources, employing(cluster := Cluster(workers, scheduler, resources)):
        yield cluster


def _call(*parts: Any) -> Any:
    """Runs on a worker. The user's mistakes are returned, or Dask would log a traceback."""
    try:
        function, *arguments = (pickle.loads(x) if isinstance(x, bytes) else x for x in parts)
        if earlier := next((x for x in arguments if isinstance(x, QuantkitError)), None):
            return earlier
        with one_blas_thread():
            return function(*arguments)
    except QuantkitError as error:
        return error


def _pickled(function: Callable[..., Any], *arguments: Any) -> bytes:
    """Arrays that Dask sends may arrive unaligned, and numpy then adds in another order."""
    return pickle.dumps(function(*arguments))


def _close_programs(client: Any) -> None:
    # On a cluster that has gone they have ended with their workers.
    with suppress(Exception, asyncio.CancelledError):
        client.run(close_idle_programs)


@contextmanager
def _client(workers: int | None, scheduler: str | None) -> Iterator[Any]:
    try:
        import distributed
    except ImportError as error:
        raise QuantkitError(
            "--workers and --scheduler need Dask. Run: pip install distributed"
        ) from error
    with ExitStack() as stack:
        # The client logs tracebacks for the same failures that are raised here as errors.
        for logger in map(logging.getLogger, ("distributed.client", "distributed.batched")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        try:
            address = scheduler or stack.enter_context(_local_cluster(workers))
            client = distributed.Client(
                address,
                timeout=_CONNECT_SECONDS,
                set_as_default=False,
                direct_to_workers=None if scheduler else True,
            )
        except (OSError, RuntimeError, ValueError) as error:
            if scheduler:
                raise QuantkitError(
                    f"Cannot reach a Dask scheduler at {scheduler}: {error}. Check the address,"
                    " which looks like tcp://HOST:8786, and that `dask scheduler` runs there."
                ) from error
            raise QuantkitError(
                f"Cannot start {workers} Dask workers: {error}. A script must make this call"
                ' under `if __name__ == "__main__":`.'
            ) from error
        stack.callback(client.close)
        yield client


def _local_cluster(workers: int | None) -> Any:
    import dask.config
    from distributed import LocalCluster

    with dask.config.set(WORKER_SETTINGS):
        return LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            memory_limit=0,
            # Ctrl-C reaches the workers too. They are stopped from here, without a traceback.
            preload=["import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"],
            silence_logs=logging.CRITICAL,
        )


def _lost_scheduler() -> QuantkitError:
    return QuantkitError(
        "The Dask scheduler went away. Run again; with --checkpoint, finished work is kept."
    )
