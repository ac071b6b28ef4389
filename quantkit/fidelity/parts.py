"""Split outputs into the parts that are judged apart.

One figure over a whole output can hide a ruined model: beside pixel boxes, scores that have all
rounded to zero add almost no error. So each slice that a concat put into an output is a part.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, cast

import numpy as np

from quantkit.ir import Array, Model, Node, Tensor
from quantkit.ops import RESHAPES, weight_tensor

Kind = Literal["values", "logits", "probabilities", "indices"]

_COPIES = frozenset({"QUANTIZE", "DEQUANTIZE"})
_MOVES = RESHAPES | _COPIES | {"TRANSPOSE"}
_ELEMENTWISE = frozenset(
    {"ADD", "DIV", "EXP", "LOGISTIC", "MAXIMUM", "MINIMUM", "MUL", "RELU", "RELU6", "SUB", "TANH"}
)
_CUTS = frozenset({"SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V"})
_LINEAR = frozenset({"FULLY_CONNECTED", "CONV_2D", "BATCH_MATMUL"})
# A narrower linear head is likelier to be a regression than a classifier.
_FEWEST_UNNAMED_CLASSES = 10
_MOST_PIECES = 32
# Ops to follow back from an output. Real heads need a handful.
_DEEPEST = 64


@dataclass(frozen=True)
class _Reshape:
    shape: tuple[int, ...]

    def __call__(self, array: Array) -> Array:
        return array.reshape(self.shape)


@dataclass(frozen=True)
class _Transpose:
    axes: tuple[int, ...]

    def __call__(self, array: Array) -> Array:
        return array.transpose(self.axes)


@dataclass(frozen=True)
class _Cut:
    """Counts `axis` from the end, so that it holds whatever leads."""

    axis: int
    start: int
    stop: int | None

    def __call__(self, array: Array) -> Array:
        return array[(..., slice(self.start, self.stop), *[slice(None)] * (-1 - self.axis))]


_Step = _Reshape | _Transpose | _Cut


@dataclass(frozen=True)
class Part:
    """An output, or a slice of it. "indices" are integers or booleans: right or wrong."""

    output: str
    label: str
    kind: Kind
    # Undo, in turn, the ops between the part and the output.
    steps: tuple[_Step, ...] = ()
    # It comes from a sigmoid.
    squashed: bool = False
    # It comes from a wide linear head: a hint for choices, and too little for a verdict.
    linear_head: bool = False

    @property
    def bounded(self) -> bool:
        return self.squashed or self.kind == "probabilities"

    @property
    def like_logits(self) -> bool:
        return self.linear_head or self.kind == "logits"

    def select(self, array: Array) -> Array:
        """This part of the output's value. Classes, if it has them, run along the last axis."""
        for step in self.steps:
            array = step(array) if array.size else array
        return array


def all_parts(model: Model) -> dict[str, list[Part]]:
    return {signature.key: output_parts(model, signature.key) for signature in model.signatures}


def output_parts(model: Model, signature_key: str) -> list[Part]:
    """The parts of a float model's outputs, in the signature's order."""
    signature = model.signature(signature_key)
    parts = []
    for name, tensor in signature.output_tensors().items():
        declared = model.output_kinds.get(name)
        if not (tensor.dtype.startswith("float") or tensor.quantization):
            parts.append(Part(name, name, "indices"))
        elif declared in ("logits", "probabilities"):
            parts.append(Part(name, name, cast(Kind, declared)))
        else:
            found = _Tracer(name).parts(tensor, _DEEPEST)
            found = [_as_values(part) for part in found] if declared else found
            parts += [replace(part, label=_label(part)) for part in found]
    return parts


def _as_values(part: Part) -> Part:
    return replace(part, kind="values", squashed=False, linear_head=False)


def _label(part: Part) -> str:
    cuts = [step for step in part.steps if isinstance(step, _Cut)]
    spans = (f"{cut.start}:{'' if cut.stop is None else cut.stop}" for cut in cuts)
    return part.output + "".join(f"[{span}]" for span in spans)


class _Tracer:
    """Walks back from one output, through ops that keep elements apart, to the concats."""

    def __init__(self, output: str) -> None:
        self.output = output

    def parts(self, tensor: Tensor, depth: int) -> list[Part]:
        node = tensor.producer
        found = self.parts_before(node, depth - 1) if node and depth and tensor.shape else None
        return found or [self.whole(tensor)]

    def parts_before(self, node: Node, depth: int) -> list[Part] | None:
        if node.op in ("CONCATENATION", "PACK"):
            return self.pieces(node, depth)
        if node.op in _COPIES:
            return self.parts(node.input(0), depth)
        if node.op in RESHAPES:
            return _through_reshape(self.parts(node.input(0), depth), node)
        if node.op == "TRANSPOSE" and (order := node.input(1).data) is not None:
            step = _Transpose(tuple(np.argsort(order % order.size).tolist()))
            return [_after(part, step) for part in self.parts(node.input(0), depth)]
        if node.op in _ELEMENTWISE and (source := _only_activation(node)):
            found = self.parts(source, depth)
            if len(found) > 1 and source.shape == node.outputs[0].shape:
                return [replace(_as_values(part), squashed=node.op == "LOGISTIC") for part in found]
        return None

    def pieces(self, node: Node, depth: int) -> list[Part] | None:
        pieces = node.operands
        if len(pieces) > _MOST_PIECES or any(piece.shape is None for piece in pieces):
            return None
        rank = len(node.outputs[0].shape or ())
        axis = node.options.get("axis", 0) % rank - rank
        # Halving the depth keeps the walk short where concats read concats.
        inner = [self.parts(piece, depth // 2) for piece in pieces]
        stacked = node.op == "PACK"
        spans = _spans([1 if stacked else (piece.shape or ())[axis] for piece in pieces])
        if self.alike(pieces, axis) or spans is None:
            if axis != -1 and all(found == inner[0] for found in inner) and _last_axis(inner[0]):
                return inner[0]
            if spans is None or all(len(found) == 1 for found in inner):
                return None
        parts = []
        for piece, found, span in zip(pieces, inner, spans, strict=True):
            steps: list[_Step] = [_Cut(axis, *span)]
            if stacked:
                if (shape := _runtime_shape(piece)) is None:
                    return None
                steps.append(_Reshape(shape))
            if piece.data is None:
                parts += [_after(part, *steps) for part in found]
        return parts

    def alike(self, pieces: Sequence[Tensor], axis: int) -> bool:
        """Whether the pieces hold one quantity, so that a quiet one is no sign of trouble."""
        sources = [self.source(piece, _MOVES) for piece in pieces]
        if axis != -1 and any(self.is_history(piece) for piece in pieces):
            return True
        if len({_formula(source.producer) for source in sources}) > 1:
            return False
        shapes = {source.shape or () for source in sources}
        pyramid = all(len(shape) == 4 for shape in shapes) and len({s[1:3] for s in shapes}) > 1
        if axis != -1 and pyramid:
            return True
        return len(shapes) == 1 and bool(set.intersection(*map(self.nearest_weights, sources)))

    def is_history(self, piece: Tensor) -> bool:
        """Whether it is carried over from the caller or a variable, as a cache's past is."""
        source = self.source(piece, _MOVES | _CUTS)
        node = source.producer
        return source.data is None and (node is None or node.op == "READ_VARIABLE")

    def source(self, tensor: Tensor, through: frozenset[str]) -> Tensor:
        while (node := tensor.producer) and node.op in through:
            tensor = node.input(1 if node.op == "SPLIT" else 0)
        return tensor

    def nearest_weights(self, tensor: Tensor) -> set[Tensor]:
        """The last weights on each path to `tensor`. Time steps share them; heads do not."""
        found, seen, pending = set(), {tensor}, [tensor]
        while pending:
            node = pending.pop().producer
            if node and (weights := weight_tensor(node)):
                found.add(weights)
            elif node:
                pending += [t for t in node.operands if t not in seen]
                seen.update(node.operands)
        return found

    def whole(self, tensor: Tensor) -> Part:
        node, classes = tensor.producer, tensor.shape[-1] if tensor.shape else 0
        part = Part(self.output, "", "values", squashed=bool(node and node.op == "LOGISTIC"))
        if node is None or classes < 2:
            return part
        if node.op == "SOFTMAX":
            return replace(part, kind="probabilities")
        if (
            node.op == "LOG_SOFTMAX"
            or "logit" in self.output.lower()
            or any(user.op in ("SOFTMAX", "ARG_MAX") for user in tensor.readers)
        ):
            return replace(part, kind="logits", squashed=False)
        if re.search("embed|feature|hidden|state|box|latent", self.output, re.IGNORECASE):
            return part
        if node.op == "ADD" and node.activation == "NONE" and (biased := _only_activation(node)):
            node = self.source(biased, RESHAPES).producer or node
        linear = node.op in _LINEAR and node.activation == "NONE" and _only_activation(node)
        return replace(part, linear_head=bool(linear) and classes >= _FEWEST_UNNAMED_CLASSES)


def _only_activation(node: Node) -> Tensor | None:
    computed = [tensor for tensor in node.operands if tensor.data is None]
    return computed[0] if len(computed) == 1 else None


def _formula(node: Node | None) -> tuple[object, ...]:
    """Equal for ops that do the same thing, their weights aside."""
    if node is None:
        return ()
    factors = [t.data for t in node.operands if t.data is not None and t.data.size == 1]
    return node.op, node.activation, *(factor.item() for factor in factors)


def _spans(sizes: Sequence[int]) -> list[tuple[int, int | None]] | None:
    """Where each piece lies. Those after a piece of unknown size are counted from the end."""
    if sum(size < 0 for size in sizes) > 1:
        return None
    edges: list[int] = []
    for index in range(len(sizes) + 1):
        before = sizes[:index]
        edges.append(-sum(sizes[index:]) if -1 in before else sum(before))
    return [(edges[i], edges[i + 1] or (None if size else 0)) for i, size in enumerate(sizes)]


def _last_axis(parts: Sequence[Part]) -> bool:
    """Whether selecting these parts looks at no other axis."""
    return all(isinstance(s, _Cut) and s.axis == -1 for part in parts for s in part.steps)


def _through_reshape(parts: list[Part], node: Node) -> list[Part] | None:
    before, after = node.input(0).shape, node.outputs[0].shape
    if before and after and before[-1] == after[-1] > 0 and _last_axis(parts):
        return parts
    if (
        len(parts) == 1
        and parts[0].kind == "values"
        and not (parts[0].steps or parts[0].linear_head)
    ):
        return parts
    shape = _runtime_shape(node.input(0))
    return None if shape is None else [_after(part, _Reshape(shape)) for part in parts]


def _runtime_shape(tensor: Tensor) -> tuple[int, ...] | None:
    """The shape with one -1 at most: a sample's batch is 1, and adjacent unknown sizes merge."""
    if tensor.shape is None:
        return None
    unknown = [axis for axis, size in enumerate(tensor.shape) if size < 0]
    later = [axis for axis in unknown if axis]
    if later and later[-1] - later[0] >= len(later):
        return None
    return tuple(1 if axis in unknown[:-1] else size for axis, size in enumerate(tensor.shape))


def _after(part: Part, *steps: _Step) -> Part:
    return replace(part, steps=(*steps, *part.steps))
