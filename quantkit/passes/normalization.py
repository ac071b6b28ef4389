"""Make a model take raw pixels, with their normalization folded into its first weights.

The normalization is carried through the ops that it commutes with, to the first that can absorb
it. A zero that the source pads with stands for the mean pixel, so that is what is padded with.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.ir import Array, Graph, Model, Names, Node, Tensor
from quantkit.ir.edges import Normalization
from quantkit.ops import RESHAPES, SHAPE_READERS, weight_tensor
from quantkit.passes.padding import same_padding

# Each result is a weighted mean of the pixels of one channel. A pool does not count its padding.
_RESAMPLING = frozenset(
    {"AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"}
)


@dataclass(frozen=True)
class _Owed:
    """The source's tensor is ((this one - mean) / std).take(order, axis). `axis` is negative.

    Where all channels are treated alike, the arrays have one element.
    """

    axis: int
    mean: Array
    std: Array
    order: Array

    @classmethod
    def of(cls, normalization: Normalization, channels: int, axis: int) -> "_Owed":
        order = normalization.order(channels)
        mean, std = (np.resize(x, channels)[order] for x in (normalization.mean, normalization.std))
        owed = cls(axis, mean, std, order)
        alike = not (owed.swaps or np.ptp(mean) or np.ptp(std))
        return cls(-1, mean[:1], std[:1], order[:1]) if alike else owed

    @property
    def swaps(self) -> bool:
        return bool((np.diff(self.order) < 0).any())

    def along_axis(self, values: Array) -> Array:
        return values.astype(np.float32).reshape(-1, *[1] * (-1 - self.axis))

    def in_rows_of(self, size: int) -> "_Owed | None":
        """The same, for a last axis that holds whole pixels in a row."""
        channels = self.order.size
        if channels == 1:
            return self
        if self.axis != -1 or size <= 0 or size % channels:
            return None
        order = np.arange(size).reshape(-1, channels)[:, self.order].reshape(-1)
        return _Owed(-1, np.resize(self.mean, size), np.resize(self.std, size), order)


def fold_normalization(
    model: Model, normalization: Normalization, channel_axes: Mapping[str, int]
) -> None:
    """For the inputs whose tensors `channel_axes` names."""
    names = Names.of(model)
    for graph in (signature.graph for signature in model.signatures):
        folder = _Folder(graph, names)
        for tensor in graph.inputs:
            if (axis := channel_axes.get(tensor.name)) is not None:
                # A grey image may have an unknown batch size in the channels' place.
                channels = max(_shape(tensor)[axis], 1)
                folder.settle(tensor, _Owed.of(normalization, channels, axis))
        model.notes += [note for note in dict.fromkeys(folder.notes) if note not in model.notes]


class _Folder:
    def __init__(self, graph: Graph, names: Names) -> None:
        self.graph, self.names = graph, names
        self.notes: list[str] = []

    def settle(self, tensor: Tensor, owed: _Owed) -> None:
        """Make every use of `tensor` give what it gave in the source."""
        readers = [node for node in tensor.readers if node.op not in SHAPE_READERS]
        if owed.mean.any() and -1 in _shape(tensor) and any(map(_pads_with_zeros, readers)):
            # A border of constants needs every size.
            self.settle(self.apply(tensor, "SUB", owed.along_axis(owed.mean)), _centred(owed))
            self.notes.append(
                "The image is padded and has unknown sizes, so one SUB takes off the mean. "
                "With --input-shape that is folded in too."
            )
            return
        left = [
            node
            for node in readers
            if tensor in node.inputs[1:] or not self.absorbed_by(node, owed)
        ]
        if left or tensor.is_returned:
            self.compute(tensor, owed, left)

    def absorbed_by(self, node: Node, owed: _Owed) -> bool:
        if node.op in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
            return self.into_weights(node, owed)
        after = _carried_through(node, owed)
        if after is None:
            return False
        result = node.outputs[0]
        if owed.mean.any() and _pads_with_zeros(node):
            border = self.bordered(node, np.asarray(node.input(1).data).tolist(), owed).producer
            assert border is not None
            self.graph.nodes = [other for other in self.graph.nodes if other is not node]
            border.outputs = [result]
        self.settle(result, after)
        return True

    def into_weights(self, node: Node, owed: _Owed) -> bool:
        tensor, bias = weight_tensor(node), node.optional_input(2)
        if tensor is None or (bias and bias.data is None) or owed.axis != -1:
            return False
        weights, depthwise = np.asarray(tensor.data, np.float64), node.op == "DEPTHWISE_CONV_2D"
        if depthwise:
            each = weights.shape[-1] // owed.order.size
            mean, std = np.repeat(owed.mean, each), np.repeat(owed.std, each)
            if owed.swaps:
                return False
        elif rows := owed.in_rows_of(weights.shape[-1]):
            mean, std = rows.mean, rows.std
            weights = weights[..., rows.order] if rows.swaps else weights
        else:
            return False
        if owed.mean.any() and _pads_with_zeros(node):
            node.set_input(0, self.bordered(node, same_padding(node, node.input(0)), owed))
            node.options["padding"] = "VALID"
        weights = weights / std
        node.set_input(1, self.constant(tensor.name, weights))
        if owed.mean.any():
            summed = (0, 1, 2) if depthwise else tuple(range(1, weights.ndim))
            shift = (0 if bias is None else np.asarray(bias.data)) - (weights * mean).sum(summed)
            node.set_input(2, self.constant(bias.name if bias else f"{node.name}/bias", shift))
        return True

    def bordered(self, node: Node, paddings: Sequence[Sequence[int]], owed: _Owed) -> Tensor:
        """Its input within a border of the mean pixel. No pad op takes a value for each channel."""
        tensor = node.input(0)
        for axis, sides in enumerate(paddings):
            if not any(sides):
                continue
            shape = _shape(tensor)
            before, after, whole = (
                (*shape[:axis], size, *shape[axis + 1 :])
                for size in (*sides, shape[axis] + sum(sides))
            )
            strips = [np.broadcast_to(owed.along_axis(owed.mean), s) for s in (before, after)]
            pieces = [self.constant("mean_pixels", x) if x.size else None for x in strips]
            result = Tensor(self.names.fresh(f"{node.input(0).name}/padded"), "float32", whole)
            operands = filter(None, [pieces[0], tensor, pieces[1]])
            border = Node("CONCATENATION", operands, [result], {"axis": axis})
            border.sources = list(node.sources)
            self.graph.insert_before(node, [border])
            tensor = result
        return tensor

    def compute(self, tensor: Tensor, owed: _Owed, readers: list[Node]) -> None:
        """Normalize with ops, for the readers that have no weights to do it."""
        result = tensor
        steps = [
            ("SUB", owed.along_axis(owed.mean), owed.mean.any()),
            ("MUL", owed.along_axis(1 / owed.std), (owed.std != 1).any()),
            ("GATHER", owed.order.astype(np.int32), owed.swaps),
        ]
        for op, operand, _ in (step for step in steps if step[2]):
            options = {"axis": len(_shape(tensor)) + owed.axis} if op == "GATHER" else {}
            result = self.apply(result, op, operand, readers, **options)
        if result is not tensor:
            reader = f"{readers[0].op} {readers[0].name!r}" if readers else "an output"
            self.notes.append(
                f"The normalization cannot be folded into {reader}, so ops before it compute it."
            )

    def apply(
        self,
        tensor: Tensor,
        op: str,
        operand: Array,
        readers: Sequence[Node] | None = None,
        **options: int,
    ) -> Tensor:
        """Put an op between `tensor` and its readers, or only those given, and the outputs."""
        result = replace(tensor, name=self.names.fresh(f"{tensor.name}/{op.lower()}"))
        for reader in tensor.readers if readers is None else readers:
            reader.inputs = [result if t is tensor else t for t in reader.inputs]
        self.graph.outputs = [result if t is tensor else t for t in self.graph.outputs]
        constant = Tensor.constant(self.names.fresh(f"{result.name}/const"), operand)
        node = Node(op, [tensor, constant], [result], options)
        node.sources = [result.name]
        if tensor.producer:
            self.graph.insert_after(tensor.producer, [node])
        else:
            self.graph.nodes = [node, *self.graph.nodes]
        return result

    def constant(self, name: str, values: Array) -> Tensor:
        return Tensor.constant(self.names.fresh(name), np.ascontiguousarray(values, np.float32))


def _carried_through(node: Node, owed: _Owed) -> _Owed | None:
    """What its result owes, if the op can as well be done to raw pixels."""
    if node.op in RESHAPES:
        return owed.in_rows_of(shape[-1]) if (shape := node.outputs[0].shape) else None
    if node.op in _RESAMPLING:
        return owed if owed.axis == -1 and node.activation == "NONE" else None
    if node.op not in ("TRANSPOSE", "PAD", "MIRROR_PAD") or (data := node.input(1).data) is None:
        return None
    if node.op != "TRANSPOSE":
        return owed if owed.order.size == 1 or not data[owed.axis].any() else None
    order = (data % data.size).tolist()
    axis = order.index(data.size + owed.axis) - data.size
    return owed if owed.order.size == 1 else replace(owed, axis=axis)


def _pads_with_zeros(node: Node) -> bool:
    if node.op in ("CONV_2D", "DEPTHWISE_CONV_2D") and node.options.get("padding") != "VALID":
        return any(map(any, same_padding(node, node.input(0))))
    return node.op == "PAD" and bool(np.any(node.input(1).data))


def _centred(owed: _Owed) -> _Owed:
    return replace(owed, mean=np.zeros_like(owed.mean))


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tensor.shape or ()
