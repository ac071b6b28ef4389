"""Give a fixed shape to the way that a lowered loop collects its outputs.

TensorFlow writes item i of a list as concat(list[:i], item, list[i + 1:]). The two slices change
size on each iteration, which TFLite Micro and Vela cannot follow.
"""

import numpy as np

from quantkit.ir import Model, Names, Node, Tensor


def fuse_list_writes(model: Model) -> bool:
    """Turn each such write into a DYNAMIC_UPDATE_SLICE. The slices are left for `prune`."""
    names, changed = Names.of(model), False
    for node in list(model.nodes()):
        if found := _list_and_index(node):
            items, index = found
            rank = len(items.allocated_shape)
            zeros = Tensor.constant(names.fresh(f"{node.name}/zeros"), np.zeros(rank - 1, "i4"))
            start = Tensor(names.fresh(f"{node.name}/start"), "int32", (rank,))
            position = Node("CONCATENATION", [index, zeros], [start], {"axis": 0})
            update = Node("DYNAMIC_UPDATE_SLICE", [items, node.input(1), start], node.outputs)
            node.graph.replace_node(node, [position, update])
            node.outputs[0].shape, changed = items.shape, True
    return changed


def _list_and_index(node: Node) -> tuple[Tensor, Tensor] | None:
    """The list that a node writes one item of, and the item's index as a vector of one."""
    if node.op != "CONCATENATION" or len(node.inputs) != 3 or node.options.get("axis", 0) != 0:
        return None
    before, after = (_made_by("SLICE", node.input(i)) for i in (0, 2))
    if not before or not after or before.input(0) is not after.input(0):
        return None
    items = before.input(0)
    if not items.shape or -1 in items.shape or node.input(1).shape != (1, *items.shape[1:]):
        return None
    end, resume = _leading(before.input(2), -1), _leading(after.input(1), 0)
    if end and resume and _is_all(before.input(1), 0) and _is_all(after.input(2), -1):
        return (items, end) if _is_successor(resume, end) else None
    return None


def _leading(vector: Tensor, rest: int) -> Tensor | None:
    """The i in a vector that is computed as [i, rest, rest, ...]."""
    joined = _made_by("CONCATENATION", vector)
    if joined and len(joined.inputs) == 2 and _is_all(joined.input(1), rest):
        first = joined.input(0)
        return first if first.shape == (1,) and first.dtype == "int32" else None
    return None


def _is_successor(later: Tensor, earlier: Tensor) -> bool:
    def unwrapped(tensor: Tensor) -> Tensor:
        reshape = _made_by("RESHAPE", tensor)
        return reshape.input(0) if reshape else tensor

    add = _made_by("ADD", unwrapped(later))
    return add is not None and add.input(0) is unwrapped(earlier) and _is_all(add.input(1), 1)


def _made_by(op: str, tensor: Tensor) -> Node | None:
    node = tensor.producer
    return node if node and node.op == op else None


def _is_all(tensor: Tensor, value: int) -> bool:
    return tensor.data is not None and bool((tensor.data == value).all())
