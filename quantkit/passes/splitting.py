"""Return the parts of a joined output as outputs of their own, so that each has its own scale.

The parts of an output lie along one of its axes: concatenated in order, they give it back.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.ir import Array, GraphBuilder, Model, Names, Node, Signature, Tensor
from quantkit.ir.pins import Pin, pins_among
from quantkit.ops import RESHAPES
from quantkit.passes.dead_code import prune

_ELEMENTWISE = frozenset(
    {"ADD", "CAST", "DIV", "EXP", "LOGISTIC", "MAXIMUM", "MINIMUM", "MUL", "RELU", "RELU6"}
    | {"SUB", "TANH"}
)
# More than these are the steps of an unrolled loop.
_MOST_PARTS = 32
# Ops to follow back from an output. Real heads need a handful.
_DEEPEST = 64
# Stands for an unknown size: a prime that no known size shares.
_UNKNOWN = 2**61 - 1


@dataclass(frozen=True)
class _Join:
    axis: int
    parts: list[Tensor]

    @property
    def sizes(self) -> list[int]:
        return [_shape(part)[self.axis] for part in self.parts]


class _Inseparable(Exception):
    """There is a join, and this is why its parts cannot be returned."""


def split_outputs(model: Model, whole: Collection[str]) -> None:
    """A joined float output NAME becomes NAME_0, NAME_1, ..., unless it is one of `whole`."""
    names = Names.of(model)
    notes = [note for s in model.signatures for note in _split_signature(s, whole, names)]
    model.notes += dict.fromkeys(
        notes or ["--split-outputs changed nothing: no float output ends in a concatenation."]
    )
    prune(model)


def _split_signature(signature: Signature, whole: Collection[str], names: Names) -> list[str]:
    splitter, notes = _Splitter(signature, names), []
    outputs: list[tuple[str, Tensor]] = []
    for name in sorted(signature.outputs, key=signature.outputs.__getitem__):
        tensor = signature.output_tensors()[name]
        try:
            join = splitter.join(tensor, _DEEPEST, last=True) if tensor.is_float else None
            if join and name in whole:
                raise _Inseparable("it is fed back as state")
        except _Inseparable as reason:
            join = None
            notes.append(f"Output {name!r} was not split: {reason}.")
        if join is None:
            outputs.append((name, tensor))
            continue
        parts = [(f"{name}_{index}", part) for index, part in enumerate(join.parts)]
        outputs += [(label, splitter.returned(part, label, name)) for label, part in parts]
        listed = ", ".join(f"{label} {list(_shape(part))}" for label, part in parts)
        notes.append(f"Output {name!r} was split along axis {join.axis}: {listed}.")
    labels = [label for label, _ in outputs]
    if clash := next((label for label in labels if labels.count(label) > 1), None):
        raise QuantkitError(
            f"--split-outputs would call a part {clash!r}, which is the name of another output. "
            "Rename that output in the model, or leave it out with --outputs."
        )
    signature.graph.outputs = [tensor for _, tensor in outputs]
    signature.outputs = {label: index for index, label in enumerate(labels)}
    return notes


class _Splitter:
    """Repeats, for each part, the ops that follow a join. What it adds in vain is pruned."""

    def __init__(self, signature: Signature, names: Names) -> None:
        self.builder = GraphBuilder(names=names)
        self.graph = self.builder.graph = signature.graph
        self.taken = set(self.graph.outputs)

    def join(self, tensor: Tensor, depth: int, last: bool) -> _Join | None:
        """Only the `last` join is looked for behind arithmetic: a part that was scaled is one."""
        node = tensor.producer
        if node is None or not depth or not tensor.shape:
            return None
        if node.op in ("CONCATENATION", "PACK"):
            return self.joined_by(node, depth)
        computed = [operand for operand in node.operands if operand.data is None]
        if node.op in RESHAPES:
            source, repeat = node.input(0), self.reshaped
        elif pins := pins_among([node]):
            source, repeat = pins[0].source, self.pinned
        elif node.op == "TRANSPOSE" and len(computed) == 1 and node.input(1).data is not None:
            source, repeat = node.input(0), self.transposed
        elif last and node.op in _ELEMENTWISE and [t.shape for t in computed] == [tensor.shape]:
            source, repeat = computed[0], self.computed
        else:
            return None
        join = self.join(source, depth - 1, last)
        return join and repeat(join, node)

    def joined_by(self, node: Node, depth: int) -> _Join | None:
        shape, pieces = _shape(node.outputs[0]), node.operands
        axis = node.options.get("axis", 0) % len(shape)
        if any(piece.shape is None for piece in pieces) or node.activation != "NONE":
            return None
        if len(pieces) > _MOST_PARTS:
            raise _Inseparable(f"it joins {len(pieces)} parts, and the limit is {_MOST_PARTS}")
        if node.op == "PACK":
            one = _resized(shape, axis, 1)
            pieces = [self.add(node, "EXPAND_DIMS", [p, np.int32(axis)], one) for p in pieces]
        pieces = [piece for piece in pieces if 0 not in _shape(piece)]
        # Halving the depth keeps the walk short where joins read joins.
        inner = [self.inner_join(piece, depth // 2) for piece in pieces]
        if across := self.across(node, axis, inner):
            return across
        parts = [
            part
            for piece, join in zip(pieces, inner, strict=True)
            for part in (join.parts if join and join.axis == axis else [piece])
        ]
        return _Join(axis, parts if len(parts) <= _MOST_PARTS else pieces) if parts[1:] else None

    def inner_join(self, piece: Tensor, depth: int) -> _Join | None:
        try:
            return self.join(piece, depth, last=False)
        except _Inseparable:
            return None

    def across(self, node: Node, axis: int, inner: Sequence[_Join | None]) -> _Join | None:
        """Of a grid of parts, the short side has the quantities, and the long one the anchors."""
        joins, shape = [join for join in inner if join], _shape(node.outputs[0])
        if len(joins) < len(inner) or len({(join.axis, *join.sizes) for join in joins}) != 1:
            return None
        other, sizes = joins[0].axis, joins[0].sizes
        shorter = shape[axis] < 0 or shape[other] < shape[axis]
        if other == axis or -1 in sizes or not (shorter or len(joins) == 1):
            return None
        columns = zip(*(join.parts for join in joins), strict=True)
        parts = [
            self.add(node, "CONCATENATION", column, _resized(shape, other, size), axis=axis)
            for column, size in zip(columns, sizes, strict=True)
        ]
        return _Join(other, parts)

    def reshaped(self, join: _Join, node: Node) -> _Join:
        before, after = _shape(node.input(0)), _shape(node.outputs[0])
        if before.count(-1) > 1 or after.count(-1) != before.count(-1):
            raise _Inseparable(f"{node.name!r} reshapes unknown sizes. Fix them with --input-shape")
        old, new = _with_unknown(before, after), _with_unknown(after, before)
        leading, trailing = math.prod(old[: join.axis]), math.prod(old[join.axis + 1 :])
        for axis in range(len(new)):
            step = math.prod(new[axis + 1 :])
            runs = [trailing * abs(size) for size in join.sizes]
            if math.prod(new[:axis]) == leading and not any(run % step for run in runs):
                sizes = [-1 if after[axis] < 0 else run // step for run in runs]
                shapes = [_resized(after, axis, size) for size in sizes]
                pairs = zip(join.parts, shapes, strict=True)
                return _Join(axis, [self.reshape(node, part, shape) for part, shape in pairs])
        raise _Inseparable(f"{node.name!r} interleaves its parts. End before that with --outputs")

    def transposed(self, join: _Join, node: Node) -> _Join:
        order = np.asarray(node.input(1).data, np.int32) % len(_shape(node.input(0)))
        parts = [self.transpose(node, part, order) for part in join.parts]
        return _Join(order.tolist().index(join.axis), parts)

    def computed(self, join: _Join, node: Node) -> _Join:
        axis = join.axis - len(_shape(node.outputs[0]))
        cut = [t for t in node.operands if len(_shape(t)) >= -axis and t.data is not None]
        cut = [t for t in cut if _shape(t)[axis] > 1]
        if cut and -1 in join.sizes:
            raise _Inseparable("its parts have unknown sizes. Fix them with --input-shape")
        ends = np.cumsum(join.sizes)[:-1]
        slices = {t: np.split(np.asarray(t.data), ends, axis) for t in cut}
        parts = []
        for index, part in enumerate(join.parts):
            new = {t: part for t in node.operands if t.data is None}
            new |= {t: self.builder.constant(slices[t][index].copy(), t.name) for t in cut}
            result = node.outputs[0]
            new[result] = self.builder.tensor(result.name, part.shape, result.dtype)
            self.graph.append(node.copy(new))
            parts.append(new[result])
        return _Join(join.axis, parts)

    def pinned(self, join: _Join, node: Node) -> _Join:
        """A part keeps a pin of its own instead, unless this one clips it, as for a ReLU."""
        (pin,), parts = pins_among([node]), []
        for part in join.parts:
            new = {pin.source: part}
            for step in () if _is_pinned_within(part, pin) else pin:
                old = step.outputs[0]
                new[old] = self.builder.tensor(old.name, part.shape, old.dtype)
                new[old].quantization = old.quantization
                self.graph.append(step.copy(new))
            parts.append(new.get(pin.result, part))
        return _Join(join.axis, parts)

    def returned(self, part: Tensor, name: str, joined: str) -> Tensor:
        """Runtimes expect each output to be a tensor of its own, which an op writes."""
        if part.producer is None or part in self.taken:
            shape = _shape(part)
            op, operand = ("TRANSPOSE", range(len(shape))) if -1 in shape else ("RESHAPE", shape)
            part = self.builder.add(op, [part, np.array(operand, np.int32)], shape, name=name)
        else:
            part.name = self.builder.names.fresh(name)
        assert part.producer is not None
        part.producer.sources += [name, joined]
        self.taken.add(part)
        return part

    def reshape(self, node: Node, part: Tensor, shape: tuple[int, ...]) -> Tensor:
        while part.producer and part.producer.op in RESHAPES:
            part = part.producer.input(0)
        if part.shape == shape:
            return part
        return self.add(node, "RESHAPE", [part, np.array(shape, np.int32)], shape)

    def transpose(self, node: Node, part: Tensor, order: Array) -> Tensor:
        earlier = part.producer
        if earlier and earlier.op == "TRANSPOSE" and (first := earlier.input(1).data) is not None:
            part, order = earlier.input(0), (first[order] % order.size).astype(np.int32)
        if order.tolist() == sorted(order):
            return part
        return self.add(node, "TRANSPOSE", [part, order], [_shape(part)[axis] for axis in order])

    def add(
        self,
        like: Node,
        op: str,
        inputs: Sequence[Tensor | Array | np.int32],
        shape: Sequence[int],
        **options: int,
    ) -> Tensor:
        result = self.builder.add(op, inputs, shape, like.outputs[0].dtype, like.name, **options)
        self.graph.nodes[-1].sources = list(like.sources)
        return result


def _is_pinned_within(tensor: Tensor, outer: Pin) -> bool:
    """Give or take a step, since each range is moved to make zero a level."""
    node = tensor.producer
    while node and node.op in (*RESHAPES, "TRANSPOSE"):
        node = node.input(0).producer
    if node and node.op == "CONCATENATION":
        return all(_is_pinned_within(piece, outer) for piece in node.operands)
    if not node or not (pins := pins_among([node])):
        return False
    (low, high), (least, most), step = pins[0].interval, outer.interval, outer.parameters[0]
    return least - step <= low and high <= most + step


def _shape(tensor: Tensor) -> tuple[int, ...]:
    return tensor.shape or ()


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _with_unknown(shape: tuple[int, ...], other: tuple[int, ...]) -> list[int]:
    """With a number for its unknown size, such that it holds as many values as `other`."""
    return [_UNKNOWN * abs(math.prod(other)) if size < 0 else size for size in shape]
