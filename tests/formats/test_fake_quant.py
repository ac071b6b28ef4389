"""TensorFlow models that were trained with FakeQuant, and their float .tflite files."""

import numpy as np
import pytest

import quantkit
from quantkit.errors import QuantkitError
from quantkit.exporter import export
from quantkit.importer import load_model
from quantkit.importer.tflite import read_tflite
from quantkit.ir import GraphBuilder, Model, Quantization
from tests.formats.graphs import normal, run

KERNEL, DENSE, X = normal(3, 3, 3, 4) / 4, normal(4, 5) / 2, 2 * normal(2, 6, 6, 3, seed=1)


def save(tf, folder, function, *variables):
    module = tf.Module()
    module.held = variables
    signature = tf.function(function, autograph=False).get_concrete_function(
        tf.TensorSpec([None, 6, 6, 3], name="x")
    )
    tf.saved_model.save(module, str(folder), signatures=signature)
    return folder


def test_each_op_imports_as_tensorflow_computes_it(tf, in_process, tmp_path):
    q, raw, ends = tf.quantization, tf.raw_ops, {"input_min": -1.0, "input_max": 2.0}

    def model(x):
        def weights(op, **options):
            return x[:, 0, :4, 0] @ op(input=DENSE, **options)

        return {
            "args": q.fake_quant_with_min_max_args(x),
            "even": q.fake_quant_with_min_max_vars(x, -2.0, 2.0),
            "narrow": q.fake_quant_with_min_max_vars(x, -1.0, 2.0, narrow_range=True),
            "positive": q.fake_quant_with_min_max_vars(x, 0.5, 2.0),
            "four": q.fake_quant_with_min_max_args(x, -1, 3, num_bits=4),
            "twelve": q.fake_quant_with_min_max_args(x, -1, 3, num_bits=12),
            "unsigned": raw.QuantizeAndDequantizeV2(
                input=x, **ends, signed_input=False, range_given=True
            ),
            "third": raw.QuantizeAndDequantizeV3(input=x, **ends, num_bits=6),
            "found": weights(raw.QuantizeAndDequantizeV4, **ends, narrow_range=True),
            "by_axis": weights(
                raw.QuantizeAndDequantizeV2, input_min=[0.0] * 5, input_max=[0.0] * 5, axis=1
            ),
        }

    found = run(load_model(save(tf, tmp_path, model)), x=X)
    for name, expected in model(tf.constant(X)).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5, err_msg=name)


def test_trained_ranges_and_integers_are_kept(tf, in_process, tmp_path):
    q, top = tf.quantization, 1.3 * np.abs(KERNEL).max((0, 1, 2))
    kernel, high = tf.Variable(KERNEL), tf.Variable(1.5)

    def model(x):
        weights = q.fake_quant_with_min_max_vars_per_channel(kernel, -top, top, narrow_range=True)
        h = tf.nn.conv2d(q.fake_quant_with_min_max_args(x, -4, 5), weights, 1, "SAME")
        h = tf.nn.max_pool2d(tf.nn.relu(h + np.float32([1, 0, -1, 0])), 2, 2, "VALID")
        h = q.fake_quant_with_min_max_vars(h, 0.0, high, num_bits=5)
        dense = q.fake_quant_with_min_max_args(DENSE, -2, 2, narrow_range=True)
        return {"y": q.fake_quant_with_min_max_args(tf.reshape(h, [-1, 4]) @ dense, -3, 4)}

    file = read_tflite(quantkit.quantize(save(tf, tmp_path, model, kernel, high)).to_bytes())
    inside = [node for node in file.nodes() if "QUANTIZE" not in node.op]
    assert {node.outputs[0].dtype for node in inside} == {"int8"}
    assert len(inside) == len(list(file.nodes())) - 2
    conv = next(node for node in inside if node.op == "CONV_2D")
    np.testing.assert_array_equal(
        conv.input(1).data, np.rint(KERNEL / top * 127).transpose(3, 0, 1, 2)
    )
    assert conv.outputs[0].quantization.scale == np.float32(1.5) / np.float32(31)
    different = np.abs(run(file, x=X)["y"] - model(tf.constant(X))["y"]) > 1e-4
    assert different.mean() < 0.1


def test_what_tflite_cannot_hold_is_named(tf, in_process, tmp_path):
    def model(x):
        ends = np.float32([1, 2, 3])
        return {
            "a": tf.quantization.fake_quant_with_min_max_vars_per_channel(x, -ends, ends),
            "b": tf.raw_ops.QuantizeAndDequantizeV2(input=x, input_min=0.0, input_max=0.0),
        }

    with pytest.raises(QuantkitError) as refusal:
        load_model(save(tf, tmp_path, model))
    assert "a scale for each channel" in str(refusal.value)
    assert "a new range on each call" in str(refusal.value)


@pytest.mark.parametrize("lowered", [False, True])
def test_a_float_tflite(tmp_path, lowered):
    b = GraphBuilder()

    def fake(x, scale):
        if not lowered:
            return b.add("FAKE_QUANT", [x], x.shape, min=-128 * scale, max=127 * scale, num_bits=8)
        integers = b.add("QUANTIZE", [x], x.shape, "uint8")
        integers.quantization = Quantization.per_tensor(scale, 128)
        return b.add("DEQUANTIZE", [integers], x.shape)

    operands = [fake(b.input("x", (1, 5)), 2**-5), fake(b.constant(DENSE), 2**-6), None]
    source = Model.of(b.finish(fake(b.add("FULLY_CONNECTED", operands, (1, 4)), 2**-4)))
    (tmp_path / "m.tflite").write_bytes(export(source).to_bytes())
    file = read_tflite(quantkit.quantize(tmp_path / "m.tflite").to_bytes())
    _, dense, _ = file.nodes()
    assert [t.quantization.scale.item() for t in dense.tensors] == [2**-5, 2**-6, 2**-11, 2**-4]
    np.testing.assert_array_equal(dense.input(1).data, np.rint(DENSE * 64))
    (found,), (expected,) = (run(m, x=normal(1, 5)).values() for m in (file, source))
    np.testing.assert_allclose(found, expected, atol=1e-6)
