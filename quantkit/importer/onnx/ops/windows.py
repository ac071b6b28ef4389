"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.importer.onnx.ops.table import OnnxCall
from quantkit.importer.values import sizes
from quantkit.importer.values.scope import current
from quantkit.importer.values.sizes import Size
from quantkit.importer.values.value import Unsupported


@dataclass(frozen=True)
class AxisWindow:
    """A kernel sliding along one axis of `size`, with padding before and after it."""

    size: Size
    kernel: int
    stride: int
    dilation: int
    before: Size = 0
    after: Size = 0

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def count(self) -> Size:
        return (self.size + self.before + self.after - self.reach) // self.stride + 1

    @property
    def same_padding(self) -> Size:
        """In all, for TFLite's SAME. The larger half goes after."""
        last = (sizes.ceil_divide(self.size, self.stride) - 1) * self.stride
        return sizes.maximum(last + self.reach - self.size, 0)

    @property
    def is_same(self) -> bool:
        same_count = self.count == sizes.ceil_divide(self.size, self.stride)
        return same_count and self.before == self.same_padding // 2

    @property
    def is_valid(self) -> bool:
        return self.before == 0 and self.count == (self.size - self.reach) // self.stride + 1


def windows(call: OnnxCall, kernel: Sequence[int]) -> list[AxisWindow]:
    """The node's windows, with `auto_pad` worked out."""
    rank, spatial = len(kernel), call[0].shape[2:]
    strides, dilations = (call.attribute(name, [1] * rank) for name in ("strides", "dilations"))
    pads = call.attribute("pads", [0] * 2 * rank)
    mode = call.choice("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", "")
    if min(*kernel, *strides, *dilations) < 1:
        raise Unsupported("kernel sizes, strides and dilations must be positive")
    result = []
    for axis, fields in enumerate(zip(spatial, kernel, strides, dilations, strict=True)):
        before, after = (0, 0) if mode == "VALID" else (pads[axis], pads[axis + rank])
        if mode.startswith("SAME"):
            total = AxisWindow(*fields).same_padding
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after = total - before
        result.append(AxisWindow(*fields, before, after))
    return result


def padding_mode(windows: Sequence[AxisWindow]) -> str | None:
    """The TFLite padding that gives these windows, if one does."""
    if all(window.is_valid for window in windows):
        return "VALID"
    return "SAME" if all(window.is_same for window in windows) else None


def widths(windows: Sequence[AxisWindow]) -> list[tuple[Size, Size]]:
    return [(0, 0), (0, 0), *((window.before, window.after) for window in windows)]


def counts(windows: Sequence[AxisWindow]) -> list[Size]:
    """The output's spatial sizes."""
    result = [window.count for window in windows]
    if any(sizes.at_least(0, count) for count in result):
        shape = [window.size for window in windows]
        raise Unsupported(f"its kernel is larger than its input of size {shape}")
    if current().parent is None:  # A subgraph may never run.
        for count in (count for count in result if isinstance(count, sizes.Symbolic)):
            sizes.assume_positive(count)
            current().shared.window_counts.append(count)
    return result


def per_axis(name: str, values: Sequence[int]) -> dict[str, int]:
    """Options such as `stride_h` and `stride_w`, from a pattern with a place for the letter."""
    values = [1, *values] if len(values) == 1 else values
    letters = "dhw"[-len(values) :]
    return {name.format(letter): value for letter, value in zip(letters, values, strict=True)}
