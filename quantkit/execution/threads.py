"""How many threads some ops are worth, and how many copies of a model."""

from collections.abc import Iterable

from quantkit.cores import usable_cores
from quantkit.ir import Model, Node
from quantkit.ops import work

# Below this much work, waking threads costs more than it saves.
_WORTH_THREADS = 2e7
# More lanes than this mostly wait for Python's lock.
_MOST_LANES = 4
# Each lane holds the weights twice: in its file, and packed by XNNPACK.
_LANE_WEIGHT_BYTES = 256 << 20


def is_heavy(nodes: Iterable[Node], slowdown: float = 1.0) -> bool:
    return sum(map(work, nodes)) * slowdown >= _WORTH_THREADS


def threads_for(nodes: Iterable[Node]) -> int:
    return usable_cores() if is_heavy(nodes) else 1


def lanes_for(model: Model, cores: int, slowdown: float = 1.0) -> list[int]:
    """The threads of each copy that takes samples, on a runtime so many times as slow as LiteRT."""
    nodes = list(model.nodes())
    ordered = model.has_state() or any(node.has_effects() for node in nodes)
    if ordered or not is_heavy(nodes, slowdown):
        return [cores]
    weights = sum(t.data.nbytes for t in model.tensors() if t.data is not None)
    count = max(1, min(cores, _MOST_LANES, _LANE_WEIGHT_BYTES // max(weights, 1)))
    return [(cores + lane) // count for lane in range(count)]
