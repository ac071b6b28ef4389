"""Small models for these tests, and ways to run and to edit their files."""

from collections.abc import Callable

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as fb
from ai_edge_litert.interpreter import Interpreter

from quantkit.exporter import export
from quantkit.ir import GraphBuilder, Model, Node, Tensor


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def ints(*values: int) -> np.ndarray:
    return np.array(values, np.int32)


def dense_model(batch: int = 1, width: int = 8) -> Model:
    b = GraphBuilder()
    x = b.input("x", (batch, width))
    weights = [x, normal(16, width), normal(16)]
    h = b.add("FULLY_CONNECTED", weights, (batch, 16), name="h", fused_activation_function="RELU")
    y = b.add("FULLY_CONNECTED", [h, normal(4, 16), None], (batch, 4), name="y")
    return Model.of(b.finish(y))


def loop_model(step: Callable[[GraphBuilder, Tensor], Tensor], length: int = -1) -> Model:
    """Applies `step` to a vector three times."""
    main = GraphBuilder()
    cond, body = GraphBuilder("cond", main.names), GraphBuilder("body", main.names)
    one, three = np.int32(1), np.int32(3)
    count, _ = cond.input("i", (), "int32"), cond.input("v", (length,))
    cond.finish(cond.add("LESS", [count, three], (), "bool"))
    count, value = body.input("i", (), "int32"), body.input("v", (length,))
    body.finish(body.add("ADD", [count, one], (), "int32"), step(body, value))
    x = main.input("x", (length,))
    results = [main.tensor("count", (), "int32"), main.tensor("y", (length,))]
    operands = [main.constant(np.int32(0)), x]
    main.graph.append(Node("WHILE", operands, results, subgraphs=[cond.graph, body.graph]))
    return Model.of(main.finish(results[1]))


def run(source: Model | bytes, key: str | None = None, **feed: np.ndarray) -> dict[str, np.ndarray]:
    content = source if isinstance(source, bytes) else export(source).to_bytes()
    return Interpreter(model_content=content).get_signature_runner(key)(**feed)


def unpack(source: Model | bytes) -> fb.ModelT:
    content = source if isinstance(source, bytes) else export(source).to_bytes()
    return fb.ModelT.InitFromPackedBuf(content, 0)


def pack(file: fb.ModelT) -> bytes:
    """Through the schema's own object API, which shares no code with our writer."""
    builder = flatbuffers.Builder()
    builder.Finish(file.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def sparse_model() -> tuple[bytes, np.ndarray]:
    """A dense layer whose weights are stored as compressed rows, and those weights."""
    weights = normal(4, 8) * (normal(4, 8, seed=1) > 0)
    b = GraphBuilder()
    y = b.add("FULLY_CONNECTED", [b.input("x", (1, 8)), weights, normal(4)], (1, 4), name="y")
    file = unpack(Model.of(b.finish(y)))
    tensor, (rows, columns) = file.subgraphs[0].tensors[1], np.nonzero(weights)
    file.buffers[tensor.buffer].data = weights[rows, columns].view(np.uint8)
    kind, starts = fb.SparseIndexVector.Int32Vector, np.searchsorted(rows, range(5))
    segments, indices = (fb.Int32VectorT(values.tolist()) for values in (starts, columns))
    levels = [
        fb.DimensionMetadataT(fb.DimensionType.DENSE, 4),
        fb.DimensionMetadataT(fb.DimensionType.SPARSE_CSR, 0, kind, segments, kind, indices),
    ]
    tensor.sparsity = fb.SparsityParametersT([0, 1], None, levels)
    return pack(file), weights
