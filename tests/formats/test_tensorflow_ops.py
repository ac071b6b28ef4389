"""Ops that TFLite lacks, written with builtin ones and held to TensorFlow's own results."""

import numpy as np
import pytest

import quantkit
from quantkit.errors import QuantkitError
from quantkit.exporter import export
from quantkit.importer import load_model
from quantkit.importer.lowering import parent
from quantkit.importer.lowering.job import Job
from quantkit.importer.tflite import read_tflite
from quantkit.importer.values.formulas import UNARY
from quantkit.ir import GraphBuilder, Model
from tests.formats.graphs import ints, normal, run

pytestmark = pytest.mark.usefixtures("in_process")


def save(tf, folder, function, *shapes):
    traced = tf.function(function, autograph=False).get_concrete_function(
        *map(tf.TensorSpec, shapes)
    )
    tf.saved_model.save(tf.Module(), str(folder), signatures=traced)
    return folder


def with_flex_ops(folder):
    export(parent.lower(Job(str(folder), "saved_model", [], {}, False))).write(folder / "m.tflite")
    return folder / "m.tflite"


def check(model, function, **feed):
    found = run(model, **feed)
    assert "CUSTOM" not in {node.op for node in model.nodes()}
    for name, expected in function(**feed).items():
        assert (name, found[name].dtype, found[name].shape) == (
            name,
            expected.dtype,
            expected.shape,
        )
        atol = 2e-5 * max(1, np.abs(expected).max())
        np.testing.assert_allclose(found[name], expected, 0, atol, err_msg=name)


def windows(tf, x):
    volume, image = x, x[:, 0]
    yield tf.nn.max_pool3d(volume, [2, 3, 2], [2, 1, 3], "VALID")
    yield tf.nn.max_pool3d(volume - 9, 3, 2, "SAME")
    yield tf.nn.avg_pool3d(volume, [3, 2, 4], [2, 3, 1], "SAME")
    yield tf.nn.avg_pool3d(volume, [2, 1, 1], 1, "VALID")
    yield tf.image.extract_patches(image, [1, 2, 3, 1], [1, 2, 1, 1], [1, 2, 1, 1], "SAME")
    yield tf.image.extract_patches(image, [1, 3, 2, 1], [1, 3, 2, 1], [1] * 4, "VALID")


def resizes(tf, x):
    image = x[:, 0]
    for method in ("area", "bicubic", "gaussian", "lanczos3", "mitchellcubic"):
        yield tf.image.resize(image, (11, 4), method)
    for method in ("bicubic", "bilinear", "lanczos5"):
        yield tf.image.resize(image, (3, 4), method, antialias=True)
    for corners in (False, True):
        yield tf.raw_ops.ResizeBicubic(images=image, size=(9, 5), align_corners=corners)
    yield tf.raw_ops.ResizeArea(images=image, size=(4, 9), align_corners=True)
    yield tf.raw_ops.ScaleAndTranslate(
        images=image, size=(8, 5), scale=(1.3, 0.6), translation=(2.0, -0.4), kernel_type="box"
    )
    boxes = [[0.1, 0.2, 0.8, 0.7], [-0.2, 0.9, 0.6, 0.1]] + 0.01 * tf.reshape(
        x[0, 0, 0, :4], [2, 4]
    )
    yield tf.image.crop_and_resize(image, boxes, [0, 0], (4, 3), extrapolation_value=2.0)
    yield tf.image.crop_and_resize(image, boxes, [0, 0], (1, 4), "nearest")


def transforms(tf, x):
    signal, z = tf.signal, tf.complex(x, tf.sin(x))
    for name in ("fft", "ifft2d", "fft3d", "irfft", "irfft2d"):
        yield getattr(signal, name)(z)
    yield signal.rfft2d(x, [5, 3])
    yield signal.rfft3d(x)
    yield signal.irfft3d(z, [5, 7, 3])
    flat = tf.reshape(x, [-1, 420])
    yield signal.dct(flat[:, :20])
    yield signal.inverse_stft(
        signal.stft(flat, 32, 8) * tf.cast(flat[:, None, :17], z.dtype), 32, 8
    )
    yield tf.abs(signal.stft(flat, 100, 50, 100))
    yield tf.math.angle(tf.math.conj(z) / (z * z + 20j) - tf.exp(z))
    yield tf.concat([tf.transpose(z, [0, 2, 1, 3, 4])[:, :5, :, ::2], z[:, :, :5, :3]], 3)
    yield tf.reduce_sum(tf.stack(tf.split(tf.gather(-z, [3, 0], axis=2), 2, -1), 1), 3)


def functions(tf, x):
    rows = tf.reshape(x, [-1, 60, 7])
    for name in UNARY.keys() - {"Acosh"} | {"Erf", "Erfc"}:
        yield getattr(tf.raw_ops, name)(x=0.9 * tf.tanh(rows))
    yield tf.acosh(1 + rows * rows)
    yield tf.math.reduce_euclidean_norm(rows, [1], keepdims=True)
    yield tf.math.cumprod(rows, -1, exclusive=True, reverse=True)
    yield tf.math.cumulative_logsumexp(30 * rows, 1)
    for kind in ("max", "mean", "min", "prod"):
        yield getattr(tf.math, f"segment_{kind}")(rows[0, :5], [0, 0, 2, 2, 3])
    ids = tf.cast(tf.abs(rows[:, 0]) * 2, tf.int32)
    yield tf.math.bincount(ids, rows[:, 1], minlength=4, maxlength=4, axis=-1)
    yield tf.math.bincount(ids[0])
    yield tf.math.bincount(ids, minlength=5, maxlength=5, axis=-1, binary_output=True)
    yield tf.linalg.band_part(rows, 2, 0)
    yield tf.roll(rows, [2, -9], [1, 2])


@pytest.mark.parametrize("results", [windows, resizes, transforms, functions])
def test_with_any_batch_size(tf, tmp_path, results):
    def function(x):
        parts = (
            tf.stack([tf.math.real(y), tf.math.imag(y)]) if y.dtype.is_complex else y
            for y in results(tf, tf.convert_to_tensor(x))
        )
        return {f"y{n}": y for n, y in enumerate(parts)}

    model = load_model(save(tf, tmp_path, function, [None, 5, 7, 6, 2]))
    for batch in (1, 2):
        check(model, function, x=normal(batch, 5, 7, 6, 2))


@pytest.mark.parametrize("batch", [None, 2])
def test_combined_non_max_suppression(tf, tmp_path, batch):
    def function(boxes, scores):
        suppress = tf.image.combined_non_max_suppression
        found = [
            suppress(boxes[:, :, :1], scores, 4, 7, 0.2),
            suppress(boxes, scores, 3, 40, 0.1, 0.8, pad_per_class=True, clip_boxes=False),
            # Not below -1, which is the score that TensorFlow gives to its unused places.
            suppress(boxes, -tf.sigmoid(scores / 9), 20, 70, 0.3, clip_boxes=False),
        ]
        return {f"y{n}": y for n, y in enumerate(tf.nest.flatten(found))}

    model = load_model(save(tf, tmp_path, function, [batch, None, 3, 4], [batch, None, 3]))
    assert any("one image at a time" in note for note in model.notes) == (batch is None)
    corners = normal(batch or 1, 12, 3, 2) / 4 + 0.3
    boxes = np.concatenate([corners, corners + 0.5], -1)
    for offset in (0, -20):
        check(model, function, boxes=boxes, scores=normal(batch or 1, 12, 3) + offset)


def test_a_tflite_file_with_flex_ops(tf, tmp_path):
    def function(x):
        return {"y": tf.nn.max_pool3d(x, 2, 2, "SAME", name="pool")}

    path = with_flex_ops(save(tf, tmp_path, function, [None, 4, 4, 4, 2]))
    data = {"x": normal(32, 4, 4, 4, 2)}
    result = quantkit.quantize(path, data, integer_only=True, io="int8", effort="fast")
    pools = [n for n in read_tflite(result.to_bytes()).nodes() if n.op == "MAX_POOL_2D"]
    assert [(n.outputs[0].dtype, n.name.split(";")[0]) for n in pools] == [("int8", "pool")] * 2
    assert result.report.sqnr_db > 30


def test_input_shape_reaches_the_flex_ops_of_a_tflite_file(tf, tmp_path):
    def function(x):
        return {"y": tf.image.resize(tf.math.erf(x), (3, 4), "area")}

    path = with_flex_ops(save(tf, tmp_path, function, [1, None, None, 2]))
    check(load_model(path, input_shapes={"x": [1, 7, 5, 2]}), function, x=normal(1, 7, 5, 2))


def test_what_cannot_be_written_is_named_with_the_reason(tf, tmp_path):
    def function(x):
        image = tf.image.resize(x, (4, 4), "area", name="shrink")
        return {"y": image, "z": tf.signal.rfft(x), "h": tf.strings.as_string(x)}

    with pytest.raises(QuantkitError) as caught:
        load_model(save(tf, tmp_path, function, [1, None, 8, 3]))
    for words in ("'ResizeArea' (in 'shrink", "try --input-shape", "tf.math.real", "'AsString'"):
        assert words in str(caught.value)


def test_only_an_fft_that_cannot_run_is_rewritten(tmp_path):
    def ops(length):
        b = GraphBuilder()
        x, shape = b.input("x", (1, 1, length)), (1, 1, length // 2 + 1)
        z = b.add("RFFT2D", [x, ints(1, length)], shape, "complex64")
        export(Model.of(b.finish(b.add("REAL", [z], shape)))).write(tmp_path / f"{length}.tflite")
        return [node.op for node in load_model(tmp_path / f"{length}.tflite").nodes()]

    assert (ops(16), ops(12)) == (["RFFT2D", "REAL"], ["FULLY_CONNECTED"])
    with pytest.raises(QuantkitError, match="length is 5000, and may be at most 4096"):
        ops(5000)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float16"])
def test_half_precision_is_computed_in_float32(tf, tmp_path, policy):
    import keras

    def network(dtype):
        stack = [
            keras.layers.Conv1D(4, 3, activation="hard_sigmoid", dtype=dtype),
            keras.layers.SimpleRNN(3, dtype=dtype),
        ]
        return keras.Sequential([keras.Input((6, 2), 1, name="x"), *stack])

    source, exact = network(policy), network("float32")
    exact.set_weights(source.get_weights())
    source.export(tmp_path, verbose=False)
    model = load_model(tmp_path)
    assert "computed in float32" in model.notes[-1]
    assert not any("16" in tensor.dtype for tensor in model.tensors())
    (y,) = run(model, x=normal(1, 6, 2)).values()
    np.testing.assert_allclose(y, exact(normal(1, 6, 2)), atol=1e-5)


def test_integer_lookup(tf, tmp_path):
    import keras

    lookup = keras.layers.IntegerLookup(vocabulary=[70, 2, 5], num_oov_indices=2, mask_token=0)
    source = keras.Sequential([keras.Input((6,), dtype="int64", name="x"), lookup])
    source.save(tmp_path / "model.keras")
    ids = np.int64([[5, 70, 0, 3, 4, 2]])
    (y,) = run(load_model(tmp_path / "model.keras"), x=ids).values()
    assert y.tolist() == source(ids).numpy().tolist() == [[5, 3, 0, 2, 1, 4]]
