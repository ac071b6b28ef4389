"""Layers that CMSIS-NN gets wrong, by the respelling that takes their place on TFLite Micro."""

import numpy as np

from tests.passes.respelling_cases import Case, one
from tests.planner.kit import i32

IMAGE, VOLUME = (1, 4, 5, 6), (1, 2, 3, 4, 6)


def window(stride=1, activation="NONE", **options):
    return {
        "stride_h": stride,
        "stride_w": stride,
        "fused_activation_function": activation,
    } | options


def transposed(size, stride, padding, sides, activation="NONE"):
    def build(n, x):
        shape = (1, *sides, 3)
        operands = [i32(*shape), n.normal(3, size, size, x.shape[-1]), x, n.normal(3)]
        options = window(stride, activation, padding=padding)
        return n.add("TRANSPOSE_CONV", operands, shape, "float32", **options)

    return build


def grouped(groups, units):
    def build(n, x):
        operands = [x, n.normal(units, 3, 3, x.shape[-1] // groups), n.normal(units)]
        return n.add("CONV_2D", operands, (1, 2, 3, units), **window(2, "RELU"))

    return build


def depthwise(multiplier, stride):
    def build(n, x):
        units, sides = x.shape[-1] * multiplier, (-(-size // stride) for size in x.shape[1:3])
        operands = [x, n.normal(1, 3, 3, units), n.normal(units)]
        options = window(stride, depth_multiplier=multiplier)
        return n.add("DEPTHWISE_CONV_2D", operands, (x.shape[0], *sides, units), **options)

    return build


def product(*other):
    """With a computed factor of that shape."""

    def build(n, x):
        rows = n.reshape(n.op("TANH", x), 24, 6)
        count = int(np.prod(other[:-1]))
        factor = n.reshape(n.add("SLICE", [rows, i32(0, 0), i32(count, 6)], (count, 6)), *other)
        return n.add("BATCH_MATMUL", [x, factor], (*x.shape[:-1], other[-2]), adj_y=True)

    return build


def dense(n, x):
    return n.dense(x, 5, activation="RELU")


def uncropped(label, *layer, shape=IMAGE):
    return Case("uncropped-transpose", transposed(*layer), shape, label=label)


OF_HIGH_RANK = [
    Case("transposition", one("TRANSPOSE", i32(0, 3, 1, 4, 2), shape=(1, 4, 2, 6, 3)), VOLUME),
    Case("padding", one("PAD", i32([0, 0], *[[1, 0]] * 4), shape=(1, 3, 4, 5, 7)), VOLUME),
    Case("dense-rows", dense, VOLUME),
    Case("dense-rows", lambda n, x: dense(n, n.reshape(x, 24)), label="of a vector"),
    Case("matrix-stacks", product(1, 2, 3, 2, 6), VOLUME),
    Case("matrix-stacks", product(3, 5, 6), VOLUME, label="broadcast"),
    Case("matrix-stacks", product(5, 6), VOLUME, label="of one matrix"),
]
IN_INT8 = [
    uncropped("4x4", 4, 2, "SAME", (8, 10), "RELU"),
    uncropped("to an odd size", 3, 2, "SAME", (7, 9)),
    uncropped("with output padding", 3, 2, "VALID", (10, 12)),
    uncropped("with many channels", 3, 2, "VALID", (10, 12), shape=(1, 4, 5, 20)),
    uncropped("with gaps", 1, 2, "SAME", (8, 10)),
]
IN_INT16 = [
    Case("separate-groups", grouped(2, 4), IMAGE),
    Case("separate-groups", grouped(6, 12), IMAGE, label="of one channel"),
    Case("separate-activation", transposed(2, 2, "SAME", (8, 10), "RELU"), IMAGE),
    Case("separate-activation", transposed(4, 2, "SAME", (8, 10), "RELU6"), IMAGE, label="RELU6"),
]
