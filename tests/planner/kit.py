"""Build small seeded models, quantize them, and run the result on LiteRT."""

from dataclasses import dataclass, replace

import numpy as np

from quantkit.calibrator import calibrate
from quantkit.data import Splits, open_dataset
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.execution.stream import run_stream
from quantkit.exporter import export
from quantkit.importer.tflite import read_tflite
from quantkit.ir import GraphBuilder, Model, Node, Tensor
from quantkit.ir.running import run_with
from quantkit.plan import Plan
from quantkit.planner import make_plan
from quantkit.planner.builder import PlanBuilder
from quantkit.planner.choices import Choices
from quantkit.planner.widths.harm import TOO_HARMFUL
from quantkit.precision import PRECISIONS
from quantkit.rewriter import rewrite
from quantkit.targets import target_named
from quantkit.working.request import Request

MATRIX_OPS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL")


def f32(value):
    return np.asarray(value, np.float32)


def i32(*values):
    return np.array(values, np.int32)


class Net(GraphBuilder):
    """Layers with random weights that keep the variance of their input."""

    def __init__(self, name="main", names=None, seed=0):
        super().__init__(name, names)
        self.random = np.random.default_rng(seed)

    def normal(self, *shape, std=1.0):
        return f32(self.random.normal(size=shape) * std)

    def dense(self, x, units, name="dense", activation="NONE", weights=None, bias=None):
        if weights is None:
            weights = self.normal(units, x.shape[-1], std=x.shape[-1] ** -0.5)
        bias = self.normal(units, std=0.1) if bias is None else f32(bias)
        return self.add(
            "FULLY_CONNECTED",
            [x, weights if isinstance(weights, Tensor) else f32(weights), bias],
            (*x.shape[:-1], units),
            name=name,
            keep_num_dims=True,
            fused_activation_function=activation,
        )

    def conv(self, x, units, size=1, name="conv", activation="NONE", gain=1.0, bias=None):
        """`gain` multiplies the weights, of shape (units, size, size, channels)."""
        shape = (units, size, size, x.shape[-1])
        weights = f32(self.normal(*shape, std=np.prod(shape[1:]) ** -0.5) * gain)
        bias = self.normal(units, std=0.1) if bias is None else f32(bias)
        return self._convolve("CONV_2D", x, weights, bias, name, activation)

    def depthwise(self, x, name="depthwise", activation="NONE", gain=1.0):
        weights = f32(self.normal(1, 3, 3, x.shape[-1], std=1 / 3) * gain)
        bias = np.zeros(x.shape[-1], np.float32)
        return self._convolve(
            "DEPTHWISE_CONV_2D", x, weights, bias, name, activation, depth_multiplier=1
        )

    def _convolve(self, op, x, weights, bias, name, activation, **options):
        options |= {"stride_h": 1, "stride_w": 1, "fused_activation_function": activation}
        return self.add(op, [x, weights, bias], (*x.shape[:3], len(bias)), name=name, **options)

    def op(self, op, *inputs, name=None, **options):
        """An op whose result is shaped as its inputs broadcast."""
        inputs = [x if isinstance(x, Tensor) else f32(x) for x in inputs]
        shape = max((x.shape for x in inputs), key=lambda s: (len(s), abs(np.prod(s))))
        return self.add(op, inputs, shape, name=name, **options)

    def reshape(self, x, *shape, name=None):
        return self.add("RESHAPE", [x, i32(*shape)], shape, x.dtype, name)

    def concat(self, *parts, name=None):
        shape = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts))
        return self.add("CONCATENATION", parts, shape, name=name, axis=-1)

    def split(self, x, count):
        shape = (*x.shape[:-1], x.shape[-1] // count)
        parts = [self.tensor("part", shape) for _ in range(count)]
        axis = self.constant(np.int32(len(shape) - 1))
        self.graph.append(Node("SPLIT", [axis, x], parts, {"num_splits": count}))
        return parts

    def model(self, *outputs):
        return Model.of(self.finish(*outputs))


def noise(model, count=96, std=1.0, seed=1):
    generator = np.random.default_rng(seed)
    inputs = model.signatures[0].input_tensors()
    return {k: f32(generator.normal(size=(count, *t.shape[1:])) * std) for k, t in inputs.items()}


def request_for(recipe="int8", target="cpu", **options):
    return Request(PRECISIONS[recipe], target_named(target), **options)


@dataclass
class Quantized:
    original: Model
    plan: Plan
    content: bytes

    @property
    def model(self):
        """As it reads back from the file."""
        return read_tflite(self.content)

    def nodes(self, *ops):
        return [node for node in self.model.nodes() if node.op in ops]

    def layer(self, name):
        return next(layer for layer in self.plan.layers.values() if layer.name == name)

    def tensor(self, name):
        return next(tensor for tensor in self.model.tensors() if tensor.name == name)

    @property
    def methods(self):
        return {method for layer in self.plan.layers.values() for method in layer.methods}

    @property
    def float_ops(self):
        nodes = [node for node in self.model.nodes() if node.op != "DEQUANTIZE"]
        return [node.op for node in nodes if any(tensor.is_float for tensor in node.outputs)]

    @property
    def matrix_types(self):
        """The (activation, weight) types of the matrix ops."""
        return {(node.input(0).dtype, node.input(1).dtype) for node in self.nodes(*MATRIX_OPS)}

    @property
    def unspared_types(self):
        """The same, without the layers that keep 8 bits for the harm that fewer would do."""
        layers = (x for node, x in self.plan.layers.items() if node.op in MATRIX_OPS)
        pairs = zip(self.nodes(*MATRIX_OPS), layers, strict=True)
        nodes = (node for node, layer in pairs if layer.reason != TOO_HARMFUL)
        return {(node.input(0).dtype, node.input(1).dtype) for node in nodes}

    def sqnr(self, data=None, session=None):
        """Of the worst output, by default on noise that calibration did not see."""
        data = noise(self.original, 48, seed=2) if data is None else data
        samples = open_dataset(data, self.original)
        sessions = (
            LiteRTSession(export(self.original).to_bytes()),
            session or LiteRTSession(self.content),
        )
        expected, actual = (
            [y for _, y in run_stream(s, samples, self.original.state_pairs)] for s in sessions
        )
        sums = {}
        for wanted, found in zip(expected, actual, strict=True):
            for name, value in wanted.items():
                assert found[name].shape == value.shape
                energies = np.sum(np.float64([value, found[name] - value]).reshape(2, -1) ** 2, 1)
                sums[name] = sums.get(name, 0) + energies
        return min(
            10 * np.log10((signal + 1e-30) / (error + 1e-40)) for signal, error in sums.values()
        )


def quantized(
    model, recipe="int8", data="noise", effort="standard", stats=None, saved=None, **options
):
    model = run_with(model, options.pop("state_pairs", None))
    held_out = options.pop("held_out", None)
    request = request_for(recipe, effort=effort, **options)
    data = noise(model) if isinstance(data, str) else data
    dataset = data and replace(Splits.of(open_dataset(data, model)), hold=held_out)
    request = saved.applied_to(model, request) if saved else request
    plan = make_plan(model, request, dataset, stats, saved)
    return Quantized(model, plan, export(rewrite(plan)).to_bytes())


def quantized_with(method, model, data, wide=(), beside=(), **options):
    """With these methods and no search. The islands of the `wide` tensors are widened."""
    dataset = open_dataset(data, model)
    stats = calibrate(model, dataset, storable=False)
    builder = PlanBuilder(model, request_for(**options), stats, Splits.of(dataset))
    islands = [x.name for x in builder.islands.values() if x.tensors.intersection(wide)]
    plan = builder.plan(Choices(frozenset([method, *beside]), widened=frozenset(islands)))
    return Quantized(model, plan, export(rewrite(plan)).to_bytes())


def small_cnn():
    net = Net()
    x = net.conv(net.input("x", (1, 8, 8, 4)), 32, 3, "stem", "RELU")
    y = net.conv(net.depthwise(x, activation="RELU"), 32, name="project")
    x = net.op("ADD", x, y, name="residual")
    x = net.add("MEAN", [x, i32(1, 2)], (1, 32), name="pool")
    return net.model(net.dense(x, 8, "head"))


def offset_chain(offset):
    """17 layers. An offset takes up the range of layer7's output, and layer8 removes it."""
    net = Net()
    x = net.input("x", (1, 4, 16))
    for index in range(17):
        weights = np.linalg.qr(net.normal(16, 16))[0]
        bias = {7: np.full(16, offset), 8: -offset * weights.sum(1)}.get(index, np.zeros(16))
        x = net.dense(x, 16, f"layer{index}", weights=weights, bias=bias)
    return net.model(x)


def mlp(width=64, depth=3):
    net = Net()
    x = net.input("x", (1, 4, width))
    for index in range(depth - 1):
        x = net.dense(x, width, f"hidden{index}", "RELU")
    return net.model(net.dense(x, 8, "head"))
