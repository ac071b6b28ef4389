"""ONNX models with QuantizeLinear and DequantizeLinear."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import quantkit
from quantkit.errors import QuantkitError
from quantkit.importer.tflite import read_tflite
from quantkit.ir.tables import with_tables_looked_up
from quantkit.planner.search.trial import Trial
from tests.formats.graphs import run
from tests.onnx_import.models import build, converted, normal, ops, reference, saved

INT4, UINT4, FLOAT8 = map(
    helper.tensor_dtype_to_np_dtype, (TensorProto.INT4, TensorProto.UINT4, TensorProto.FLOAT8E4M3FN)
)
IMAGES, ROWS = normal(40, 3, 6, 6), normal(40, 64)


def integers(*shape, low=-90, high=90, dtype=np.int8):
    """Short of the type's ends, so that scales chosen afresh would differ."""
    return np.random.default_rng(shape).integers(low, high + 1, shape).astype(dtype)


def pinned(name, source):
    parameters = f"{name}_s, {name}_z"
    return (
        f"{name}_q = QuantizeLinear({source}, {parameters}) "
        f"{name} = DequantizeLinear({name}_q, {parameters}) "
    )


def ranges(dtype, **named):
    """Each is a scale and a zero point, as int8 has it."""
    shift = 128 if dtype == np.uint8 else 0
    scales = {f"{name}_s": scale for name, (scale, _) in named.items()}
    return scales | {f"{name}_z": dtype(zero + shift) for name, (_, zero) in named.items()}


SCALES = np.float32([0.002, 0.004, 0.001, 0.003])
KERNEL, DENSE, BIAS = integers(4, 3, 3, 3), integers(5, 144), integers(4, dtype=np.int32) * 40


def network(dtype=np.int8, between="", last=None):
    """The range of `h` starts at zero, and stands for a ReLU that is not in the graph."""
    return build(
        f"""(float[1,3,6,6] x) => (float[1,5] y) {{ {pinned("a", "x")}
            w = DequantizeLinear<axis=0>(kernel, scales) b = DequantizeLinear<axis=0>(bias, bs)
            conv = Conv<pads=[1,1,1,1]>(a, w, b) {between} {pinned("h", "n" if between else "conv")}
            flat = Flatten(h) v = DequantizeLinear(dense, ds) out = Gemm<transB=1>(flat, v)
            {last or pinned("y", "out")}
        }}""",
        kernel=KERNEL,
        scales=SCALES,
        bias=BIAS,
        bs=SCALES * np.float32(0.03),
        dense=DENSE,
        ds=0.001,
        gain=np.float32([2, -1, 0.5, 1]),
        ones=np.ones(4),
        **ranges(dtype, a=(0.03, 3), h=(0.01, -128), y=(0.02, -5)),
    )


def dense(weights, scale, zero, attributes="axis=1", edges=None):
    first, last = (pinned("a", "x"), pinned("y", "out")) if edges else ("a = Identity(x)", "")
    proto = build(
        f"""(float[1,{len(weights)}] x) => (float[1,{weights.shape[1]}] {"y" if edges else "out"})
            {{ {first}
            w = DequantizeLinear<{attributes}>(weights, scale, zero) out = MatMul(a, w) {last}
        }}""",
        opset=21,
        weights=weights,
        scale=np.float32(scale),
        zero=zero,
        **(edges or {}),
    )
    proto.ir_version = 10
    return proto


EDGES = ranges(np.int8, a=(0.03, 0), y=(0.05, 0))


def quantized(proto, folder, data=None, **options):
    result = quantkit.quantize(saved(proto, folder), data, **options)
    return read_tflite(result.to_bytes()), " ".join(result.report.to_text().split())


def sqnr(proto, model, samples):
    expected = np.array([[*reference(proto, {"x": x[None]}).values()] for x in samples[:8]])
    found = np.array([[*run(model, x=x[None]).values()] for x in samples[:8]])
    return 10 * np.log10(np.sum(expected**2) / (np.sum((expected - found) ** 2) + 1e-20))


def layer(model, op):
    return next(node for node in model.nodes() if node.op == op)


def parameters(tensor):
    return tensor.dtype, tensor.quantization.scale.item(), tensor.quantization.zero_point.item()


def assert_kept(model):
    conv, last = layer(model, "CONV_2D"), layer(model, "FULLY_CONNECTED")
    assert parameters(conv.input(0)) == ("int8", np.float32(0.03), 3)
    assert parameters(conv.outputs[0]) == ("int8", np.float32(0.01), -128)
    np.testing.assert_array_equal(conv.input(1).data, KERNEL.transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(conv.input(1).quantization.scale, SCALES)
    np.testing.assert_array_equal(conv.input(2).data, BIAS)
    # Its columns were reordered, to read the image channels-last.
    np.testing.assert_array_equal(np.sort(last.input(1).data), np.sort(DENSE))
    assert parameters(last.input(1)) == ("int8", np.float32(0.001), 0)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_complete_ranges_need_no_samples(tmp_path, dtype):
    model, text = quantized(network(dtype), tmp_path)
    assert_kept(model)
    assert (ops(model)["QUANTIZE"], ops(model)["DEQUANTIZE"]) == (1, 1)
    assert sqnr(network(dtype), model, IMAGES) > 45
    assert "unknown" not in text and "Skipped" not in text


def test_samples_only_measure_where_nothing_is_free(tmp_path, monkeypatch):
    monkeypatch.delattr(Trial, "score")
    result = quantkit.quantize(saved(network(), tmp_path), IMAGES, effort="max")
    assert result.to_bytes() == quantkit.quantize(tmp_path / "model.onnx").to_bytes()
    assert result.report.verdict == "good"


def test_a_saved_plan_and_statistics_give_the_same_file(tmp_path):
    path = saved(network(), tmp_path)
    first = quantkit.quantize(path)
    first.save(tmp_path / "a.tflite", plan=tmp_path / "plan.json", report=tmp_path / "a.html")
    calibrator = quantkit.Calibrator(quantkit.load(path))
    calibrator.observe(IMAGES[:1])
    for options in ({"plan": tmp_path / "plan.json"}, {"stats": calibrator.statistics()}):
        assert quantkit.quantize(path, **options).to_bytes() == first.to_bytes()


def test_statistics_do_not_fit_a_model_with_other_scales(tmp_path):
    calibrator = quantkit.Calibrator(quantkit.load(saved(network(), tmp_path)))
    calibrator.observe(IMAGES[:1])
    other = network()
    scale = next(tensor for tensor in other.graph.initializer if tensor.name == "h_s")
    scale.raw_data = np.float32(0.02).tobytes()
    with pytest.raises(QuantkitError, match="statistics"):
        quantized(other, tmp_path, stats=calibrator.statistics())


@pytest.mark.parametrize(
    "options",
    [
        *({"recipe": name} for name in ("float", "fp16", "weights-int8", "dynamic-int8")),
        *({"recipe": name} for name in ("dynamic-int4", "int16x8", "w4a8")),
        {"min_sqnr": 30, "data": IMAGES},
    ],
    ids=lambda options: options.get("recipe", "budget"),
)
def test_the_implied_relu_acts_in_every_recipe(tmp_path, options):
    assert sqnr(network(), quantized(network(), tmp_path, **options)[0], IMAGES) > 30


def test_a_missing_range_is_named_and_then_calibrated(tmp_path):
    proto = network(last="e = Exp(out) y = Add(e, out)")
    with pytest.raises(QuantkitError, match=r"--data.* none for 'net/out', 'net/e', 'y'\."):
        quantized(proto, tmp_path, recipe="int8")
    model, text = quantized(proto, tmp_path)
    assert "none for 'net/out'" in text and layer(model, "ADD").outputs[0].dtype == "float32"
    model, text = quantized(proto, tmp_path, IMAGES, recipe="int8", integer_only=True)
    assert_kept(model)
    assert "Calibration gave those" in text and sqnr(proto, model, IMAGES) > 25


def test_weights_that_are_not_pinned_are_fitted(tmp_path):
    text = f"""(float[1,64] x) => (float[1,8] y) {{
        {pinned("a", "x")} first = MatMul(a, w) {pinned("h", "first")}
        out = MatMul(h, v) {pinned("y", "out")} }}"""
    edges = ranges(np.int8, a=(0.03, 0), h=(0.05, -128), y=(0.2, 0))
    proto = build(text, w=(64, 16), v=(16, 8), **edges)
    model, summary = quantized(proto, tmp_path, normal(300, 64), recipe="w4a8")
    hidden = layer(model, "FULLY_CONNECTED").outputs[0]
    assert parameters(hidden) == ("int8", np.float32(0.05), -128)
    assert "rounding" in summary and sqnr(proto, model, ROWS) > 15


@pytest.mark.parametrize(("dtype", "shift"), [("int8", 0), ("uint8", 128)])
def test_integer_inputs_and_outputs_have_the_pinned_scales(tmp_path, dtype, shift):
    graph = quantized(network(), tmp_path, io=dtype)[0].graphs[0]
    assert parameters(graph.inputs[0]) == (dtype, np.float32(0.03), 3 + shift)
    assert parameters(graph.outputs[0]) == (dtype, np.float32(0.02), -5 + shift)


def test_a_batch_norm_folds_into_the_scales(tmp_path):
    proto = network(between="n = BatchNormalization(conv, gain, scales, scales, ones)")
    model, _ = quantized(proto, tmp_path)
    signs = np.int8([1, -1, 1, 1]).reshape(4, 1, 1, 1)
    weights = layer(model, "CONV_2D").input(1)
    np.testing.assert_array_equal(weights.data, signs * KERNEL.transpose(0, 2, 3, 1))
    assert "MUL" not in ops(model) and sqnr(proto, model, IMAGES) > 35


def test_pools_constants_and_readers_of_the_unrounded_value(tmp_path):
    proto = build(
        f"""(float[1,3,6,6] x) => (float[1,3,3,3] y, float[1,3,6,6] z) {{ {pinned("a", "x")}
            pool = AveragePool<kernel_shape=[2,2], strides=[2,2]>(a) {pinned("y", "pool")}
            c = DequantizeLinear(offset, c_s, c_z) sum = Add(a, c)
            {pinned("narrow", "sum")} {pinned("wide", "sum")}
            both = Add(narrow, wide) {pinned("z", "both")}
        }}""",
        offset=integers(3, 1, 1),
        **ranges(np.int8, a=(0.03, 0), y=(0.011, 0), c=(0.02, 7), narrow=(0.003, 0)),
        **ranges(np.int8, wide=(0.041, 0), z=(0.047, 0)),
    )
    model, _ = quantized(proto, tmp_path)
    assert parameters(layer(model, "ADD").input(1)) == ("int8", np.float32(0.02), 7)
    found = run(model, x=IMAGES[:1])
    for name, expected in reference(proto, {"x": IMAGES[:1]}).items():
        np.testing.assert_allclose(found[name], expected, atol=0.1)


def test_integers_that_other_ops_read(tmp_path):
    text = """(float[1,64] x) => (float[64,1] y, uint8[1,64] q) {
        q = QuantizeLinear(x, s, z) t = Transpose(q) y = DequantizeLinear(t, s, z) }"""
    proto = build(text, s=0.03, z=np.uint8(120))
    found = run(converted(proto), x=ROWS[:1])
    for name, expected in reference(proto, {"x": ROWS[:1]}).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-6)


def test_int16_activations(tmp_path):
    edges = ranges(np.int16, a=(2e-4, 0), y=(3e-4, 0))
    proto = dense(integers(64, 8), 0.002, np.int8(0), edges=edges)
    model, _ = quantized(proto, tmp_path)
    assert parameters(layer(model, "FULLY_CONNECTED").outputs[0]) == ("int16", np.float32(3e-4), 0)
    assert sqnr(proto, model, ROWS) > 70


@pytest.mark.parametrize("recipe", [None, "int8", "fp16"])
def test_a_target_without_int16x8_refuses_16_bit_ranges(tmp_path, recipe):
    edges = ranges(np.int8, a=(0.03, 0)) | ranges(np.int16, y=(3e-4, 0))
    proto = dense(integers(64, 8), 0.002, np.int8(0), edges=edges)
    with pytest.raises(QuantkitError, match=r"gpu target cannot run int16x8.*16-bit ranges, at '"):
        quantized(proto, tmp_path, target="gpu", recipe=recipe)


@pytest.mark.parametrize(
    ("joined", "scales"),
    [((0.04, 0), (0.03, 1 / 256)), ((0.02, -128), (0.02, 1 / 256))],
    ids=["wider", "relu"],
)
def test_split_parts_keep_their_own_ranges_unless_the_joined_one_clips(tmp_path, joined, scales):
    proto = build(
        f"""(float[1,64] x) => (float[1,128] y) {{ {pinned("a", "x")}
            gate = Sigmoid(a) {pinned("b", "gate")}
            both = Concat<axis=1>(a, b) {pinned("y", "both")}
        }}""",
        **ranges(np.int8, a=(0.03, 0), b=(1 / 256, -128), y=joined),
    )
    model, text = quantized(proto, tmp_path, split_outputs=True, output_type="int8")
    outputs = model.signatures[0].output_tensors()
    assert "was split along axis 1" in text
    assert [parameters(outputs[name])[1] for name in ("y_0", "y_1")] == [*np.float32(scales)]
    found = run(quantized(proto, tmp_path, split_outputs=True)[0], x=ROWS[:1])
    (expected,) = reference(proto, {"x": ROWS[:1]}).values()
    np.testing.assert_allclose(np.hstack([found["y_0"], found["y_1"]]), expected, atol=0.021)


def test_few_samples_are_a_warning_only_where_they_give_ranges(tmp_path):
    few, said = IMAGES[:5], "too few for the ranges"
    partly = network(last="y = Exp(out)")
    assert said in quantized(partly, tmp_path, few, recipe="int8", effort="fast")[1]
    assert said not in quantized(partly, tmp_path, few, recipe="fp16")[1]
    result = quantkit.quantize(path := saved(network(), tmp_path), few)
    result.save(tmp_path / "q.tflite")
    for report in (result.report, quantkit.compare(path, tmp_path / "q.tflite", few)):
        assert said not in " ".join(report.to_text().split())


def test_int4_weights(tmp_path):
    weights = integers(64, 8, low=-6, high=5)
    zeros = np.zeros(8, INT4)
    proto = dense(weights.astype(INT4), np.linspace(0.01, 0.04, 8), zeros, edges=EDGES)
    for recipe, dtype in (("int8", "int8"), ("w4a8", "int4")):
        stored = layer(quantized(proto, tmp_path, recipe=recipe)[0], "FULLY_CONNECTED").input(1)
        assert stored.dtype == dtype
        np.testing.assert_array_equal(stored.data, weights.T)


def test_blocks(tmp_path):
    weights, scale = integers(64, 8, low=-6, high=5), np.linspace(0.01, 0.04, 16).reshape(2, 8)
    unsigned, zeros = (weights + 8).astype(UINT4), np.full((2, 8), 8, UINT4)
    proto = dense(unsigned, scale, zeros, "axis=0, block_size=32")
    model, text = quantized(proto, tmp_path)
    stored = layer(model, "FULLY_CONNECTED").input(1)
    assert (stored.dtype, stored.quantization.block_size) == ("int4", 32)
    np.testing.assert_array_equal(stored.data, weights.T)
    assert "bfloat16" in text and sqnr(proto, model, ROWS) > 35


@pytest.mark.parametrize(
    ("weights", "scale", "zero", "note"),
    [
        (integers(64, 8, low=0, high=255, dtype=np.uint8), 0.001, np.uint8(90), "asymmetric"),
        (integers(64, 8), np.linspace(1e-3, 2e-3, 64), np.zeros(64, np.int8), "another axis"),
        (integers(64, 8, low=-128, high=-100), 0.001, np.int8(0), "became -127"),
    ],
)
def test_weights_that_tflite_cannot_hold(tmp_path, weights, scale, zero, note):
    proto = dense(weights, scale, zero, "axis=0", EDGES)
    model, text = quantized(proto, tmp_path)
    stored = layer(model, "FULLY_CONNECTED").input(1)
    assert stored.data.min() >= -127 and not stored.quantization.zero_point.any()
    assert note in text and sqnr(proto, model, ROWS) > 30


@pytest.mark.parametrize(
    ("scale", "zero", "message"),
    [
        (np.linspace(0.1, 0.2, 64), np.zeros(64, np.int8), "a scale for each channel"),
        (0.1, np.uint16(100), "symmetric int16"),
        (0.1, np.zeros((), FLOAT8), "float8_e4m3fn"),
        (0.0, np.int8(0), "not a positive number"),
    ],
)
def test_activations_that_tflite_cannot_hold(scale, zero, message):
    text = f"(float[1,64] x) => (float[1,64] y) {{ {pinned('y', 'x')} }}"
    proto = build(text, opset=21, y_s=scale, y_z=zero)
    proto.ir_version = 10
    with pytest.raises(QuantkitError, match=rf"QuantizeLinear \('net/y_q'\): .*{message}"):
        converted(proto)


def test_compare_does_not_take_the_implied_relu_for_an_error(tmp_path):
    path = saved(network(), tmp_path)
    quantkit.quantize(path).save(tmp_path / "q.tflite")
    report = quantkit.compare(path, tmp_path / "q.tflite", IMAGES)
    rows = {row.op: row for row in report.layers}
    assert report.verdict == "good" and "DEQUANTIZE" not in rows
    assert rows["CONV_2D"].error.added_db > 40


@pytest.mark.parametrize(("high", "stored"), [(3, "table"), (7, "int4"), (100, "int8")])
def test_a_table_recipe_keeps_pinned_weights_in_the_bits_that_they_need(tmp_path, high, stored):
    weights = integers(512, 32, low=-high, high=high)
    proto = dense(weights, np.float32(0.01), np.int8(0), edges=EDGES)
    model = quantized(proto, tmp_path, recipe="w3a8", target="micro")[0]
    found = layer(with_tables_looked_up(model), "FULLY_CONNECTED").input(1)
    assert ("table" if found.index_bits == 3 else found.dtype) == stored
    np.testing.assert_array_equal(found.data, weights.T)
