"""Keras 2 and 3 files. Keras 2 files are written by hand, in the layouts that it used."""

import io
import json
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from quantkit.errors import QuantkitError
from quantkit.importer import load_model
from tests.formats.graphs import normal, run


@pytest.fixture
def keras():
    import keras

    keras.utils.set_random_seed(0)
    return keras


def recurrent(keras):
    layers = keras.layers
    stack = [layers.LSTM(4, return_sequences=True), layers.GRU(3), layers.Dense(2, name="head")]
    return keras.Sequential([keras.Input((5, 3), name="x"), *stack])


def check_recurrent(model, source, batch):
    x = normal(batch, 5, 3)
    (y,) = run(model, x=x).values()
    np.testing.assert_allclose(y, source(x), atol=1e-5)
    loops = [node for node in model.nodes() if node.op == "WHILE"]
    assert len(loops) == 2
    assert all(-1 not in t.shape for loop in loops for t in loop.subgraphs[1].inputs)


def test_lstm_and_gru_from_a_keras_file(keras, tmp_path):
    source = recurrent(keras)
    source.save(tmp_path / "model.keras")
    model = load_model((tmp_path / "model.keras").rename(tmp_path / "MODEL.KERAS"))
    assert "batch size of 'x' became 1" in model.notes[0]
    assert list(model.signatures[0].outputs) == ["head"]
    check_recurrent(model, source, 1)


def test_lstm_and_gru_from_an_export(keras, tmp_path):
    source = recurrent(keras)
    source(normal(1, 5, 3))
    source.export(str(tmp_path), verbose=False)
    model = load_model(tmp_path)
    assert [signature.key for signature in model.signatures] == ["serving_default"]
    assert "batch size of 'x' became 1" in model.notes[0]
    check_recurrent(model, source, 1)
    check_recurrent(load_model(tmp_path, input_shapes={"x": [3, 5, 3]}), source, 3)


def test_lowering_needs_no_symbolic_links(keras, tmp_path, in_process, monkeypatch):
    def refuse(*_, **__):
        raise OSError("A required privilege is not held by the client")

    source = keras.Sequential([keras.Input((3,), name="x"), keras.layers.Dense(2)])
    source.save(tmp_path / "model.keras")
    monkeypatch.setattr(Path, "symlink_to", refuse)
    (y,) = run(load_model(tmp_path / "model.keras"), x=normal(1, 3)).values()
    np.testing.assert_allclose(y, source(normal(1, 3)), atol=1e-5)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_names_and_order_are_the_models_own(keras, tmp_path, in_process, suffix):
    z, a = keras.Input((3,), name="Z-in"), keras.Input((2,), name="a")
    y = keras.layers.Dense(4, "relu", name="y")(keras.layers.Dropout(0.5)(z))
    source = keras.Model([z, a], [y, keras.layers.Dense(1, name="B")(a)])
    source.save(tmp_path / f"model{suffix}")
    model = load_model(tmp_path / f"model{suffix}")
    (signature,) = model.signatures
    assert list(signature.inputs.items()) == [("Z-in", 0), ("a", 1)]
    assert list(signature.outputs.items()) == [("y", 0), ("B", 1)]
    assert "/y/" in signature.graph.outputs[0].name
    feed = {"Z-in": normal(6, 3), "a": normal(6, 2)}
    found = run(model, **feed)
    for name, expected in zip(("y", "B"), source(list(feed.values())), strict=True):
        np.testing.assert_allclose(found[name], expected, atol=1e-5)


def test_dictionaries_and_mixed_precision(keras, tmp_path, in_process):
    x = keras.Input((3,), name="raw")
    dense = keras.layers.Dense(2, dtype="mixed_float16")
    keras.Model({"features": x}, {"score": dense(x)}).save(tmp_path / "model.keras")
    model = load_model(tmp_path / "model.keras")
    assert {tensor.dtype for tensor in model.tensors()} == {"float32"}
    found = run(model, features=normal(1, 3))["score"]
    np.testing.assert_allclose(found, normal(1, 3) @ dense.kernel.numpy(), atol=1e-5)


def layer(kind: str, name: str, call=None, **config) -> dict:
    calls = [] if call is None else [call]
    config = {"name": name, "trainable": True, "dtype": "float32", **config}
    return {"class_name": kind, "name": name, "config": config, "inbound_nodes": calls}


def functional(name: str, layers: list[dict], call=None) -> dict:
    ends = {
        "input_layers": [[layers[0]["name"], 0, 0]],
        "output_layers": [[layers[-1]["name"], 0, 0]],
    }
    return layer("Functional", name, call, layers=layers, **ends)


def write_keras_2(path: Path, config: dict, weights: dict[str, list[np.ndarray]]) -> Path:
    """`weights` is by layer name for .h5, and by path in the archive for .keras."""
    content = io.BytesIO()
    with h5py.File(content if path.suffix == ".keras" else path, "w") as file:
        for name, arrays in weights.items():
            folder = f"layers/{name}/vars" if path.suffix == ".keras" else f"model_weights/{name}"
            group = file.create_group(folder)
            group.attrs["weight_names"] = [str(index) for index in range(len(arrays))]
            group.update({str(index): array for index, array in enumerate(arrays)})
        file.require_group("model_weights")
        file.attrs.update(keras_version="2.13.1", model_config=json.dumps(config))
    if path.suffix == ".keras":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("metadata.json", '{"keras_version": "2.13.1"}')
            archive.writestr("config.json", json.dumps(config))
            archive.writestr("model.weights.h5", content.getvalue())
    return path


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_keras_2(tmp_path, in_process, suffix):
    """With what Keras 3 refuses or changes: `groups`, a slash, op layers, nesting, hard_sigmoid."""
    inner = [
        layer("InputLayer", "in", batch_input_shape=[None, 2, 2, 3]),
        layer("BatchNormalization", "norm", [["in", 0, 0, {}]], axis=[3], epsilon=0.0),
        layer("Dense", "gate", [["norm", 0, 0, {}]], units=3, activation="hard_sigmoid"),
    ]
    outer = [
        layer("InputLayer", "image", batch_input_shape=[None, 2, 2, 3]),
        layer("DepthwiseConv2D", "a/b", [["image", 0, 0, {}]], kernel_size=[1, 1], groups=1),
        functional("inner", inner, [["a/b", 0, 0, {}]]),
        layer(
            "TFOpLambda",
            "tf.math.subtract",
            ["_CONSTANT_VALUE", -1, 0.5, {"y": ["inner", 1, 0]}],
            function="math.subtract",
        ),
        layer("LeakyReLU", "out", [["tf.math.subtract", 0, 0, {}]], alpha=0.1),
    ]
    depthwise, dense = [normal(1, 1, 3, 1), normal(3)], [normal(3, 3), normal(3, seed=1)]
    gamma, beta, mean, variance = norm = list(np.abs(normal(4, 3)) + 0.5)
    weights = {
        ".h5": {"a/b": depthwise, "inner": [gamma, beta, *dense, mean, variance]},
        ".keras": {
            "depthwise_conv2d": depthwise,
            "functional/layers/batch_normalization": norm,
            "functional/layers/dense": dense,
        },
    }[suffix]

    model = load_model(write_keras_2(tmp_path / f"m{suffix}", functional("net", outer), weights))

    x = normal(5, 2, 2, 3)
    h = (x * depthwise[0][0, 0, :, 0] + depthwise[1] - mean) / np.sqrt(variance) * gamma + beta
    h = 0.5 - np.clip(0.2 * (h @ dense[0] + dense[1]) + 0.5, 0, 1)
    np.testing.assert_allclose(run(model, image=x)["out"], np.where(h > 0, h, 0.1 * h), atol=1e-5)


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("Lambda", {"function": ["4wEAAAA=", None, None]}, "Lambda layer, 'odd'.*run code"),
        ("Custom>QuantizeWrapperV2", {}, "export it as a SavedModel.*ranges are then kept"),
        ("Swirl", {}, "the layer type 'Swirl'"),
        ("TFOpLambda", {"function": "io.read_file"}, "function 'io.read_file'"),
        ("LSTM", {"units": 2, "time_major": True}, "time_major"),
        ("Dense", {"units": 2}, r"'odd' needs weights of shapes \[\(3, 2\), \(2,\)\]"),
    ],
)
def test_keras_2_refusals(tmp_path, in_process, suffix, kind, config, message):
    first = layer("InputLayer", "x", batch_input_shape=[None, 3])
    network = functional("net", [first, layer(kind, "odd", [["x", 0, 0, {}]], **config)])
    with pytest.raises(QuantkitError, match=message):
        load_model(write_keras_2(tmp_path / f"m{suffix}", network, {}))


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
def test_keras_3_refusals(keras, tmp_path, in_process, suffix):
    class Swirl(keras.Layer):
        def call(self, x):
            return x

    path = tmp_path / f"model{suffix}"
    for odd, message in ((keras.layers.Lambda(lambda x: x), "run code"), (Swirl(), "'Swirl'")):
        keras.Sequential([keras.Input((3,)), odd]).save(path)
        with pytest.raises(QuantkitError, match=f"{message}.*export it as a SavedModel"):
            load_model(path)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(QuantkitError, match="truncated or corrupt"):
        load_model(path)


def test_weights_without_a_model(keras, tmp_path, in_process):
    keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]).save_weights(
        tmp_path / "m.weights.h5"
    )
    with pytest.raises(QuantkitError, match="weights but no model"):
        load_model(tmp_path / "m.weights.h5")


@pytest.mark.parametrize("fault", ["claims", "link to data elsewhere"])
def test_weights_that_are_not_in_the_file(tmp_path, in_process, fault):
    first = layer("InputLayer", "x", batch_input_shape=[None, 3])
    network = functional("net", [first, layer("ReLU", "y", [["x", 0, 0, {}]])])
    path = write_keras_2(tmp_path / "m.h5", network, {})
    with h5py.File(path, "a") as file:
        if fault == "claims":
            file.create_dataset("model_weights/vast", (10**5, 10**5), "float32", chunks=True)
        else:
            file["model_weights/other"] = h5py.ExternalLink(tmp_path / "other.h5", "/")
    with pytest.raises(QuantkitError, match=fault):
        load_model(path)
