"""Tell whoever is listening what stage the work has reached."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

# Called with the stage and, where it can be counted, the steps done and their total.
Listener = Callable[[str, int | None, int | None], None]
T = TypeVar("T")

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listen(listener: Listener | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(stage: str, done: int | None = None, total: int | None = None) -> None:
    if listener := _listener.get():
        listener(stage, done, total)


class Steps:
    """Counts a stage whose total is an estimate, which grows as more steps turn out to be due."""

    def __init__(self, stage: str) -> None:
        self._stage, self._begun, self._total = stage, 0, 0

    def expect(self, more: int) -> None:
        self._total += more

    def begin(self) -> None:
        """The next step, which shows that those before it are done."""
        self._total = max(self._total, self._begun + 1)
        report(self._stage, self._begun, self._total)
        self._begun += 1


def track(items: Iterable[T], stage: str, total: int) -> Iterator[T]:
    report(stage, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        report(stage, done, total)
