"""The threads of NumPy's matrix products."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_thread_pools = cache(ThreadpoolController)


def one_blas_thread() -> AbstractContextManager[Any]:
    """Over many small products BLAS threads mostly wait, and on a busy machine for very long."""
    return _thread_pools().limit(limits=1, user_api="blas")
