"""Who does the work that can be divided: this process's threads, or a cluster's workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from quantkit.cores import side_by_side, usable_threads
from quantkit.execution.program import Program
from quantkit.execution.stream import Streamer

R = TypeVar("R")


class Crew:
    """Its functions leave their arguments alone and can be pickled, so any worker may run them."""

    def size(self) -> int:
        """How many calls run at once."""
        return usable_threads()

    def map(self, function: Callable[..., R], *columns: Sequence[Any]) -> list[R]:
        return side_by_side(function, *columns)

    def keep(self, function: Callable[..., Any], *columns: Sequence[Any]) -> list[Any]:
        """Like `map`, but the results stay where they are, and serve only as a later column."""
        return self.map(function, *columns)

    def streamer(self, own: Program) -> Streamer:
        """What runs whole models over samples in place of the caller's `own` program."""
        return own


_HERE = Crew()
_current: ContextVar[Crew] = ContextVar("crew", default=_HERE)


def current_crew() -> Crew:
    return _current.get()


@contextmanager
def employing(crew: Crew) -> Iterator[None]:
    token = _current.set(crew)
    try:
        yield
    finally:
        _current.reset(token)
