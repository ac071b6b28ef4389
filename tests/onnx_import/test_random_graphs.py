"""Random chains of ops, whose layouts and symbolic sizes meet in ways that no one thought of."""

import math

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from quantkit.errors import QuantkitError
from tests.onnx_import.models import agrees, normal


class Grower:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.shapes = {"x": [self.pick(1, 2, 3, 4, 6) for _ in range(self.pick(3, 4, 4))]}
        self.nodes, self.constants, self.last = [], [], "x"

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def model(self, shape):
        inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)]
        outputs = [helper.make_tensor_value_info(self.last, onnx.TensorProto.FLOAT, None)]
        graph = helper.make_graph(self.nodes, "random", inputs, outputs, self.constants)
        return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])

    def node(self, op, *others, **attributes):
        inputs = [x if isinstance(x, str) else self.constant(x) for x in (self.last, *others)]
        self.last = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [self.last], **attributes))
        graph = onnx.shape_inference.infer_shapes(
            self.model(self.shapes["x"]), strict_mode=True
        ).graph
        self.shapes[self.last] = [d.dim_value for d in graph.output[0].type.tensor_type.shape.dim]

    def grow(self):
        shape = self.shapes[self.last]
        axis = int(self.random.integers(len(shape)))
        steps = [self.transpose, self.reshape, self.combine, self.move, self.reduce, self.matmul]
        steps += [self.convolve, self.convolve, self.pool] if len(shape) in (3, 4) else []
        self.pick(*steps)(shape, axis)

    def transpose(self, shape, axis):
        self.node("Transpose", perm=self.random.permutation(len(shape)).tolist())

    def reshape(self, shape, axis):
        factor = self.pick(*(n for n in (1, 2, 3) if shape[axis] % n == 0))
        if len(shape) < 5 and self.pick(True, False):
            self.node("Reshape", [*[0] * axis, factor, -1, *shape[axis + 1 :]])
        elif len(shape) > 2 and axis:
            self.node("Reshape", [*[0] * (axis - 1), -1, *shape[axis + 1 :]])
        elif len(shape) > 1 and shape[axis] == 1:
            self.node("Squeeze", [axis])
        elif len(shape) < 5:
            self.node("Unsqueeze", [axis])

    def combine(self, shape, axis):
        fitting = [
            name
            for name, other in self.shapes.items()
            if all(b in (a, 1) for a, b in zip(shape[::-1], other[::-1], strict=False))
        ]
        weights = normal(*(self.pick(1, size) for size in shape[axis:]))
        self.node(self.pick("Add", "Mul", "Sub", "Max"), self.pick(weights, *fitting))
        self.node(self.pick("Relu", "Tanh", "Identity"))

    def move(self, shape, axis):
        size, same = shape[axis], [name for name, other in self.shapes.items() if other == shape]
        mode = self.pick("constant", "edge", "reflect" if size > 2 else "constant")
        self.pick(
            lambda: self.node("Concat", self.pick(*same), axis=axis),
            lambda: self.node("Slice", [size // 2], [99], [axis], [self.pick(1, 2)]),
            lambda: self.node("Slice", [-1], [-(2**62)], [axis], [-1]),
            lambda: self.node("Gather", [-1, 0], axis=axis),
            lambda: self.node("Gather", 0 if len(shape) > 1 else [0], axis=axis),
            lambda: self.node("Pad", [1, 2], np.float32(self.pick(0, 1)), [axis], mode=mode),
            lambda: self.node("Tile", [2 if a == axis else 1 for a in range(len(shape))]),
            lambda: self.node("Expand", [3 if n == 1 else 1 for n in shape]),
        )()

    def reduce(self, shape, axis):
        keep = self.pick(0, 1) if len(shape) > 1 else 1
        self.pick(
            lambda: self.node(self.pick("ReduceMean", "ReduceMax"), [axis], keepdims=keep),
            lambda: self.node("Softmax", axis=axis),
            lambda: self.node("CumSum", axis),
        )()

    def matmul(self, shape, axis):
        batch = shape[axis:-2] if self.pick(True, False) else []
        self.node("MatMul", normal(*batch, shape[-1], self.pick(1, 3, 4)) / 2)

    def window(self, shape):
        kernel = [self.pick(*range(1, min(size, 3) + 1)) for size in shape[2:]]
        pads = [self.pick(*range(k)) for k in kernel * 2]
        return {"kernel_shape": kernel, "pads": pads, "strides": [self.pick(1, 2) for _ in kernel]}

    def convolve(self, shape, axis):
        window, channels = self.window(shape), shape[1]
        groups = self.pick(*(n for n in (1, 2, channels) if channels % n == 0))
        kernel, each = window["kernel_shape"], self.pick(1, 2)
        scale = math.sqrt(math.prod(kernel) * channels)
        if self.pick(True, True, False):
            weights = normal(groups * each, channels // groups, *kernel) / scale
            self.node("Conv", weights, normal(groups * each), group=groups, **window)
        else:
            extra = [self.pick(*range(stride)) for stride in window["strides"]]
            weights = normal(channels, each, *kernel) / scale
            self.node("ConvTranspose", weights, group=groups, output_padding=extra, **window)

    def pool(self, shape, axis):
        self.node(self.pick("MaxPool", "AveragePool"), **self.window(shape))


@pytest.mark.parametrize("seed", range(200))
def test_a_random_graph_gives_what_onnx_runtime_gives(seed):
    grower = Grower(seed)
    grower.node("Identity")
    for _ in range(7):
        grower.grow()
    shape = grower.shapes["x"]
    agrees(grower.model(shape), shape)
    names = [grower.pick(size, f"size{axis}") for axis, size in enumerate(shape)]
    try:
        agrees(grower.model(names), shape)
    except QuantkitError as error:
        assert "--input-shape" in str(error)
