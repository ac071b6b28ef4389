"""Ops of detectors and warping networks, which pick data by coordinates."""

from functools import partial, reduce
from itertools import product

import numpy as np

from quantkit.importer.onnx.ops.gathering import gather_nd
from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.values import sizes
from quantkit.importer.values.arithmetic import add, cast, clip, elementwise, mul, reduction, sub
from quantkit.importer.values.detection import (
    MOST_SUPPRESSIONS,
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
    concatenate,
    gather,
    narrow,
    of_sizes,
    sizes_in,
    split,
)
from quantkit.importer.values.layout import in_layout, move_axis, reshape, unsqueeze
from quantkit.importer.values.sizes import Size
from quantkit.importer.values.value import Value, known, plain


@translates("GridSample", limits="`linear` and `nearest`; padding `zeros` and `border`")
def _grid_sample(call: OnnxCall) -> Value:
    x, grid = move_axis(call[0], 1, -1), in_layout(call[1], plain(call[1].rank))
    columns = split(grid, -1, [1] * (x.rank - 2))[::-1]
    axes = [_taps(call, *pair) for pair in zip(columns, x.shape[1:-1], strict=True)]
    terms = []
    for corner in product(*axes):
        indices, weights = zip(*corner, strict=True)
        terms.append(mul(gather_nd(x, concatenate(indices, -1), batch=1), reduce(mul, weights)))
    return move_axis(reduce(add, terms), -1, 1)


def _taps(call: OnnxCall, coordinate: Value, size: Size) -> list[tuple[Value, Value]]:
    """The indices that a coordinate in [-1, 1] reads along one axis, with their weights."""
    last = of_sizes(size - 1, "float32")
    span = last if call.attribute("align_corners") else of_sizes(size, "float32")
    position = mul(add(mul(coordinate, span), last), 0.5)
    if call.choice("padding_mode", "zeros", "border") == "border":
        position = clip(position, 0, last)
    if call.choice("mode", "linear", "bilinear", "nearest") == "nearest":
        taps = [(elementwise("ROUND", position), known(1, "float32"))]
    else:
        low = elementwise("FLOOR", position)
        taps = [(low, sub(1, sub(position, low))), (add(low, 1), sub(position, low))]
    result = []
    for index, weight in taps:
        inside = clip(index, 0, last)
        result.append(
            (
                cast(inside, "int32"),
                mul(cast(elementwise("EQUAL", inside, index), "float32"), weight),
            )
        )
    return result


@translates("NonMaxSuppression", limits=f"at most {MOST_SUPPRESSIONS} images times classes, fixed")
def _non_max_suppression(call: OnnxCall) -> Value:
    boxes, scores = call[0], call[1]
    images, classes = images_and_classes(scores.shape[:2])
    if call.attribute("center_point_box"):
        centre, size = split(boxes, -1, [2, 2])
        boxes = concatenate([sub(centre, mul(size, 0.5)), add(centre, mul(size, 0.5))], -1)
    rows = []
    for image, label in product(range(images), range(classes)):
        own = gather(gather(scores, known(image), 0), known(label), 0)
        kept = _suppress(call, gather(boxes, known(image), 0), own)
        last_column = mul(unsqueeze(kept, [1]), known([0, 0, 1], "int32"))
        rows.append(add(last_column, known([image, label, 0], "int32")))
    return cast(concatenate(rows, 0), "int64")


def _suppress(call: OnnxCall, boxes: Value, scores: Value) -> Value:
    most = sizes.minimum(sizes_in(call.optional(2) or known(0))[0], scores.shape[0])
    overlap = call.optional(3) or known(0, "float32")
    lowest = call.optional(4) or known(np.finfo(np.float32).min)
    indices, count = suppress(boxes, scores, most, overlap, lowest)
    return narrow(indices, 0, 0, sizes_in(count)[0])


@translates("RoiAlign", limits="with `sampling_ratio` 0, memory grows with the largest box")
def _roi_align(call: OnnxCall) -> Value:
    images, boxes = move_axis(call[0], 1, -1), mul(call[1], call.attribute("spatial_scale"))
    # The columns are x1, y1, x2, y2. Taps are laid out as [box, bin y, bin x, sample y, sample x].
    left, top, right, bottom = (
        reshape(column, [boxes.shape[0], 1, 1, 1, 1]) for column in split(boxes, 1, [1] * 4)
    )
    bins = call.attribute("output_height"), call.attribute("output_width")
    rows = _bin_taps(call, top, bottom, bins[0], images.shape[1], axis=1)
    columns = _bin_taps(call, left, right, bins[1], images.shape[2], axis=2)
    terms = weighted_pixels(images, call[2], rows, columns)
    join, pool = ("ADD", "SUM") if call.attribute("mode") == "avg" else ("MAXIMUM", "REDUCE_MAX")
    count, channels = boxes.shape[0], images.shape[3]
    samples = rows[0][0].shape[3] * columns[0][0].shape[4]
    binned = [count, bins[0] * bins[1], samples, channels]
    pooled = reduction(pool, reshape(reduce(partial(elementwise, join), terms), binned), [2])
    return move_axis(reshape(pooled, [count, *bins, channels]), -1, 1)


def _bin_taps(
    call: OnnxCall, start: Value, end: Value, bins: int, size: Size, axis: int
) -> list[Tap]:
    """Along one axis, the taps of evenly spread samples in each of a box's bins."""
    length = sub(end, start)
    centres = call.choice("coordinate_transformation_mode", "output_half_pixel", "half_pixel")
    if centres == "half_pixel":
        start = sub(start, 0.5)
    else:
        length = elementwise("MAXIMUM", length, 1)
    step = elementwise("DIV", length, bins)
    if most := call.attribute("sampling_ratio"):
        count = known(most, "float32")
    else:
        # Each box has its own number of samples. All get the most, and spare ones repeat the last.
        count = elementwise("CEIL", step)
        (most,) = sizes_in(cast(reduction("REDUCE_MAX", count, [0]), "int32"))
        most = sizes.maximum(most, 1)
    sample = along(arange(most, "float32"), axis + 2, 5)
    share = elementwise("DIV", 1, elementwise("MAXIMUM", count, 1))
    offset = mul(add(elementwise("MINIMUM", sample, sub(count, 1)), 0.5), share)
    position = add(start, mul(add(along(arange(bins, "float32"), axis, 5), offset), step))
    if call.choice("mode", "avg", "max") == "avg":
        weight = mul(clip(sub(count, sample), 0, 1), share)
    else:
        weight = clip(count, 0, 1)
    return linear_taps(position, size, mul(within(position, -1, of_sizes(size, "float32")), weight))
