"""Write the ops that are to replace a node, without yet touching the model."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from quantkit.ir import Array, Node, Tensor
from quantkit.ir.schema import TYPE_CODES
from quantkit.ops import op_names
from quantkit.passes.fusion.editor import ACTIVATIONS, TAKES_ACTIVATION, Editor
from quantkit.passes.respelling.rule import Demand, Respelling, Shortfall

Shape: TypeAlias = Sequence[int]
# A number takes the type of the op's result, and a list is of int32.
Operand: TypeAlias = Tensor | Array | float | list[Any] | None


class UnspellableError(Exception):
    """A size that the spelling needs is not known, or the target lacks an op of it too."""


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    if tensor.shape is None or 0 in tensor.shape:
        raise UnspellableError
    return tensor.shape


def known(*sizes: int) -> tuple[int, ...]:
    if -1 in sizes:
        raise UnspellableError
    return sizes


def count(sizes: Iterable[int]) -> int:
    """Their product, or -1 if one is unknown."""
    sizes = list(sizes)
    return -1 if -1 in sizes else math.prod(sizes)


def around(shape: Shape, axis: int) -> tuple[int, int, int]:
    """The shape with the axes before this one merged, and those after."""
    return count(shape[:axis]), shape[axis], count(shape[axis + 1 :])


def values(tensor: Tensor) -> Array:
    if tensor.data is None:
        raise UnspellableError
    return tensor.data


class Draft:
    """An op that the target lacks is itself respelled as it is added, by one of `rules`.

    Those among `left_for_later` may stay lacking.
    """

    def __init__(
        self,
        editor: Editor,
        node: Node,
        demand: Demand,
        rules: Sequence[Respelling] = (),
        left_for_later: Collection[str] = (),
    ) -> None:
        self.editor, self.node, self.demand = editor, node, demand
        self._rules, self._left_for_later = rules, left_for_later
        self._producers: dict[Tensor, Node] = {}
        self._constants: set[Tensor] = set()
        self._to_beat = Shortfall.REFUSED
        self._writing: list[Respelling] = []
        self.used: list[Respelling] = []

    def attempt(self, rule: Respelling, node: Node, to_beat: Shortfall) -> Tensor | None:
        """The node's result by this rule, if each op of that falls less short than `to_beat`."""
        outer, self._to_beat, used = self._to_beat, to_beat, len(self.used)
        self._writing.append(rule)
        try:
            result = rule.write(self, node)
            if result and not rule.activates:
                result = self._activated(result, node.activation)
        except UnspellableError:
            result = None
        self._to_beat = outer
        self._writing.pop()
        self.used = [*self.used, rule] if result else self.used[:used]
        return result

    def commit(self, result: Tensor) -> list[Node]:
        """Put the ops in the model. The node itself becomes the last; the others are returned."""
        if result not in self._producers:
            result = self._add(self._reshaping(result, shape_of(result)))
        editor, node, last = self.editor, self.node, self._producers[result]
        real, added = dict[Tensor, Tensor](), []
        for step in self._needed_for(result):
            for tensor in step.operands:
                if tensor in self._constants and tensor not in real:
                    real[tensor] = editor.constant(node, values(tensor), tensor.dtype)
            inputs = [tensor and real.get(tensor, tensor) for tensor in step.inputs]
            if step is last:
                node.options = {}
                editor.rewrite(node, step.op, inputs, **step.options)
            else:
                new = editor.insert(node, step.op, inputs, like=step.outputs[0])
                new.options, real[step.outputs[0]] = step.options, new.outputs[0]
                added.append(new)
        return added

    def _needed_for(self, result: Tensor) -> list[Node]:
        needed, steps = {result}, []
        for tensor, step in reversed(self._producers.items()):
            if tensor in needed:
                needed.update(step.operands)
                steps.append(step)
        return steps[::-1]

    def producer(self, tensor: Tensor, *ops: str) -> Node | None:
        """The op that writes a tensor, in the draft or the model, if it is one of `ops`."""
        if (node := self._producers.get(tensor)) is None:
            return self.editor.producer(tensor, *ops, alone=False)
        return node if node.op in ops and node.activation == "NONE" else None

    def any_producer(self, tensor: Tensor) -> Node | None:
        return self._producers.get(tensor) or tensor.producer

    def op(
        self,
        op: str,
        *inputs: Operand,
        shape: Shape | None = None,
        dtype: str | None = None,
        **options: Any,
    ) -> Tensor:
        """By default its result has its first input's type, and the inputs' broadcast shape."""
        dtype = dtype or next(x.dtype for x in inputs if isinstance(x, Tensor))
        operands = [self.tensor(x, dtype) if x is not None else None for x in inputs]
        if shape is None:
            shapes = [x.shape for x in operands if x]
            result = Tensor("", dtype, _broadcast(shapes))
        else:
            result = Tensor("", dtype, tuple(shape))
        return self._add(Node(op, operands, [result], options))

    def tensor(self, value: Operand, dtype: str = "float32") -> Tensor:
        if isinstance(value, Tensor):
            return value
        if not isinstance(value, np.ndarray):
            value = np.asarray(value, np.int32 if isinstance(value, list) else dtype)
        constant = Tensor.constant("", np.array(value, order="C"))
        self._constants.add(constant)
        return constant

    def _add(self, node: Node) -> Tensor:
        shortfall = self.demand.shortfall(node, self.node)
        for rule in self._rules if shortfall else ():
            fits = node.op in op_names(rule.ops) and rule.culprit(node) is node
            is_due = fits and shortfall >= rule.when and not rule.unquantizable
            is_new = rule not in self._writing
            if is_due and is_new and (result := self.attempt(rule, node, shortfall)):
                return result
        waits = shortfall == Shortfall.REFUSED and node.op in self._left_for_later
        if shortfall >= self._to_beat and not waits:
            raise UnspellableError
        self._producers[node.outputs[0]] = node
        return node.outputs[0]

    def _activated(self, x: Tensor, activation: str) -> Tensor:
        if activation == "NONE":
            return x
        if activation not in (*ACTIVATIONS, "TANH"):
            raise UnspellableError
        if x in self._producers and (move := self.producer(x, "RESHAPE")):
            return self.reshape(self._activated(move.input(0), activation), shape_of(x))
        layer = self.producer(x, *TAKES_ACTIVATION) if x in self._producers else None
        if layer is None or activation not in ACTIVATIONS:
            return self.op(activation, x)
        options = layer.options | {"fused_activation_function": activation}
        return self.op(layer.op, *layer.inputs, shape=x.shape, dtype=x.dtype, **options)

    # Ops whose results' shapes take some working out

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if x.shape != tuple(shape) and (earlier := self.producer(x, "RESHAPE")):
            x = earlier.input(0)
        if x.data is not None:
            return self.tensor(x.data.reshape(shape))
        return x if x.shape == tuple(shape) else self._add(self._reshaping(x, shape))

    def sizes(self, x: Tensor) -> Tensor:
        """Its shape at run time."""
        rank = len(shape_of(x))
        return self.op("SHAPE", x, shape=(rank,), dtype="int32", out_type=TYPE_CODES["int32"])

    def reshape_like(self, x: Tensor, like: Tensor) -> Tensor:
        if shape_of(like).count(-1) < 2:
            return self.reshape(x, shape_of(like))
        return self.op("RESHAPE", x, self.sizes(like), shape=like.shape)

    def _reshaping(self, x: Tensor, shape: Shape) -> Node:
        if list(shape).count(-1) > 1:
            raise UnspellableError
        return Node("RESHAPE", [x, self.tensor(list(shape))], [Tensor("", x.dtype, tuple(shape))])

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        if x.data is not None:
            return self.tensor(np.broadcast_to(x.data, shape))
        if x.shape == tuple(shape):
            return x
        return self.op("BROADCAST_TO", x, list(shape), shape=shape)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        shape = [shape_of(x)[axis] for axis in order]
        moved = [axis for axis in order if shape_of(x)[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(x, shape)
        return self.op("TRANSPOSE", x, list(order), shape=shape)

    def slice(self, x: Tensor, axis: int, picks: range) -> Tensor:
        shape = list(shape_of(x))
        if picks == range(*known(shape[axis])):
            return x
        rank, shape[axis] = len(shape), len(picks)
        begin, end, steps = [0] * rank, [0] * rank, [1] * rank
        begin[axis], end[axis], steps[axis] = picks[0], picks[-1] + 1, picks.step
        others = (1 << rank) - 1 - (1 << axis)
        if picks.step < 0:
            # As an end, -1 would be the last index. So count from the far side.
            end[axis] = picks[-1] - 1 - shape_of(x)[axis]
        masks: dict[str, Any] = {"begin_mask": others, "end_mask": others}
        return self.op("STRIDED_SLICE", x, begin, end, steps, shape=shape, **masks)

    def pad(self, x: Tensor, axis: int, before: int, after: int) -> Tensor:
        shape = list(shape_of(x))
        amounts = [[before, after] if index == axis else [0, 0] for index in range(len(shape))]
        shape[axis] = sum(known(shape[axis])) + before + after
        return self.op("PAD", x, amounts, shape=shape) if before or after else x

    def join(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        shape, sizes = list(shape_of(parts[0])), [shape_of(part)[axis] for part in parts]
        shape[axis] = -1 if -1 in sizes else sum(sizes)
        if len(parts) == 1:
            return parts[0]
        return self.op("CONCATENATION", *parts, shape=shape, axis=axis)

    def dense(self, x: Tensor, weights: Array, bias: Array | None = None, **options: Any) -> Tensor:
        """Along the last axis. `weights` has a row for each result."""
        *outer, size = shape_of(x)
        rows = self.reshape(x, (count(outer), size))
        bias = np.zeros(len(weights)) if bias is None else bias
        constants = (np.asarray(constant, np.float32) for constant in (weights, bias))
        shape = (count(outer), len(weights))
        y = self.op("FULLY_CONNECTED", rows, *constants, shape=shape, **options)
        return self.reshape(y, (*outer, len(weights)))


def _broadcast(shapes: Sequence[tuple[int, ...] | None]) -> tuple[int, ...] | None:
    given = [shape for shape in shapes if shape is not None]
    if len(given) < len(shapes):
        return None
    rank = max(map(len, given))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in given), strict=True)
    return tuple(max(sizes) if max(sizes) > 1 else min(sizes) for sizes in columns)
