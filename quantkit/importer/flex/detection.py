"""The ops at the end of TensorFlow's detectors."""

from functools import reduce

from quantkit.importer.flex.table import FlexCall, translates
from quantkit.importer.values.arithmetic import (
    add,
    cast,
    clip,
    elementwise,
    mul,
    reduction,
    sub,
    where,
)
from quantkit.importer.values.detection import (
    Tap,
    images_and_classes,
    linear_taps,
    suppress,
    weighted_pixels,
    within,
)
from quantkit.importer.values.indexing import (
    along,
    arange,
    gather,
    of_sizes,
    pad,
    split,
    stack,
)
from quantkit.importer.values.layout import (
    arrange,
    reshape,
    squeeze,
    unsqueeze,
)
from quantkit.importer.values.scope import current, int32
from quantkit.importer.values.sizes import Size
from quantkit.importer.values.value import Value, known, static


@translates("CombinedNonMaxSuppression")
def _combined_suppression(call: FlexCall) -> list[Value]:
    boxes, scores = call[0], call[1]
    _, classes = images_and_classes(scores.shape[::2])
    per_class, total = (call.constant(index, "output size").item() for index in (2, 3))
    if call.attributes.get("pad_per_class"):
        total = min(total, per_class * classes)
    images = zip(_unstacked(boxes, 0), _unstacked(scores, 0), strict=True)
    found = [_detections(call, *image, min(per_class, total), total) for image in images]
    return [stack(parts, 0) for parts in zip(*found, strict=True)]


def _unstacked(x: Value, axis: int) -> list[Value]:
    (count,) = static([x.shape[axis]], "the batch size and number of classes")
    return [squeeze(part, [axis]) for part in split(x, axis, [1] * count)]


def _detections(call: FlexCall, boxes: Value, scores: Value, most: int, total: int) -> list[Value]:
    """One image's best boxes, their scores, their classes and their number. The rest is zeros."""
    by_class, box_sets = _unstacked(scores, 1), _unstacked(boxes, 1)
    classes, sets = len(by_class), len(box_sets)
    kept = [
        suppress(box_sets[label % sets], own, most, call[4], call[5])
        for label, own in enumerate(by_class)
    ]
    indices, counts = (stack(parts, 0) for parts in zip(*kept, strict=True))
    cells = add(mul(indices, classes), along(arange(classes), 0, 2))
    cells = reshape(cells, [classes * most])
    used = reshape(elementwise("LESS", arange(most), unsqueeze(counts, [1])), cells.shape)
    candidates = gather(reshape(scores, [scores.shape[0] * classes]), cells, 0)
    # Unused places rank last, by a margin that neither vanishes in int8 nor widens the range much.
    lowest = reduction("REDUCE_MIN", candidates, [0])
    margin = add(mul(sub(reduction("REDUCE_MAX", candidates, [0]), lowest), 1 / 8), 1 / 8)
    best = _top(where(used, candidates, sub(lowest, margin)), min(total, classes * most))
    best = pad(best, [(0, total - best.shape[0])])
    count = elementwise("MINIMUM", reduction("SUM", counts, [0], keep=False), total)
    valid, cells = elementwise("LESS", arange(total), count), gather(cells, best, 0)
    places = cells if sets > 1 else elementwise("DIV", cells, classes)
    corners = gather(reshape(boxes, [boxes.shape[0] * sets, 4]), places, 0)
    if call.attributes.get("clip_boxes", True):
        corners = clip(corners, 0, 1)
    return [
        where(unsqueeze(valid, [1]), corners, 0),
        where(valid, gather(candidates, best, 0), 0),
        cast(where(valid, elementwise("FLOOR_MOD", cells, classes), 0), "float32"),
        count,
    ]


def _top(x: Value, count: int) -> Value:
    outputs = [(x.dtype, [count]), ("int32", [count])]
    return current().value(
        current().add("TOPK_V2", [arrange(x), int32(count)], outputs)[1], [count]
    )


@translates("CropAndResize")
def _crop_and_resize(call: FlexCall) -> Value:
    images, boxes = cast(call[0], "float32"), call[1]
    top, left, bottom, right = (unsqueeze(column, [2]) for column in split(boxes, 1, [1] * 4))
    height, width = call.constant(3, "size").tolist()
    rows, in_rows = _crop_taps(call, top, bottom, height, images.shape[1], axis=1)
    columns, in_columns = _crop_taps(call, left, right, width, images.shape[2], axis=2)
    crops = reduce(add, weighted_pixels(images, call[2], rows, columns))
    crops = reshape(crops, [boxes.shape[0], height, width, images.shape[3]])
    if fill := call.attributes.get("extrapolation_value"):
        return add(crops, unsqueeze(mul(sub(1, mul(in_rows, in_columns)), fill), [3]))
    return crops


def _crop_taps(
    call: FlexCall, start: Value, end: Value, count: int, size: Size, axis: int
) -> tuple[list[Tap], Value]:
    """Along one axis, the taps from end to end of each box, and whether they are in the image."""
    last = of_sizes(size - 1, "float32")
    steps = arange(count, "float32") if count > 1 else known([0.5], "float32")
    step = elementwise("DIV", mul(sub(end, start), last), max(count - 1, 1))
    position = add(mul(start, last), mul(along(steps, axis, 3), step))
    inside = within(position, 0, last)
    if call.attributes.get("method") == "nearest":
        return linear_taps(elementwise("FLOOR", add(position, 0.5)), size, inside)[:1], inside
    return linear_taps(position, size, inside), inside
