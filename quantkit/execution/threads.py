"""How many threads some ops are worth."""

import os
from collections.abc import Iterable

from quantkit.ir import Node
from quantkit.ops import work

# Below this much work, waking threads costs more than it saves.
_WORTH_THREADS = 2e7


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def is_heavy(nodes: Iterable[Node]) -> bool:
    return sum(map(work, nodes)) >= _WORTH_THREADS


def threads_for(nodes: Iterable[Node]) -> int:
    return usable_cores() if is_heavy(nodes) else 1
