"""A rule writes one result, so SPLIT, SPLIT_V and UNPACK first become a slice for each."""

from collections.abc import Callable

import numpy as np

from quantkit.ir import Model, Names, Node, Tensor
from quantkit.passes.dead_code import prune
from quantkit.passes.fusion.editor import Editor
from quantkit.passes.respelling.draft import shape_of, values


def slice_splits(model: Model, declines: Callable[[Node], bool]) -> None:
    editor = Editor(model, Names.of(model))
    for node in filter(declines, editor.nodes("SPLIT", "SPLIT_V", "UNPACK")):
        _split_into_slices(editor, node)
    prune(model)


def _split_into_slices(editor: Editor, node: Node) -> None:
    x = node.input(1 if node.op == "SPLIT" else 0)
    given = {"SPLIT": node.input(0), "SPLIT_V": node.inputs[-1]}.get(node.op)
    if not all(map(_can_be_sliced, node.tensors)) or (given and given.data is None):
        return
    shape = shape_of(x)
    axis = (values(given).item() if given else node.options.get("axis", 0)) % len(shape)
    begin, end, slices = [0] * len(shape), list(shape), []
    for part in node.outputs:
        end[axis] = begin[axis] + (shape_of(part)[axis] if given else 1)
        bounds = (editor.constant(node, np.array(v), "int32") for v in (begin, end, [1] * len(end)))
        options = {} if given else {"shrink_axis_mask": 1 << axis}
        slices.append(Node("STRIDED_SLICE", [x, *bounds], [part], options))
        begin[axis] = end[axis]
    node.graph.replace_node(node, slices)


def _can_be_sliced(tensor: Tensor) -> bool:
    return tensor.shape is not None and all(size > 0 for size in tensor.shape)
