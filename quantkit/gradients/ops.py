"""Float ops as TensorFlow spells them, so that it can differentiate them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from quantkit.ir import Node

# Called with the node and its inputs, of which any that was left out is None.
_Spelling = Callable[..., Any]

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "NONE": lambda x: x,
    "RELU": tf.nn.relu,
    "RELU6": tf.nn.relu6,
    "RELU_0_TO_1": lambda x: tf.clip_by_value(x, 0.0, 1.0),
    "RELU_N1_TO_1": lambda x: tf.clip_by_value(x, -1.0, 1.0),
    "TANH": tf.tanh,
}


def _pair(node: Node, option: str) -> list[int]:
    return [node.options.get(option.format(axis), 1) for axis in "hw"]


def _biased(y: Any, bias: Any) -> Any:
    return y if bias is None else y + tf.reshape(bias, [-1])


def _convolution(node: Node, x: Any, weights: Any, bias: Any = None) -> Any:
    slide = partial(
        tf.nn.conv2d,
        strides=_pair(node, "stride_{}"),
        padding=node.options.get("padding", "SAME"),
        dilations=_pair(node, "dilation_{}_factor"),
    )
    filters, groups = tf.transpose(weights, [1, 2, 3, 0]), x.shape[-1] // weights.shape[-1]
    if groups == 1:
        return _biased(slide(x, filters), bias)
    # On a CPU, TensorFlow has no gradient for a grouped convolution.
    parts = map(slide, tf.split(x, groups, -1), tf.split(filters, groups, -1))
    return _biased(tf.concat(list(parts), -1), bias)


def _depthwise(node: Node, x: Any, weights: Any, bias: Any = None) -> Any:
    filters = tf.reshape(weights, [*weights.shape[1:3], x.shape[-1], -1])
    strides, gaps = [1, *_pair(node, "stride_{}"), 1], _pair(node, "dilation_{}_factor")
    padding = node.options.get("padding", "SAME")
    return _biased(tf.nn.depthwise_conv2d(x, filters, strides, padding, dilations=gaps), bias)


def _transposed(node: Node, shape: Any, weights: Any, x: Any, bias: Any = None) -> Any:
    filters, padding = tf.transpose(weights, [1, 2, 0, 3]), node.options.get("padding", "SAME")
    return _biased(
        tf.nn.conv2d_transpose(x, filters, shape, _pair(node, "stride_{}"), padding), bias
    )


def _dense(node: Node, x: Any, weights: Any, bias: Any = None) -> Any:
    y = _biased(tf.matmul(tf.reshape(x, [-1, weights.shape[1]]), weights, transpose_b=True), bias)
    if node.options.get("keep_num_dims"):
        return tf.reshape(y, tf.concat([tf.shape(x)[:-1], [weights.shape[0]]], 0))
    return y


def _pool(pool: _Spelling, node: Node, x: Any) -> Any:
    size = [node.options[f"filter_{side}"] for side in ("height", "width")]
    return pool(x, size, _pair(node, "stride_{}"), node.options.get("padding", "SAME"))


def _resize(resize: _Spelling, node: Node, x: Any, size: Any) -> Any:
    flags = {k: bool(node.options.get(k)) for k in ("align_corners", "half_pixel_centers")}
    return resize(images=x, size=size, **flags)


def _strided_slice(node: Node, x: Any, begin: Any, end: Any, strides: Any) -> Any:
    masks = {name: value for name, value in node.options.items() if name.endswith("_mask")}
    return tf.strided_slice(
        x, begin, end + begin if node.options.get("offset") else end, strides, **masks
    )


def _reduction(reduce: _Spelling, node: Node, x: Any, axes: Any) -> Any:
    return reduce(x, axes, keepdims=bool(node.options.get("keep_dims")))


def _plain(function: _Spelling) -> _Spelling:
    return lambda node, *inputs: function(*inputs)


# Each gives its result before any fused activation.
SPELLINGS: dict[str, _Spelling] = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise,
    "TRANSPOSE_CONV": _transposed,
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": lambda node, a, b: tf.matmul(
        a, b, bool(node.options.get("adj_x")), bool(node.options.get("adj_y"))
    ),
    "AVERAGE_POOL_2D": partial(_pool, tf.nn.avg_pool2d),
    "MAX_POOL_2D": partial(_pool, tf.nn.max_pool2d),
    "RESIZE_BILINEAR": partial(_resize, tf.raw_ops.ResizeBilinear),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, tf.raw_ops.ResizeNearestNeighbor),
    "MEAN": partial(_reduction, tf.reduce_mean),
    "SUM": partial(_reduction, tf.reduce_sum),
    "REDUCE_MAX": partial(_reduction, tf.reduce_max),
    "REDUCE_MIN": partial(_reduction, tf.reduce_min),
    "SOFTMAX": lambda node, x: tf.nn.softmax(x * node.options.get("beta", 1.0)),
    "GELU": lambda node, x: tf.nn.gelu(x, bool(node.options.get("approximate"))),
    "LEAKY_RELU": lambda node, x: tf.nn.leaky_relu(x, node.options.get("alpha", 0.0)),
    "PRELU": lambda node, x, slope: tf.nn.relu(x) - slope * tf.nn.relu(-x),
    "HARD_SWISH": lambda node, x: x * tf.nn.relu6(x + 3) / 6,
    "L2_NORMALIZATION": lambda node, x: tf.math.l2_normalize(x, -1),
    "RESHAPE": lambda node, x, shape=None: tf.reshape(
        x, node.options["new_shape"] if shape is None else shape
    ),
    "SQUEEZE": lambda node, x: tf.squeeze(x, list(node.options.get("squeeze_dims", ())) or None),
    "CONCATENATION": lambda node, *parts: tf.concat(parts, node.options.get("axis", 0)),
    "PACK": lambda node, *parts: tf.stack(parts, node.options.get("axis", 0)),
    "UNPACK": lambda node, x: tf.unstack(x, len(node.outputs), node.options.get("axis", 0)),
    "SPLIT": lambda node, axis, x: tf.split(x, len(node.outputs), tf.reshape(axis, [])),
    "SPLIT_V": lambda node, x, sizes, axis: tf.split(
        x, sizes, tf.reshape(axis, []), len(node.outputs)
    ),
    "STRIDED_SLICE": _strided_slice,
    "PADV2": lambda node, x, widths, value: tf.pad(x, widths, "CONSTANT", tf.reshape(value, [])),
    "MIRROR_PAD": lambda node, x, widths: tf.pad(
        x, widths, "SYMMETRIC" if node.options.get("mode") else "REFLECT"
    ),
    "GATHER": lambda node, x, indices: tf.gather(
        x, indices, axis=node.options.get("axis", 0), batch_dims=node.options.get("batch_dims", 0)
    ),
    "DEPTH_TO_SPACE": lambda node, x: tf.nn.depth_to_space(x, node.options["block_size"]),
    "SPACE_TO_DEPTH": lambda node, x: tf.nn.space_to_depth(x, node.options["block_size"]),
    **{op: _plain(function) for op, function in ACTIVATIONS.items() if op != "NONE"},
    **{
        op: _plain(function)
        for op, function in {
            "ABS": tf.abs,
            "ADD": tf.add,
            "BATCH_TO_SPACE_ND": tf.batch_to_space,
            "BROADCAST_TO": tf.broadcast_to,
            "DIV": tf.divide,
            "ELU": tf.nn.elu,
            "EXP": tf.exp,
            "EXPAND_DIMS": tf.expand_dims,
            "LOG": tf.math.log,
            "LOGISTIC": tf.sigmoid,
            "LOG_SOFTMAX": tf.nn.log_softmax,
            "MAXIMUM": tf.maximum,
            "MINIMUM": tf.minimum,
            "MUL": tf.multiply,
            "NEG": tf.negative,
            "PAD": tf.pad,
            "REVERSE_V2": tf.reverse,
            "RSQRT": tf.math.rsqrt,
            "SELECT_V2": tf.where,
            "SLICE": tf.slice,
            "SPACE_TO_BATCH_ND": tf.space_to_batch_nd,
            "SQRT": tf.sqrt,
            "SQUARE": tf.square,
            "SQUARED_DIFFERENCE": tf.math.squared_difference,
            "SUB": tf.subtract,
            "TILE": tf.tile,
            "TRANSPOSE": tf.transpose,
        }.items()
    },
}
