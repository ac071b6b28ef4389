"""Give a fixed shape to the way that a lowered loop collects its outputs.

TensorFlow writes item i of a list as concat(list[:i], item, list[i + 1:]). The two slices change
size on each iteration, which TFLite Micro and Vela cannot follow.
"""

import numpy as np

from quantkit.ir import Model, Names, Node, Tensor

_Producers = dict[Tensor, Node]


def fuse_list_writes(model: Model) -> bool:
    """Turn each such write into a DYNAMIC_UPDATE_SLICE. The slices are left for `prune`."""
    names, changed = Names.of(model), False
    for graph in model.graphs:
        producers, nodes = graph.producers(), []
        for node in graph.nodes:
            if found := _list_and_index(node, producers):
                items, index = found
                rank = len(items.allocated_shape)
                zeros = Tensor.constant(names.fresh(f"{node.name}/zeros"), np.zeros(rank - 1, "i4"))
                start = Tensor(names.fresh(f"{node.name}/start"), "int32", (rank,))
                nodes.append(Node("CONCATENATION", [index, zeros], [start], {"axis": 0}))
                node = Node("DYNAMIC_UPDATE_SLICE", [items, node.input(1), start], node.outputs)
                node.outputs[0].shape, changed = items.shape, True
            nodes.append(node)
        graph.nodes = nodes
    return changed


def _list_and_index(node: Node, producers: _Producers) -> tuple[Tensor, Tensor] | None:
    """The list that a node writes one item of, and the item's index as a vector of one."""
    if node.op != "CONCATENATION" or len(node.inputs) != 3 or node.options.get("axis", 0) != 0:
        return None
    before, after = (_made_by("SLICE", node.input(i), producers) for i in (0, 2))
    if not before or not after or before.input(0) is not after.input(0):
        return None
    items = before.input(0)
    if not items.shape or -1 in items.shape or node.input(1).shape != (1, *items.shape[1:]):
        return None
    end, resume = _leading(before.input(2), -1, producers), _leading(after.input(1), 0, producers)
    if end and resume and _is_all(before.input(1), 0) and _is_all(after.input(2), -1):
        return (items, end) if _is_successor(resume, end, producers) else None
    return None


def _leading(vector: Tensor, rest: int, producers: _Producers) -> Tensor | None:
    """The i in a vector that is computed as [i, rest, rest, ...]."""
    joined = _made_by("CONCATENATION", vector, producers)
    if joined and len(joined.inputs) == 2 and _is_all(joined.input(1), rest):
        first = joined.input(0)
        return first if first.shape == (1,) and first.dtype == "int32" else None
    return None


def _is_successor(later: Tensor, earlier: Tensor, producers: _Producers) -> bool:
    def unwrapped(tensor: Tensor) -> Tensor:
        reshape = _made_by("RESHAPE", tensor, producers)
        return reshape.input(0) if reshape else tensor

    add = _made_by("ADD", unwrapped(later), producers)
    return add is not None and add.input(0) is unwrapped(earlier) and _is_all(add.input(1), 1)


def _made_by(op: str, tensor: Tensor, producers: _Producers) -> Node | None:
    node = producers.get(tensor)
    return node if node and node.op == op else None


def _is_all(tensor: Tensor, value: int) -> bool:
    return tensor.data is not None and bool((tensor.data == value).all())
