"""Small float models, and a plain min/max quantizer that stands for any other tool."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from quantkit import numerics
from quantkit.data import Dataset, open_dataset
from quantkit.execution.stepping import Probe
from quantkit.exporter import export
from quantkit.ir import Array, GraphBuilder, Model, Names, Node, Quantization, Tensor

_QUANTIZED_OPS = ("FULLY_CONNECTED", "ADD", "MUL", "SOFTMAX", "LOGISTIC", "CONCATENATION")


def normal(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def dense(b: GraphBuilder, x: Tensor, name: str, units: int = 16, gain=1.0, **options) -> Tensor:
    width = x.shape[-1]
    weights = normal(units, width, seed=len(b.graph.nodes)) * gain / width**0.5
    inputs = [x, weights.astype(np.float32), None]
    shape = (*x.shape[:-1], units)
    return b.add("FULLY_CONNECTED", inputs, shape, name=name, keep_num_dims=True, **options)


def chain(names=("first", "second", "third", "y"), width: int = 8) -> Model:
    b = GraphBuilder()
    x = b.input("x", (1, width))
    for name in names:
        x = dense(b, x, name, width)
    return Model.of(b.finish(x))


def long_chain(layers: int) -> Model:
    b = GraphBuilder()
    x = b.input("x", (1, 4))
    for index in range(layers):
        x = b.add("MUL", [x, np.float32([-1.0])], x.shape, name=f"block{index}/mul")
    return Model.of(b.finish(x))


def detector() -> Model:
    """Pixel boxes and scores in one output."""
    b = GraphBuilder()
    x = b.input("x", (1, 6, 8))
    boxes = dense(b, x, "boxes", 4, gain=300)
    scores = b.add("LOGISTIC", [dense(b, x, "classes", 3)], (1, 6, 3), name="scores")
    both = b.add("CONCATENATION", [boxes, scores], (1, 6, 7), name="both", axis=-1)
    return Model.of(b.finish(b.add("RESHAPE", [both, np.int32([1, 42])], (1, 42), name="y")))


def uneven(gains: Array | float) -> Model:
    """The second layer undoes the gain that the first puts on each channel."""
    b = GraphBuilder()
    hidden = dense(b, b.input("x", (1, 16)), "spread", gain=np.reshape(gains, (-1, 1)))
    return Model.of(b.finish(dense(b, hidden, "y", 8, gain=1 / gains)))


def masked() -> Model:
    b = GraphBuilder()
    scores = dense(b, b.input("x", (1, 8)), "scores", 8)
    mask = np.float32([[0] * 6 + [-1e9] * 2])
    total = b.add("ADD", [scores, mask], (1, 8), name="masked")
    weights = b.add("SOFTMAX", [total], (1, 8), name="attention", beta=1.0)
    return Model.of(b.finish(dense(b, weights, "y", 4)))


def accumulator() -> Model:
    """Adds each frame to a state that the caller feeds back."""
    b = GraphBuilder()
    frame, state = b.input("x", (1, 8)), b.input("state", (1, 8))
    total = b.add("ADD", [dense(b, frame, "step", 8), state], (1, 8), name="next")
    return Model.of(b.finish(total))


def loop(passes: int = 3) -> Model:
    names = Names()
    main, condition, body = (GraphBuilder(name, names) for name in ("main", "condition", "body"))
    count = condition.input("count", (), "int32")
    condition.input("carried", (1, 8))
    more = condition.add("LESS", [count, np.int32(passes)], (), "bool")
    count, value = body.input("count", (), "int32"), body.input("carried", (1, 8))
    value = dense(body, dense(body, value, "inner1", 8), "inner2", 8)
    graphs = [
        condition.finish(more),
        body.finish(body.add("ADD", [count, np.int32(1)], (), "int32"), value),
    ]
    inputs = [main.constant(np.int32(0)), dense(main, main.input("x", (1, 8)), "before", 8)]
    outputs = [main.tensor("passes", (), "int32"), main.tensor("looped", (1, 8))]
    main.graph.append(Node("WHILE", inputs, outputs, subgraphs=graphs))
    return Model.of(main.finish(dense(main, outputs[1], "y", 8)))


def samples(model: Model, count: int = 24, **options) -> Dataset:
    shape = model.signatures[0].input_tensors()["x"].shape[1:]
    return open_dataset({"x": normal(count, *shape)}, model, **options)


def save(model: Model, folder: Path, name: str = "quantized.tflite") -> Path:
    export(model).write(folder / name)
    return folder / name


def edited(model: Model, name: str, change: Callable[[Array], Array]) -> Model:
    """A copy with other weights in one layer."""
    model = model.copy()
    weights = next(node for node in model.nodes() if node.name == name).input(1)
    weights.data = change(weights.data).astype(np.float32)
    return model


def nameless(model: Model) -> Model:
    """A copy in which only the signatures have names."""
    model = model.copy()
    for index, tensor in enumerate(model.tensors()):
        tensor.name = f"t{index}"
    return model


def min_max(model: Model, data: Dataset, ranges: Mapping[str, tuple] | None = None) -> Model:
    """int8 ops between conversions. `ranges` overrules what was seen."""
    seen: dict[str, tuple] = {}
    probe = Probe(model)
    for sample in data:
        for name, values in probe.run(sample):
            seen[name] = numerics.hull(seen.get(name, (0, 0)), (values.min(), values.max()))
    seen |= ranges or {}
    model, names = model.copy(), Names.of(model)
    for graph in model.graphs:
        graph.nodes = [new for node in graph.nodes for new in _in_int8(node, seen, names)]
    return model


def _in_int8(node: Node, ranges: Mapping[str, tuple], names: Names) -> list[Node]:
    if node.op not in _QUANTIZED_OPS or not node.outputs[0].is_float:
        return [node]
    real, before = node.outputs[0], []
    fixed = node.op in ("SOFTMAX", "LOGISTIC")
    covered = (0, 255 / 256) if fixed else ranges[real.name]
    for index, tensor in enumerate(node.inputs):
        if tensor is not None and tensor.data is not None:
            peak = float(np.abs(tensor.data).max())
            held = _int8_like(tensor, (-peak, peak), names, symmetric=True)
            held.data = numerics.quantize(tensor.data, held.quantization.scale[0], 0, "int8")
            node.set_input(index, held)
        elif tensor is not None:
            wanted = covered if node.op == "CONCATENATION" else ranges[tensor.name]
            node.set_input(index, _int8_like(tensor, wanted, names))
            before.append(Node("QUANTIZE", [tensor], [node.inputs[index]]))
    node.outputs = [_int8_like(real, covered, names)]
    return [*before, node, Node("DEQUANTIZE", list(node.outputs), [real])]


def _int8_like(tensor: Tensor, covered: tuple, names: Names, symmetric: bool = False) -> Tensor:
    parameters = numerics.activation_parameters(tuple(map(float, covered)), "int8", symmetric)
    name = names.fresh(f"{tensor.name}/int8")
    return Tensor(name, "int8", tensor.shape, quantization=Quantization.per_tensor(*parameters))
