"""Where constants go, and what they cost in bytes and in memory."""

import tracemalloc

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb

from quantkit.errors import QuantkitError
from quantkit.execution import Program
from quantkit.exporter import PLACEMENTS, export, placement, weights_path
from quantkit.exporter.buffers import BufferPool
from quantkit.importer.tflite import read_tflite
from quantkit.ir import GraphBuilder, Model, Quantization, Tensor
from tests.formats.graphs import dense_model, normal, pack, run, unpack


def holding(*tensors: Tensor) -> Model:
    return Model.of(GraphBuilder().finish(*tensors))


def test_every_placement_runs_and_reads_back_alike(tmp_path):
    model, feed = dense_model(), {"x": normal(1, 8)}
    with Program() as runtime:
        for where in PLACEMENTS:
            exported, path = export(model, where), tmp_path / where / "model.tflite"
            path.parent.mkdir()
            exported.save(path)
            assert exported.placement == where
            assert exported.size == sum(file.stat().st_size for file in path.parent.iterdir())
            assert weights_path(path).exists() == (where == "separate")
            runtime.load_file(path)
            assert (
                runtime.run("serving_default", feed)["y"].tobytes()
                == run(model, **feed)["y"].tobytes()
            )
            assert export(read_tflite(path)).to_bytes() == export(model).to_bytes()


def test_data_is_aligned(tmp_path):
    model = holding(*(Tensor.constant(str(n), normal(n, 1)) for n in range(1, 9)))
    content = export(model).to_bytes()
    start, root = np.frombuffer(content, np.uint8).ctypes.data, fb.Model.GetRootAs(content)
    offsets = [root.Buffers(i).DataAsNumpy().ctypes.data - start for i in range(1, 9)]
    assert [offset % 16 for offset in offsets] == [0] * 8
    appended = unpack(export(model, "appended").to_bytes()).buffers[1:9]
    assert [(buffer.offset % 16, buffer.data) for buffer in appended] == [(0, None)] * 8
    export(model, "separate").write(tmp_path / "m")
    external = unpack((tmp_path / "m").read_bytes()).externalBuffers
    assert [entry.offset % 64 for entry in external] == [0] * 8


def test_appended_is_chosen_past_the_flatbuffer_limit(monkeypatch):
    monkeypatch.setattr(placement, "MAX_FLATBUFFER_BYTES", 10_000)
    assert export(dense_model()).placement == "inline"
    large = dense_model(width=500)
    assert export(large).placement == "appended"
    assert run(large, x=normal(1, 500))["y"].shape == (1, 4)
    with pytest.raises(QuantkitError, match="--constants appended"):
        export(large, "inline")


def test_misuse_is_refused():
    with pytest.raises(QuantkitError, match="Choose from inline"):
        export(dense_model(), "elsewhere")
    with pytest.raises(QuantkitError, match="two files"):
        export(dense_model(), "separate").to_bytes()
    with pytest.raises(ValueError, match="float32 tensor 'c' holds float64"):
        export(holding(Tensor("c", "float32", (2,), np.zeros(2))))


def test_a_failed_save_leaves_the_old_file(tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(b"old")
    weights_path(path).mkdir()
    with pytest.raises(QuantkitError, match="Cannot write"):
        export(dense_model(), "separate").save(path)
    assert path.read_bytes() == b"old"
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_separate_constants_come_only_from_the_models_folder(tmp_path, how):
    (tmp_path / "inner").mkdir()
    outer, path = tmp_path / "model.tflite", tmp_path / "inner" / "model.tflite"
    export(dense_model(), "separate").write(outer)
    (tmp_path / "inner" / "link").symlink_to(weights_path(outer))
    names = {"relative": "../model.tflite.weights", "absolute": str(weights_path(outer))}
    file = unpack(outer.read_bytes())
    file.externalBufferGroups[0].name = names.get(how, "link")
    path.write_bytes(pack(file))
    with pytest.raises(QuantkitError, match="outside its own folder"):
        read_tflite(path)


def test_short_or_missing_weights_file(tmp_path):
    path = tmp_path / "model.tflite"
    export(dense_model(), "separate").write(path)
    weights_path(path).write_bytes(bytes(100))
    with pytest.raises(QuantkitError, match="weights file is too short"):
        read_tflite(path)
    weights_path(path).unlink()
    with pytest.raises(QuantkitError, match=r"model.tflite.weights', which is missing"):
        read_tflite(path)


def test_buffers_are_shared_exactly_when_equal():
    rng, pool, positions = np.random.default_rng(0), BufferPool(), {}
    for _ in range(300):
        # One changed byte, which the sample mostly misses.
        raw = np.zeros(rng.choice([8, 5000, 5001]), np.uint8)
        raw[rng.integers(8)] = rng.integers(2)
        assert pool.add(raw) == positions.setdefault(raw.tobytes(), len(positions))
    assert [raw.tobytes() for raw in pool.buffers] == list(positions)


def test_equal_constants_and_zero_points_are_stored_once():
    def weights(index: int) -> Tensor:
        parameters = Quantization(np.abs(normal(1000, seed=index)), np.zeros(1000, np.int64))
        return Tensor(f"w{index}", "int8", (1000, 9), np.ones((1000, 9), np.int8), parameters)

    growth = export(holding(weights(0), weights(1))).size - export(holding(weights(0))).size
    assert 4000 < growth < 4200


def test_a_model_is_copied_without_loading_its_weights(tmp_path):
    export(dense_model(width=500_000)).write(tmp_path / "in")
    tracemalloc.start()
    export(read_tflite(tmp_path / "in"), "appended").write(tmp_path / "out")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000_000 < 32_000_000 < (tmp_path / "out").stat().st_size
