"""SavedModels, through the real child process, and the cache of what it returns."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from quantkit.errors import QuantkitError
from quantkit.exporter import export
from quantkit.importer import load_model
from quantkit.importer.lowering import cache, child, converter, parent
from quantkit.importer.lowering.job import Job
from tests.formats.graphs import dense_model, normal, run


@pytest.fixture(scope="module")
def saved(tmp_path_factory) -> Path:
    import tensorflow as tf

    module, folder = tf.Module(), tmp_path_factory.mktemp("saved")
    module.weights, module.total = tf.Variable(normal(8, 4)), tf.Variable(tf.zeros([1, 8]))

    def serve(z, a, unused):
        with tf.name_scope("head"):
            y = tf.nn.relu(z @ module.weights)
        return {"y": y, "again": y, "echo": a}

    def count(x):
        return {"total": module.total.assign_add(x)}

    def exotic(x):
        return {"y": tf.linalg.det(x, name="volume")}

    def python(x):
        return {"y": tf.py_function(lambda v: v, [x], tf.float32)}

    functions = {
        "serving_default": (serve, [None, 8], [2], [1]),
        "count": (count, [1, 8]),
        **{function.__name__: (function, [2, 2]) for function in (exotic, python)},
    }
    signatures = {
        key: tf.function(function).get_concrete_function(*map(tf.TensorSpec, shapes))
        for key, (function, *shapes) in functions.items()
    }
    tf.saved_model.save(module, str(folder), signatures=signatures)
    return folder


def load(path: Path, **options):
    return load_model(path, signatures=["serving_default"], **options)


def check_serving(model, batch=3):
    z, a = normal(batch, 8), normal(2)
    outputs = run(model, "serving_default", z=z, a=a, unused=normal(1))
    np.testing.assert_allclose(outputs["y"], np.maximum(z @ normal(8, 4), 0), atol=1e-5)
    np.testing.assert_array_equal(outputs["again"], outputs["y"])
    np.testing.assert_array_equal(outputs["echo"], a)


def test_signatures_names_shapes_and_variables(saved, capfd):
    model = load_model(saved / "saved_model.pb", signatures=["count", "serving_default"])
    assert capfd.readouterr() == ("", "")
    count, serving = model.signatures
    assert (count.key, serving.key) == ("count", "serving_default")
    assert serving.inputs == {"a": 0, "unused": 1, "z": 2}
    assert serving.input_tensors()["z"].shape == (-1, 8)
    (dense,) = (node for node in serving.graph.nodes if node.op != "CALL_ONCE")
    assert dense.input(1).data is not None
    assert "head/Relu" in dense.name.split(";")
    assert model.has_state()
    check_serving(model)


def test_input_shape(saved):
    model = load(saved, input_shapes={"z": [5, 8]})
    assert model.signatures[0].output_tensors()["y"].shape == (5, 4)
    check_serving(model, batch=5)


def test_optimizer_slots_as_keras_2_saved_them(saved, tmp_path):
    import tensorflow as tf
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    path = shutil.copytree(saved, tmp_path / "copy")
    proto = SavedModel.FromString((path / "saved_model.pb").read_bytes())
    objects = proto.meta_graphs[0].object_graph_def.nodes
    first, second = (i for i, entry in enumerate(objects) if entry.HasField("variable"))
    objects[0].slot_variables.add(
        original_variable_node_id=first, slot_name="m", slot_variable_node_id=second
    )
    (path / "saved_model.pb").write_bytes(proto.SerializeToString())
    with pytest.raises((AttributeError, KeyError)):
        tf.saved_model.load(str(path))
    check_serving(load(path))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("exotic", r"TFLite lacks: 'MatrixDeterminant' \(in 'volume'\)"),
        ("python", "TFLite lacks: 'EagerPyFunc'"),
        ("absent", "no signature 'absent'. Choose from 'serving_default', 'count'"),
    ],
)
def test_refusals(saved, key, message):
    with pytest.raises(QuantkitError, match=message):
        load_model(saved, signatures=[key])


@pytest.mark.parametrize("part", ["saved_model.pb", "variables/variables.data-00000-of-00001"])
def test_truncated(saved, tmp_path, part):
    path = shutil.copytree(saved, tmp_path / "copy")
    (path / part).write_bytes((path / part).read_bytes()[:50])
    with pytest.raises(QuantkitError, match="copy is truncated or corrupt") as caught:
        load(path)
    assert str(path) in str(caught.value) and "\n" not in str(caught.value)


def test_a_crash_is_an_error(saved, tmp_path, monkeypatch):
    crasher = tmp_path / "python"
    crasher.write_text("#!/bin/sh\nkill -SEGV $$\n")
    crasher.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(crasher))
    with pytest.raises(QuantkitError, match=r"TensorFlow crashed while lowering .*Segmentation"):
        load(saved)


def test_tf_lite_stands_in_where_the_native_converter_has_moved(saved, monkeypatch):
    def missing():
        raise converter.NativeConverterMissingError

    def serve_here(command, **_):
        child.serve(command[-1])
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(converter, "skip_python_api", missing)
    monkeypatch.setattr(subprocess, "run", serve_here)
    check_serving(load(saved))


def test_a_second_run_needs_no_tensorflow(saved, tmp_path, cache_folder):
    first = load(saved, static=True)
    script = """
import subprocess, sys
from quantkit.exporter import export
from quantkit.importer import load_model
subprocess.Popen = None
model = load_model(sys.argv[1], ["serving_default"], static=True)
assert "tensorflow" not in sys.modules and "became 1" in model.notes[0]
sys.stdout.buffer.write(export(model).to_bytes())
"""
    moved = shutil.copytree(saved, tmp_path / "moved")
    second = subprocess.run([sys.executable, "-c", script, moved], capture_output=True, check=True)
    assert second.stdout == export(first).to_bytes()
    assert len(list(cache_folder.iterdir())) == 1


@pytest.fixture
def lowerings(monkeypatch) -> list[Job]:
    """The jobs that missed the cache."""
    jobs = []

    def lower(job):
        jobs.append(job)
        model = dense_model()
        model.metadata[parent._NOTES] = b"[]"
        return model

    monkeypatch.setattr(parent, "_lower_in_child", lower)
    return jobs


def test_other_weights_or_options_miss_the_cache(saved, tmp_path, lowerings):
    path = shutil.copytree(saved, tmp_path / "copy")
    for options in ({}, {}, {"static": True}, {"input_shapes": {"z": [2, 8]}}):
        load(path, **options)
    assert len(lowerings) == 3
    with (path / "variables/variables.data-00000-of-00001").open("r+b") as file:
        file.write(b"\1\2")
    load(path)
    assert len(lowerings) == 4


def test_a_damaged_entry_is_replaced(saved, cache_folder, lowerings):
    load(saved)
    (entry,) = cache_folder.iterdir()
    sound = entry.read_bytes()
    entry.write_bytes(sound[:-100] + bytes(100))
    load(saved)
    assert (len(lowerings), entry.read_bytes()) == (2, sound)


@pytest.mark.parametrize("setting", ["", "a-file/cache"])
def test_a_cache_that_is_off_or_unwritable(saved, tmp_path, monkeypatch, lowerings, setting):
    (tmp_path / "a-file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QUANTKIT_CACHE", setting)
    load(saved), load(saved)
    assert len(lowerings) == 2
    assert [path.name for path in tmp_path.iterdir()] == ["a-file"]


def test_the_entry_used_longest_ago_makes_room(cache_folder, monkeypatch):
    exported, (a, b, c) = export(dense_model()), (letter * 40 for letter in "abc")
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2 * exported.size)
    for age, key in enumerate((a, b)):
        cache.store(key, exported)
        os.utime(cache.find(key), (age, age))
    cache.find(a)
    cache.store(c, exported)
    assert sorted(entry.name[0] for entry in cache_folder.iterdir()) == ["a", "c"]


def test_the_activation_after_a_product_of_two_inputs_survives(tmp_path):
    import tensorflow as tf

    def serve(a, b):
        def step(i, h):
            return i + 1, tf.nn.relu(h @ b, name="gate") - 1

        looped = tf.while_loop(lambda i, _: i < 2, step, (0, a))[1]
        return {"capped": tf.nn.relu6(a @ b), "looped": looped}

    feed = {"a": normal(2, 8), "b": 3 * normal(8, 8)}
    function = tf.function(serve).get_concrete_function(
        tf.TensorSpec([2, 8]), tf.TensorSpec([8, 8])
    )
    tf.saved_model.save(tf.Module(), str(tmp_path), signatures=function)
    outputs = run(load(tmp_path), **feed)
    for name, expected in serve(**feed).items():
        np.testing.assert_allclose(outputs[name], expected, atol=1e-3)
