"""This machine's cores, and work that is spread over them."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

L = TypeVar("L")
T = TypeVar("T")
R = TypeVar("R")
# Each thread holds the activations of some samples, or the factors of a matrix.
_MOST_THREADS = 4

_thread_pools = cache(ThreadpoolController)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def usable_threads() -> int:
    return min(usable_cores(), _MOST_THREADS)


def one_blas_thread() -> AbstractContextManager[Any]:
    """Over many small products BLAS threads mostly wait, and on a busy machine for very long."""
    return _thread_pools().limit(limits=1, user_api="blas")


def side_by_side(function: Callable[..., R], *columns: Sequence[Any]) -> list[R]:
    """Like `map`. Much of the work is elementwise, where BLAS's own threads would idle."""
    with one_blas_thread(), ThreadPoolExecutor(usable_threads()) as pool:
        return list((pool.map if len(columns[0]) > 1 else map)(function, *columns))


def in_lanes(lanes: Sequence[L], work: Callable[[L, T], R], items: Iterable[T]) -> Iterator[R]:
    """Each item goes to a lane that is idle. Results come in order, and so do errors."""
    if len(lanes) == 1:
        yield from (work(lanes[0], item) for item in items)
        return
    idle = list(lanes)

    def take(item: T) -> R:
        lane = idle.pop()
        try:
            return work(lane, item)
        finally:
            idle.append(lane)

    pool, running = ThreadPoolExecutor(len(lanes)), deque[Future[R]]()
    try:
        for item in items:
            running.append(pool.submit(take, item))
            if len(running) > 2 * len(lanes):
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
