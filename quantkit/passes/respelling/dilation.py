"""TensorFlow spells a dilated convolution as a plain one between moves of space to the batch."""

from typing import Any

from quantkit.ir import Node, Tensor
from quantkit.ops import RESHAPES
from quantkit.passes.respelling.draft import Draft, count, known, shape_of, values


def convolution(draft: Draft, node: Node) -> Tensor | None:
    """From the BATCH_TO_SPACE_ND at its end."""
    layer = _behind_relabels(draft, node.input(0), "CONV_2D", "DEPTHWISE_CONV_2D")
    start = layer and _behind_relabels(draft, layer.input(0), "SPACE_TO_BATCH_ND")
    if not layer or not start or not _is_plain(layer):
        return None
    blocks = values(node.input(1)).tolist()
    ends = (start.outputs[0], layer.input(0)), (node.input(0), layer.outputs[0])
    if blocks != values(start.input(1)).tolist() or len(shape_of(node.input(0))) != len(blocks) + 2:
        return None
    if any(_as_image(shape_of(outer)) != inner.shape for outer, inner in ends):
        return None
    x = draft.reshape(start.input(0), _as_image(shape_of(start.input(0))))
    margins = (values(start.input(2)) - values(node.input(2))).tolist()
    for axis, (before, after) in enumerate(margins, 3 - len(blocks)):
        kept = range(max(-before, 0), shape_of(x)[axis] + min(after, 0))
        x = draft.pad(draft.slice(x, axis, kept), axis, max(before, 0), max(after, 0))
    down, across = [1, *blocks][-2:]
    options: dict[str, Any] = layer.options | {
        "dilation_h_factor": down,
        "dilation_w_factor": across,
    }
    shape = shape_of(node.outputs[0])
    y = draft.op(layer.op, x, *layer.inputs[1:], shape=_as_image(shape), **options)
    return draft.reshape(y, shape)


def _behind_relabels(draft: Draft, tensor: Tensor, *ops: str) -> Node | None:
    while move := draft.editor.producer(tensor, *RESHAPES):
        tensor = move.input(0)
    node = tensor.producer
    is_alone = draft.editor.only_reader(tensor)
    return node if node and is_alone and draft.editor.matches(node, ops, activated=True) else None


def _is_plain(layer: Node) -> bool:
    names = ("stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor")
    steps = {layer.options.get(name, 1) for name in names}
    return steps == {1} and layer.options.get("padding") == "VALID"


def _as_image(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[0], 1, *shape[1:]) if len(shape) == 3 else shape


def space_to_batch(draft: Draft, node: Node) -> Tensor:
    x, blocks = node.input(0), values(node.input(1)).tolist()
    for axis, (before, after) in enumerate(values(node.input(2)).tolist(), 1):
        x = draft.pad(x, axis, before, after)
    shape = list(known(*shape_of(x)))
    for axis, block in reversed(list(enumerate(blocks, 1))):
        shape[axis] //= block
        outer, inner = count(shape[: axis + 1]), count(shape[axis + 1 :])
        x = draft.transpose(draft.reshape(x, (1, outer, block, inner)), (0, 2, 1, 3))
        shape[0] *= block
    return draft.reshape(x, shape)


def batch_to_space(draft: Draft, node: Node) -> Tensor:
    x, shape = node.input(0), list(known(*shape_of(node.input(0))))
    for axis, block in enumerate(values(node.input(1)).tolist(), 1):
        shape[0] //= block
        outer, inner = count(shape[: axis + 1]), count(shape[axis + 1 :])
        x = draft.transpose(draft.reshape(x, (1, block, outer, inner)), (0, 2, 1, 3))
        shape[axis] *= block
    x = draft.reshape(x, shape)
    for axis, (before, after) in enumerate(values(node.input(2)).tolist(), 1):
        x = draft.slice(x, axis, range(before, shape[axis] - after))
    return x
