"""How many threads some ops are worth."""

from collections.abc import Iterable

from quantkit.cores import usable_cores
from quantkit.ir import Node
from quantkit.ops import work

# Below this much work, waking threads costs more than it saves.
_WORTH_THREADS = 2e7


def is_heavy(nodes: Iterable[Node]) -> bool:
    return sum(map(work, nodes)) >= _WORTH_THREADS


def threads_for(nodes: Iterable[Node]) -> int:
    return usable_cores() if is_heavy(nodes) else 1
