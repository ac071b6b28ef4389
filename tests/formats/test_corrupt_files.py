"""Whatever is wrong with a .tflite file, the result is a QuantkitError, and soon."""

import struct
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb

from quantkit import limits
from quantkit.errors import QuantkitError
from quantkit.execution import Program, RuntimeFailure
from quantkit.exporter import export
from quantkit.importer import load_model
from quantkit.importer.tflite import read_tflite
from quantkit.ir import Graph, Model, Node, Quantization
from tests.formats.graphs import dense_model, loop_model, pack, sparse_model, unpack


def quantized_file() -> bytes:
    model = dense_model(width=32)
    first, second = (node.input(1) for node in model.nodes())
    first.dtype, first.data = "int4", np.ones((16, 32), np.int8)
    first.quantization = Quantization(np.ones((16, 1), np.float16), np.zeros(1, int), 0, 32)
    second.dtype, second.data = "int8", np.ones((4, 16), np.int8)
    second.quantization = Quantization(np.ones(4, np.float32), np.zeros(4, int))
    return export(model, "appended").to_bytes()


SEEDS = {
    "loop": lambda: export(loop_model(lambda b, v: b.add("TANH", [v], (-1,)))).to_bytes(),
    "dense": lambda: pack(unpack(dense_model(width=2))),
    "quantized": quantized_file,
    "sparse": lambda: sparse_model()[0],
}
WORDS = [0, 1, 2, 4, 255, 65535, 2**31 - 1, 2**31, 2**32 - 4, 2**32 - 1]


def corrupted(content: bytes, rng: np.random.Generator) -> bytes:
    damaged = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        position = int(rng.integers(len(content) - 4))
        if rng.random() < 0.5:
            damaged[position] = int(rng.integers(256 if rng.random() < 0.5 else 12))
        else:
            struct.pack_into("<I", damaged, position & ~3, int(rng.choice(WORDS)))
    return bytes(damaged)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_corrupted_file_is_refused_or_can_be_written_again(seed, tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeFailure("A child process for each case would be too slow.")

    monkeypatch.setattr(Program, "load", fail)
    content, rng, accepted = SEEDS[seed](), np.random.default_rng(0), 0
    for index in range(300):
        path = tmp_path / f"{index}.tflite"
        path.write_bytes(corrupted(content, rng))
        with suppress(QuantkitError):
            export(read_tflite(path)).to_bytes()
            accepted += 1
            export(load_model(path)).to_bytes()
    assert 0 < accepted < 300


@pytest.mark.parametrize("seed", SEEDS)
def test_every_truncation_is_refused(seed):
    content = SEEDS[seed]()
    # The last bytes are padding, or the end of a name.
    for size in range(0, len(content) - 32, 7):
        with pytest.raises(QuantkitError, match=r"truncated|not a \.tflite file"):
            read_tflite(content[:size])


def test_a_constant_that_claims_more_than_it_holds():
    file = unpack(dense_model())
    file.subgraphs[0].tensors[1].shape = [40_000, 40_000]
    with pytest.raises(QuantkitError, match="claims 6,400,000,000 bytes and holds 512"):
        read_tflite(pack(file))


@pytest.mark.parametrize(("shape", "what"), [([1 << 20] * 2, "values"), ([1] * 33, "axes")])
def test_limits_on_a_tensor(shape, what):
    file = unpack(dense_model())
    file.subgraphs[0].tensors[0].shape = shape
    with pytest.raises(QuantkitError, match=f"{what} in tensor 'x', past the limit"):
        read_tflite(pack(file))


@pytest.mark.parametrize("limit", ["MAX_MODEL_BYTES", "MAX_TENSORS", "MAX_OPS", "MAX_SUBGRAPHS"])
def test_limits_on_a_file(limit, tmp_path, monkeypatch):
    (tmp_path / "m").write_bytes(SEEDS["loop"]())
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(QuantkitError, match="past the limit of 2"):
        read_tflite(tmp_path / "m")


class Repeated:
    """Packs a table once however often it is listed, as a small file can describe a vast model."""

    def __init__(self, table):
        self.table, self.offset = table, None

    def Pack(self, builder):
        self.offset = self.offset or self.table.Pack(builder)
        return self.offset


def test_small_files_that_describe_vast_models_are_refused_under_a_memory_cap(tmp_path):
    names, graphs, operands, blobs = (unpack(dense_model()) for _ in range(4))
    names.subgraphs[0].tensors += [Repeated(fb.TensorT(name="n" * 500_000))] * 10_000
    graphs.subgraphs[0].tensors += [Repeated(fb.TensorT())] * 5000
    graphs.subgraphs = [Repeated(graphs.subgraphs[0])] * 5000
    wide = fb.OperatorT(inputs=np.zeros(100_000, np.int32))
    operands.subgraphs[0].operators = [Repeated(wide)] * 10_000
    blob = fb.OperatorT(customOptions=np.zeros(500_000, np.uint8))
    blobs.subgraphs[0].operators = [Repeated(blob)] * 10_000
    for index, file in enumerate((names, graphs, operands, blobs)):
        (tmp_path / str(index)).write_bytes(pack(file))
    script = """
import pathlib, resource, sys
from quantkit.errors import QuantkitError
from quantkit.importer.tflite import read_tflite
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        read_tflite(path)
    except QuantkitError:
        print("refused")
"""
    result = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True)
    assert result.stdout.split() == [b"refused"] * 4, result.stderr


def nested(depth: int, calls: int = 1) -> Model:
    graph = Graph("leaf")
    for level in range(depth):
        nodes = [Node("CALL_ONCE", [], [], subgraphs=[graph]) for _ in range(calls)]
        graph = Graph(f"level{level}", nodes=nodes)
    return Model.of(graph)


def test_nesting_limits():
    depth = limits.MAX_NESTING_DEPTH
    assert len(read_tflite(export(nested(depth)).to_bytes()).graphs) == depth + 1
    with pytest.raises(QuantkitError, match="levels of nested subgraphs"):
        read_tflite(export(nested(depth + 1)).to_bytes())
    with pytest.raises(QuantkitError, match="counting each call"):
        read_tflite(export(nested(depth, calls=2)).to_bytes())


def test_recursion_is_refused():
    model = nested(3)
    model.graphs[2].nodes[0].subgraphs = [model.graphs[1]]
    with pytest.raises(QuantkitError, match="'level1' calls itself"):
        read_tflite(export(model).to_bytes())
