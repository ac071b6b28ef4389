"""Find the runs of elementwise ops that are a function of one tensor, and evaluate them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from quantkit.ir import Array, Node, Tensor
from quantkit.passes.elementwise import ELEMENTWISE, evaluate_elementwise
from quantkit.passes.fusion.editor import Editor, has_plain_tensors

_MOST_OPS = 96


@dataclass(frozen=True)
class Curve:
    """`nodes` are in order, and the last one's result depends on `source` and scalars alone."""

    source: Tensor
    nodes: tuple[Node, ...]

    def at(self, points: Array) -> Array:
        found = {self.source: points}
        with np.errstate(all="ignore"):
            for node in self.nodes:
                operands = [found[x] if x.data is None else _scalar(x.data) for x in node.operands]
                found[node.outputs[0]] = evaluate_elementwise(node, operands)
        return found[self.nodes[-1].outputs[0]]


def _scalar(data: Array) -> Array:
    return np.asarray(data.flat[0], np.float64 if data.dtype.kind == "f" else data.dtype)


def is_step(node: Node) -> bool:
    """Whether it treats every value alike, and keeps the shape."""
    if node.op not in ELEMENTWISE or not has_plain_tensors(node):
        return False
    computed = [tensor for tensor in node.operands if tensor.data is None]
    constants = [tensor.data for tensor in node.operands if tensor.data is not None]
    return (
        bool(computed)
        and all(tensor.shape == node.outputs[0].shape for tensor in computed)
        and all(data.size and (data == data.flat[0]).all() for data in constants)
        and (node.activation == "NONE" or node.activation in ELEMENTWISE)
    )


def curves_ending_in(editor: Editor, last: Node, most: int = _MOST_OPS) -> Iterator[Curve]:
    """From the shortest to the longest, of at `most` ops."""
    if not is_step(last) or not last.outputs[0].is_float:
        return
    nodes, loose = [last], dict.fromkeys(x for x in last.operands if x.data is None)
    while len(nodes) <= most:
        if len(loose) == 1 and (source := next(iter(loose))).is_float:
            yield Curve(source, tuple(reversed(nodes)))
        steps = [node for x in loose if (node := x.producer) and _may_join(editor, node)]
        # One that leads to another loose end has to wait until that has been followed.
        step = next((node for node in steps if not _leads_to(node, loose, most)), None)
        # Two loose ends that no step leads back from can never meet.
        if step is None or len(loose) - len(steps) > 1:
            return
        nodes.append(step)
        del loose[step.outputs[0]]
        loose |= dict.fromkeys(x for x in step.operands if x.data is None)


def _may_join(editor: Editor, node: Node) -> bool:
    return editor.matches(node, ELEMENTWISE, activated=True) and is_step(node)


def _leads_to(start: Node, ends: Collection[Tensor], most: int) -> bool:
    reached, seen = [start], {start}
    for node in reached if len(ends) > 1 else ():
        readers = [x for x in node.outputs[0].readers if x.op in ELEMENTWISE and x not in seen]
        if any(reader.outputs[0] in ends for reader in readers):
            return True
        seen.update(readers)
        reached += readers if len(reached) < most else []
    return False
