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


def track(items: Iterable[T], stage: str, total: int) -> Iterator[T]:
    report(stage, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        report(stage, done, total)
