"""Ops of detectors and warping networks, which pick data by coordinates."""

from functools import reduce
from itertools import product

import numpy as np

from quantkit.importer.onnx.ops.gathering import gather_nd
from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.onnx.values import sizes
from quantkit.importer.onnx.values.arithmetic import add, cast, clip, elementwise, mul, sub
from quantkit.importer.onnx.values.indexing import (
    concatenate,
    gather,
    narrow,
    of_sizes,
    sizes_in,
    split,
)
from quantkit.importer.onnx.values.layout import arrange, in_layout, move_axis, reshape, unsqueeze
from quantkit.importer.onnx.values.scope import current
from quantkit.importer.onnx.values.sizes import Size
from quantkit.importer.onnx.values.value import Unsupported, Value, known, plain, static

_MOST_SUPPRESSIONS = 256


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


@translates("NonMaxSuppression", limits=f"at most {_MOST_SUPPRESSIONS} images times classes, fixed")
def _non_max_suppression(call: OnnxCall) -> Value:
    boxes, scores = call[0], call[1]
    images, classes = static(scores.shape[:2], "the batch size and number of classes")
    if images * classes > _MOST_SUPPRESSIONS:
        raise Unsupported(f"{images} images of {classes} classes need too many ops")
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
    overlap = reshape(call.optional(3) or known(0, "float32"), ())
    # TFLite suppresses at the threshold, and ONNX only above it.
    overlap = elementwise("MINIMUM", add(mul(overlap, 1 + 2**-23), 1e-30), 1)
    lowest = reshape(call.optional(4) or known(np.finfo(np.float32).min), ())
    operands = [arrange(x) for x in (boxes, scores, of_sizes(most, "int32"), overlap, lowest)]
    indices, count = current().add(
        "NON_MAX_SUPPRESSION_V4", operands, [("int32", [most]), ("int32", [])]
    )
    return narrow(current().value(indices, [most]), 0, 0, sizes_in(current().value(count, []))[0])
