"""The zeros that a convolution with SAME padding reads."""

from quantkit.ir import Node, Tensor


def same_padding(layer: Node, source: Tensor) -> list[tuple[int, int]]:
    """Before and after each axis of `source`. For an unknown size, the most that it can be."""
    paddings = [(0, 0)] * 4
    for axis, letter in ((1, "h"), (2, "w")):
        size, window = (source.shape or ())[axis], layer.input(1).typical_shape[axis]
        stride = layer.options.get(f"stride_{letter}", 1)
        reach = (window - 1) * layer.options.get(f"dilation_{letter}_factor", 1)
        total = max(reach - ((size - 1) % stride if size > 0 else 0), 0)
        paddings[axis] = total // 2, total - total // 2
    return paddings
