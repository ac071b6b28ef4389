"""Write a convolution as a FULLY_CONNECTED over its input's patches. The sums are the same.

Patches are gathered along the width and then down the height, so a 3x3 window takes six slices and
not nine. Their values then lie as a filter's do, and the weights keep their bytes.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from quantkit.ir import Names, Node, Tensor

# XNNPACK declines a CONCATENATION of more.
_MOST_JOINED = 5
# For the many tensors between the ops, whose names would otherwise outweigh a small layer.
_NAME = "tap"


class _Sweep(NamedTuple):
    """How the window moves along one axis of the image."""

    size: int
    outputs: int
    stride: int
    # Where each of its taps lies, from the first.
    taps: range
    same_padding: bool

    @classmethod
    def of(cls, node: Node, axis: int) -> "_Sweep":
        letter, option = "nhw"[axis], node.options.get
        size, length = _shape(node.input(0))[axis], _shape(node.input(1))[axis]
        stride, dilation = option(f"stride_{letter}", 1), option(f"dilation_{letter}_factor", 1)
        taps, same = range(0, length * dilation, dilation), option("padding", "SAME") == "SAME"
        return cls(size, -(-(size - (0 if same else taps[-1])) // stride), stride, taps, same)

    @property
    def padding(self) -> tuple[int, int]:
        """The convolution's own, and at the end what makes a whole number of strides."""
        own = max((self.outputs - 1) * self.stride + self.taps[-1] + 1 - self.size, 0)
        return own // 2, own - own // 2 + -(self.size + own) % self.stride


class DenseWriter:
    """For the convolutions of one graph, which share their small constants."""

    def __init__(self, names: Names) -> None:
        self._names = names
        self._integers: dict[tuple[Any, ...], Tensor] = {}
        self._matrices: dict[Tensor, Tensor] = {}
        self._added: list[Node] = []

    def rewrite(self, node: Node) -> list[Node]:
        """Make the node a FULLY_CONNECTED, and return the ops that must run before it."""
        self._added = []
        rows, weights = node.input(0), node.input(1)
        down, across = _Sweep.of(node, 1), _Sweep.of(node, 2)
        if any(len(sweep.taps) > 1 or sweep.stride > 1 for sweep in (down, across)):
            rows = self._down(self._across(self._padded(rows, down, across), across), down)
        node.op, node.carried = "FULLY_CONNECTED", {}
        node.options = {"keep_num_dims": True, "fused_activation_function": node.activation}
        node.inputs = [rows, self._matrix(weights), *node.inputs[2:]]
        return self._added

    def _matrix(self, weights: Tensor) -> Tensor:
        if weights not in self._matrices:
            assert weights.data is not None
            data = weights.data.reshape(len(weights.data), -1)
            name = self._names.fresh(f"{weights.name}:rows")
            self._matrices[weights] = replace(weights, name=name, shape=data.shape, data=data)
        return self._matrices[weights]

    def _padded(self, x: Tensor, down: _Sweep, across: _Sweep) -> Tensor:
        widths = (0, 0), down.padding, across.padding, (0, 0)
        if not np.any(widths):
            return x
        shape = [size + sum(width) for size, width in zip(_shape(x), widths, strict=True)]
        return self._op("PAD", [x, self._constant(widths)], shape)

    def _across(self, x: Tensor, sweep: _Sweep) -> Tensor:
        """XNNPACK declines a slice with a stride, so each stride's pixels become one pixel."""
        batch, height, width, depth = _shape(x)
        x = self._reshaped(x, (batch, height, width // sweep.stride, sweep.stride * depth))
        # Neighbouring taps within such a pixel are taken by one slice.
        runs: list[list[int]] = []
        for tap in sweep.taps:
            if runs and tap % sweep.stride and tap == sum(runs[-1]):
                runs[-1][1] += 1
            else:
                runs.append([tap, 1])
        return self._joined(
            [
                self._slice(
                    x,
                    (0, tap // sweep.stride, tap % sweep.stride * depth),
                    (height, sweep.outputs, count * depth),
                )
                for tap, count in runs
            ]
        )

    def _down(self, x: Tensor, sweep: _Sweep) -> Tensor:
        """Likewise each stride's rows become one row."""
        batch, height, width, depth = _shape(x)
        x = self._reshaped(x, (batch, height // sweep.stride, sweep.stride * width, depth))
        starts = ((tap // sweep.stride, tap % sweep.stride * width, 0) for tap in sweep.taps)
        return self._joined([self._slice(x, at, (sweep.outputs, width, depth)) for at in starts])

    def _reshaped(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return x if shape == x.shape else self._op("RESHAPE", [x, self._constant(shape)], shape)

    def _slice(self, x: Tensor, start: tuple[int, ...], size: tuple[int, ...]) -> Tensor:
        """Of each image. XNNPACK's SLICE needs the batch size, and its STRIDED_SLICE does not."""
        batch, *whole = _shape(x)
        if list(size) == whole:
            return x
        # Counted from the far side, the ends are the same for images of every size.
        end = 0, *(a + b - c for a, b, c in zip(start, size, whole, strict=True))
        mask = sum(1 << axis for axis, place in enumerate(end) if not place)
        bounds = map(self._constant, ((0, *start), end, (1, 1, 1, 1)))
        return self._op("STRIDED_SLICE", [x, *bounds], (batch, *size), end_mask=mask)

    def _joined(self, parts: list[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        if len(parts) > _MOST_JOINED:
            # As few as can be are copied twice.
            first = min(len(parts) - _MOST_JOINED + 1, _MOST_JOINED)
            return self._joined([self._joined(parts[:first]), *parts[first:]])
        shape = *_shape(parts[0])[:3], sum(_shape(part)[3] for part in parts)
        return self._op("CONCATENATION", parts, shape, axis=3)

    def _op(self, op: str, inputs: list[Tensor], shape: Sequence[int], **options: int) -> Tensor:
        source = inputs[0]
        result = Tensor(self._names.fresh(_NAME), source.dtype, tuple(shape))
        result.quantization = source.quantization
        if source.default_shape:
            result.default_shape = source.default_shape[0], *shape[1:]
        self._added.append(Node(op, inputs, [result], options))
        return result

    def _constant(self, values: tuple[Any, ...]) -> Tensor:
        if values not in self._integers:
            data = np.array(values, np.int32)
            self._integers[values] = Tensor.constant(self._names.fresh(_NAME), data)
        return self._integers[values]


def _shape(tensor: Tensor) -> tuple[int, ...]:
    assert tensor.shape is not None
    return tensor.shape
