"""This machine's cores, and work that is spread over them."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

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
