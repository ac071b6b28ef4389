"""Sets that merge."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Partition(Generic[T]):
    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def find(self, item: T) -> T:
        while (parent := self._parents.setdefault(item, item)) != item:
            grandparent = self._parents[item] = self._parents[parent]
            item = grandparent
        return item

    def join(self, items: Iterable[T]) -> None:
        roots = [self.find(item) for item in items]
        for root in roots:
            self._parents[root] = roots[0]

    def sets(self) -> list[list[T]]:
        """In order of first appearance."""
        found: dict[T, list[T]] = {}
        for item in list(self._parents):
            found.setdefault(self.find(item), []).append(item)
        return list(found.values())
