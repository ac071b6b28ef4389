"""Latency estimates from shapes alone, so that a search makes the same choices on every run."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from quantkit.ir import Node, Tensor
from quantkit.ops import MULTIPLYING, WEIGHTS, multiply_accumulates
from quantkit.precision import Precision

# About 10 microseconds on a CPU.
NOTICEABLE = 1.5e6
# These only relabel their input's memory, or read its shape.
_FREE = frozenset({"EXPAND_DIMS", "RESHAPE", "SHAPE", "SQUEEZE"})
# These touch only the values that they return.
_PICKS = frozenset({"EMBEDDING_LOOKUP", "GATHER", "GATHER_ND", "SLICE", "STRIDED_SLICE"})
# So much overhead in a dynamic layer is no reason to leave its recipe.
_NEGLIGIBLE = NOTICEABLE / 2
_CONVOLUTIONS = {"CONV_3D", *(op for op in MULTIPLYING if WEIGHTS[op].kind != "dense")}
# The ops that gather a layer's patches each take so much of the file, and must save so much time.
_BYTES_OF_AN_OP, _WORTH_PATCHES = 135, NOTICEABLE / 10
# For one image. The runtime holds them about twice over.
_MOST_PATCH_VALUES = 64 << 20
# Which convolutions may be written as dense layers. A 1x1 with no stride needs no more ops.
DENSE_FORMS = "all", "1x1", "none"


@dataclass(frozen=True)
class Patches:
    """The price of gathering a convolution's patches, so that a matrix product can do its work."""

    # For each value of a patch, and for each pixel of one.
    value: float
    pixel: float


@dataclass(frozen=True, eq=False)
class Costs:
    """Prices, with an int8 multiply-accumulate at 1."""

    # For each multiply-accumulate of a convolution, and of a matrix product.
    convolution: Mapping[Precision, float]
    matrix: Mapping[Precision, float]
    # For each value that an op reads or writes, by the type of its activations.
    value: Mapping[str, float]
    # For each value that a QUANTIZE or DEQUANTIZE converts, and once for the op.
    conversion: float
    conversion_overhead: float
    # The ops whose multiply-accumulates have prices of their own.
    by_op: Mapping[str, Mapping[Precision, float]] = field(default_factory=dict)
    # For each value that an integer layer rescales on its way out.
    rescaling: float = 0.0
    # For each row that a dynamic dense layer or 1x1 convolution finds a scale for.
    dynamic_row: float = 0.0
    # For each pixel of a PAD that its convolution cannot take in, as a conversion lies between.
    parted_pad: float = 0.0
    # An integer convolution takes at least so many input channels at once.
    lanes: int = 1
    # For each value of an int8 op that the delegate declines, by op; "" stands for the others.
    declined: Mapping[str, float] = field(default_factory=dict)
    # For the precisions in which a CONV_2D may be written as a FULLY_CONNECTED.
    patches: Mapping[Precision, Patches] = field(default_factory=dict)
    # Which of those are, out of `DENSE_FORMS`.
    dense_form: str = "all"

    def price(self, node: Node, precision: Precision) -> float:
        """Of one of its multiply-accumulates."""
        prices = self.convolution if node.op in _CONVOLUTIONS else self.matrix
        prices = {**prices, **self.by_op.get(node.op, {})}
        return prices.get(precision, max(prices.values()))

    def of_node(self, node: Node, precision: Precision) -> float:
        """In the form that it is written in."""
        return self._as_it_is(node, precision) - self.saved_as_dense(node, precision)

    def saved_as_dense(self, node: Node, precision: Precision) -> float:
        """By writing a convolution as a FULLY_CONNECTED. 0 for a node that keeps its form."""
        if node.op != "CONV_2D" or precision not in self.patches or not _suits_dense(node):
            return 0.0
        if self.dense_form not in ("all", dense_form_of([node])):
            return 0.0
        prices, products = self.patches[precision], multiply_accumulates(node)
        units, _, _, depth = node.input(1).allocated_shape
        saved = products * (
            self.price(node, precision) * max(1, self.lanes / depth) - self.matrix[precision]
        )
        if not _gathers(node):
            return saved
        image, values = node.input(0).shape or (), products / units
        if -1 in image[1:] or values > _MOST_PATCH_VALUES * max(image[0], 1):
            return 0.0
        saved -= values * (prices.value + prices.pixel / depth)
        return saved if saved > _WORTH_PATCHES else 0.0

    def bytes_of_patches(self, node: Node, precision: Precision) -> int:
        """A slice for each row and each column of the window, a PAD, and two ops that join."""
        if not (self.saved_as_dense(node, precision) and _gathers(node)):
            return 0
        return _BYTES_OF_AN_OP * (sum(node.input(1).allocated_shape[1:3]) + 3)

    def _as_it_is(self, node: Node, precision: Precision) -> float:
        if node.op in _FREE:
            return 0.0
        touched = list(node.outputs)
        if node.op not in _PICKS:
            touched += [tensor for tensor in node.operands if tensor.data is None]
        arithmetic = multiply_accumulates(node) * self.price(node, precision)
        if node.op in MULTIPLYING and (precision.static or precision.dynamic):
            arithmetic = self._in_integers(node, precision, arithmetic)
        return arithmetic + sum(map(_size, touched)) * self.value[precision.activations]

    def _in_integers(self, node: Node, precision: Precision, arithmetic: float) -> float:
        spec = WEIGHTS[node.op]
        assert spec.source is not None
        sizes = dict(zip(spec.layout, node.input(spec.input).typical_shape, strict=False))
        if spec.kind != "dense" and "I" in sizes:
            arithmetic *= max(1, self.lanes / max(sizes["I"], 1))
        rescaling = _size(node.outputs[0]) * self.rescaling
        if not precision.dynamic:
            return arithmetic + rescaling
        values = _size(node.input(spec.source))
        by_rows = "I" in sizes and sizes.get("H", 1) == sizes.get("W", 1) == 1
        rows = values / max(sizes["I"], 1) if by_rows else 0
        overhead = rescaling + values * self.conversion + rows * self.dynamic_row
        return (
            arithmetic + max(overhead - _NEGLIGIBLE, 0) + self.of_parting(node.input(spec.source))
        )

    def of_declined(self, node: Node) -> float:
        return largest_size(node) * self.declined.get(node.op, self.declined[""])

    def of_conversion(self, tensor: Tensor) -> float:
        return self.conversion_overhead + _size(tensor) * self.conversion + self.of_parting(tensor)

    def of_parting(self, tensor: Tensor) -> float:
        """Of keeping the op that writes a tensor from merging with the op that reads it."""
        return math.prod(tensor.typical_shape[:-1]) * self.parted_pad if _is_border(tensor) else 0.0


def dense_form_of(convolutions: Iterable[Node]) -> str:
    """The least under which they may all be written as dense layers."""
    return "all" if any(map(_gathers, convolutions)) else "1x1"


def _suits_dense(node: Node) -> bool:
    """Whether it has one group, and XNNPACK would take its weights as a matrix."""
    image, filters = node.input(0).shape or (), node.input(1).allocated_shape
    if len(image) != 4 or image[3] != filters[3] or not _size(node.outputs[0]):
        return False
    # Rows start on a whole byte. Some releases do not load a single one.
    return math.prod(filters[1:]) % 2 == 0 and filters[0] > 1


def _gathers(node: Node) -> bool:
    """Whether a convolution's patches are other than its input's pixels."""
    strides = (node.options.get(f"stride_{axis}", 1) for axis in "hw")
    return max(*strides, *node.input(1).allocated_shape[1:3]) > 1


def _is_border(tensor: Tensor) -> bool:
    """Whether a PAD writes it, only to give one convolution its border."""
    pad = tensor.producer
    if not pad or pad.op != "PAD" or tensor.is_returned or len(tensor.uses) != 1:
        return False
    widths, convolves = pad.input(1).data, tensor.readers[0].op in ("CONV_2D", "DEPTHWISE_CONV_2D")
    return convolves and widths is not None and not widths[[0, -1]].any()


def largest_size(node: Node) -> int:
    """The most values in one of its activations."""
    return max((_size(tensor) for tensor in node.tensors if tensor.data is None), default=0)


def _size(tensor: Tensor) -> int:
    return math.prod(tensor.typical_shape)
