"""What detectors do with boxes: suppress those that overlap, and sample images inside them."""

from collections.abc import Sequence
from itertools import product

from quantkit.importer.values import sizes
from quantkit.importer.values.arithmetic import add, cast, clip, elementwise, mul, sub
from quantkit.importer.values.indexing import along, gather, of_sizes
from quantkit.importer.values.layout import arrange, in_layout, reshape
from quantkit.importer.values.scope import current
from quantkit.importer.values.sizes import Size
from quantkit.importer.values.value import Unsupported, Value, plain, static

MOST_SUPPRESSIONS = 2048
# Positions along one axis of an image, as int32, and the weight of each.
Tap = tuple[Value, Value]


def images_and_classes(shape: Sequence[Size]) -> tuple[int, int]:
    """Each class of each image is suppressed by an op of its own."""
    images, classes = static(shape, "the batch size and number of classes")
    if images * classes > MOST_SUPPRESSIONS:
        raise Unsupported(f"{images} images of {classes} classes need too many ops")
    return images, classes


def suppress(
    boxes: Value, scores: Value, most: Size, overlap: Value, lowest: Value
) -> tuple[Value, Value]:
    """The indices of the boxes that are kept, filled up with zeros to `most`, and their number."""
    # TFLite suppresses at the threshold, and ONNX and TensorFlow only above it.
    overlap = elementwise("MINIMUM", add(mul(reshape(overlap, ()), 1 + 2**-23), 1e-30), 1)
    lowest = reshape(lowest, ())
    operands = [arrange(x) for x in (boxes, scores, of_sizes(most, "int32"), overlap, lowest)]
    indices, count = current().add(
        "NON_MAX_SUPPRESSION_V4", operands, [("int32", [most]), ("int32", [])]
    )
    return current().value(indices, [most]), current().value(count, [])


def within(position: Value, low: Value | float, high: Value | float) -> Value:
    """1 or 0, as a weight."""
    sides = elementwise("GREATER_EQUAL", position, low), elementwise("LESS_EQUAL", position, high)
    return cast(elementwise("LOGICAL_AND", *sides), "float32")


def linear_taps(position: Value, size: Size, weight: Value) -> list[Tap]:
    """The pixels on either side. A position outside the image reads its edge."""
    position = clip(position, 0, of_sizes(size - 1, "float32"))
    low = elementwise("FLOOR", position)
    index, share = cast(low, "int32"), sub(position, low)
    above = elementwise("MINIMUM", add(index, 1), of_sizes(size - 1, "int32"))
    return [(index, mul(sub(1, share), weight)), (above, mul(share, weight))]


def weighted_pixels(
    images: Value, chosen: Value, rows: Sequence[Tap], columns: Sequence[Tap]
) -> list[Value]:
    """For each pair of taps, [box, point, channel]. `chosen` is each box's image, of NHWC `images`.

    The taps' first axis is the box, and their others broadcast to the points.
    """
    count, height, width, channels = images.shape
    pixels = reshape(in_layout(images, plain(4)), [count * height * width, channels])
    top = along(mul(cast(chosen, "int32"), of_sizes(height, "int32")), 0, rows[0][0].rank)
    terms = []
    for (row, row_weight), (column, column_weight) in product(rows, columns):
        index = add(mul(add(top, row), of_sizes(width, "int32")), column)
        points = index.shape[0], sizes.product(index.shape[1:])
        weight = reshape(mul(row_weight, column_weight), [*points, 1])
        terms.append(mul(gather(pixels, reshape(index, points), 0), weight))
    return terms
