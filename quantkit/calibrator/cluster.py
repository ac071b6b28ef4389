"""Calibrate shards on a Dask cluster."""

import asyncio
import logging
import pickle
import time
import warnings
from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from typing import Any

from quantkit.calibrator.gathering.collector import Collector
from quantkit.calibrator.shards import shards
from quantkit.calibrator.statistics.model import Statistics
from quantkit.cores import usable_cores
from quantkit.data import Dataset
from quantkit.errors import QuantkitError
from quantkit.ir import Array, Model

_CONNECT_SECONDS = 10
_WORKERLESS_SECONDS = 60.0
_PATIENCE_SECONDS, _POLL_SECONDS = 1.0, 0.01
_QUEUED_PER_WORKER = 2


def check_cluster(workers: int | None, scheduler: str | None) -> None:
    if workers is not None and scheduler:
        raise QuantkitError("Give --workers for a local cluster or --scheduler, not both.")
    if workers is not None and (not isinstance(workers, int) or workers < 1):
        raise QuantkitError(f"--workers must be a whole number above 0, not {workers!r}.")


def calibrate_on_cluster(
    model: Model,
    model_fingerprint: str,
    dataset: Dataset,
    done: Array,
    workers: int | None,
    scheduler: str | None,
) -> Generator[tuple[Statistics, Array], None, None]:
    """The statistics and positions of each shard that is not done, exactly once."""
    with _client(workers, scheduler) as client:
        count = _await_workers(client)
        cores = 1 if scheduler else max(usable_cores() // count, 1)
        # As a task, unlike scattered data, the model outlives the workers that hold it.
        shared = _submit(client, bytes, pickle.dumps((model, model_fingerprint)))
        waiting = shards(dataset, done, model.has_state(), count)[::-1]
        running: dict[Any, Array] = {}
        while waiting or running:
            count = _await_workers(client)
            while waiting and len(running) < _QUEUED_PER_WORKER * count:
                shard = waiting.pop()
                parts = pickle.dumps([dataset.subset(positions) for positions in shard])
                running[_submit(client, _calibrate_shard, shared, parts, cores)] = shard.positions
            for future in _finished(list(running)):
                positions = running.pop(future)
                yield _result(future, positions), positions


def _calibrate_shard(shared: bytes, parts: bytes, cores: int) -> Statistics | QuantkitError:
    """Runs on a worker. The user's mistakes are returned, or Dask would log a traceback."""
    try:
        model, model_fingerprint = pickle.loads(shared)
        lead_in, samples = pickle.loads(parts)
        collector = Collector(model, model_fingerprint, cores)
        collector.replay(lead_in)
        collector.observe(samples)
        return collector.take()
    except QuantkitError as error:
        return error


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
            client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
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
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        memory_limit=0,
        silence_logs=logging.CRITICAL,
    )


def _submit(client: Any, function: Any, *arguments: Any) -> Any:
    from distributed.client import ClosedClientError

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        try:
            return client.submit(function, *arguments, pure=False)
        except (CancelledError, ClosedClientError) as error:
            raise _lost_scheduler() from error


def _await_workers(client: Any) -> int:
    """How many shards the cluster can work on at once."""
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
    return max(sum(threads.values()), 1)


def _finished(futures: list[Any]) -> list[Any]:
    """Gives up after a while, so that the caller can notice a cluster with no workers left."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not any(future.done() for future in futures) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return [future for future in futures if future.done()]


def _result(future: Any, positions: Array) -> Statistics:
    from distributed import KilledWorker

    try:
        result = future.result()
    except KilledWorker as error:
        raise QuantkitError(
            f"Each worker that took calibration samples {positions[0]} to {positions[-1]} died:"
            " LiteRT or a custom op library crashed, or memory ran out. Check that the float"
            " model runs by itself."
        ) from error
    except (Exception, asyncio.CancelledError) as error:
        if future.status != "error":  # It was fetching the result that failed.
            raise _lost_scheduler() from error
        raise QuantkitError(
            f"A Dask worker failed with {type(error).__name__}: {error}. Every worker needs this"
            " version of quantkit, and the data at the same path."
        ) from error
    if isinstance(result, QuantkitError):
        raise result
    return result


def _lost_scheduler() -> QuantkitError:
    return QuantkitError(
        "The Dask scheduler went away during calibration. Run again; with --checkpoint, finished"
        " work is kept."
    )
