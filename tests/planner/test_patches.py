"""An int4 convolution is written as a FULLY_CONNECTED over its patches, where that is faster."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import quantkit
from quantkit.execution.runtimes.compiled import CompiledSession
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.exporter.buffers import raw_bytes
from quantkit.importer.tflite import read_tflite
from quantkit.ir import Model, Node
from quantkit.precision import INT8, W4A8
from quantkit.rewriter import rewrite
from quantkit.targets import target_named
from quantkit.working.request import Budget
from tests.front import models
from tests.planner.kit import Net, f32, noise, quantized
from tests.planner.test_shared_weights import samples, signatures, stored_weights

CPU = target_named("cpu")


def convolve(net, x, window=(3, 3), stride=(1, 1), dilation=(1, 1), padding="SAME", **options):
    units, groups = options.get("units", 32), options.get("groups", 1)
    reach = [(k - 1) * d * (padding == "VALID") for k, d in zip(window, dilation, strict=True)]
    sizes = zip(x.shape[1:3], reach, stride, strict=True)
    image = [-(-(size - lost) // step) if size > 0 else -1 for size, lost, step in sizes]
    shape = (units, *window, x.shape[3] // groups)
    return net.add(
        "CONV_2D",
        [x, net.normal(*shape, std=np.prod(shape[1:]) ** -0.5), net.normal(units)],
        (x.shape[0], *image, units),
        name="conv",
        padding=padding,
        fused_activation_function="RELU",
        stride_h=stride[0],
        stride_w=stride[1],
        dilation_h_factor=dilation[0],
        dilation_w_factor=dilation[1],
    )


def convolution(shape=(1, 17, 20, 32), **options):
    net = Net()
    return net.model(convolve(net, net.input("x", shape), **options))


def images(*shape):
    """Off centre, so that padding with anything but the zero point would show."""
    return f32(np.random.default_rng(3).normal(0.7, size=shape))


def in_four_bits(model, image=None, **options):
    image = image or model.signatures[0].graph.inputs[0].shape[1:]
    return quantized(model, "w4a8", {"x": images(8, *image)}, "fast", **options)


def as_convolutions(result):
    return export(rewrite(replace(result.plan, as_dense=set()))).to_bytes()


def run(content, x, xnnpack=True):
    kernels = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    return next(iter(interpreter.get_signature_runner()(x=x).values()))


def assert_same_sums(result, x):
    expected = run(as_convolutions(result), x, xnnpack=False)
    np.testing.assert_array_equal(run(result.content, x, xnnpack=False), expected)
    # XNNPACK rounds its sums in float.
    step = result.nodes("DEQUANTIZE")[0].input(0).quantization.scale.item()
    np.testing.assert_allclose(run(result.content, x), expected, atol=1.01 * step)


@pytest.mark.parametrize(
    "options",
    [
        {"window": (1, 1)},
        {"window": (1, 1), "stride": (2, 2)},
        {},
        {"padding": "VALID"},
        {"stride": (2, 2)},
        {"stride": (2, 3), "padding": "VALID"},
        {"window": (2, 2), "stride": (3, 3)},
        {"window": (4, 4), "stride": (4, 4), "padding": "VALID"},
        {"window": (7, 7), "stride": (2, 2)},
        {"window": (1, 11)},
        {"window": (17, 20), "padding": "VALID"},
        {"dilation": (2, 3)},
        {"dilation": (3, 2), "stride": (2, 2), "padding": "VALID"},
        {"shape": (1, 17, 20, 3), "window": (4, 4), "units": 64},
    ],
    ids=str,
)
def test_patches_give_the_sums_of_the_convolution_in_one_piece(options):
    result = in_four_bits(convolution(**options))
    assert not result.nodes("CONV_2D")
    assert result.matrix_types == {("int8", "int4")}
    assert (result.layer("conv").op, result.layer("conv").precision) == ("CONV_2D", W4A8)
    assert LiteRTSession(result.content).division() == (1, {})
    assert_same_sums(result, images(*result.model.signatures[0].graph.inputs[0].shape))


def test_xnnpack_still_declines_the_convolution():
    plain = as_convolutions(in_four_bits(convolution()))
    assert list(LiteRTSession(plain).division().declined.values()) == ["CONV_2D"]


@pytest.mark.parametrize("stride", [(1, 1), (2, 2)])
def test_the_batch_size_stays_free(stride):
    result = in_four_bits(convolution((-1, 17, 20, 32), stride=stride))
    assert not result.nodes("CONV_2D")
    assert LiteRTSession(result.content).division() == (1, {})
    for batch in (1, 3):
        assert_same_sums(result, images(batch, 17, 20, 32))


@pytest.mark.parametrize(
    ("options", "op"),
    [
        ({"window": (1, 1)}, "FULLY_CONNECTED"),
        ({"window": (1, 1), "stride": (2, 2)}, "CONV_2D"),
        ({}, "CONV_2D"),
    ],
)
def test_an_image_of_unknown_size_gets_no_patches(options, op):
    result = in_four_bits(convolution((1, -1, -1, 32), **options), (12, 12, 32))
    assert [node.op for node in result.nodes("CONV_2D", "FULLY_CONNECTED")] == [op]
    assert_same_sums(result, images(1, 5, 9, 32))


@pytest.mark.parametrize(
    "options",
    [{"groups": 2}, {"units": 1}, {"shape": (1, 17, 20, 31)}, {"shape": (1, 2, 2, 8)}],
    ids=["grouped", "one filter", "odd filters", "tiny"],
)
def test_the_convolution_stays_where_patches_cannot_help(options):
    result = in_four_bits(convolution(**options))
    assert [node.input(1).dtype for node in result.nodes("CONV_2D")] == ["int4"]


def test_patches_too_large_to_hold_are_not_gathered_and_the_cost_says_so():
    small, large = (convolution((1, size, size, 64)) for size in (256, 512))
    ratios = [CPU.cost(n, W4A8) / CPU.cost(n, INT8) for m in (small, large) for n in m.nodes()]
    assert ratios[0] < 1.5 and ratios[1] > 3


@pytest.mark.parametrize(
    ("release", "op", "first"),
    [
        ("tflite-2.14", "CONV_2D", "tflite-2.14"),
        ("litert-1.4", "CONV_2D", "tflite-2.14"),
        ("litert-2.0", "FULLY_CONNECTED", "litert-1.1"),
        (None, "FULLY_CONNECTED", "litert-1.1"),
    ],
)
def test_a_release_with_no_fast_dense_kernel_keeps_the_convolution(release, op, first, tmp_path):
    source = models.write(convolution(), tmp_path / "model.tflite")
    result = quantkit.quantize(
        source, images(8, 17, 20, 32), recipe="w4a8", effort="fast", oldest_runtime=release
    )
    assert op in {node.op for node in read_tflite(result.to_bytes()).nodes()}
    assert result.report.to_dict()["oldest_runtime"] == first
    advised = "for speed on LiteRT 1.3 and LiteRT 1.4" in " ".join(str(result.report).split())
    assert advised == (op != "CONV_2D")


def test_a_microcontroller_keeps_the_convolution():
    pytest.importorskip("tflite_micro")
    assert in_four_bits(convolution(), target="micro").nodes("CONV_2D")


def test_weights_are_stored_once_whatever_form_each_use_takes():
    model = signatures(convolve, a=(1, 16, 16, 16), b=(1, 12, 12, 16), tiny=(1, 1, 1, 16))
    result = quantized(model, "w4a8", samples(model, 8), "fast")
    ops = [node.op for node in result.nodes("CONV_2D", "FULLY_CONNECTED")]
    assert ops == ["FULLY_CONNECTED", "FULLY_CONNECTED", "CONV_2D"]
    packed = bytes(raw_bytes(result.nodes("CONV_2D")[0].input(1)))
    assert stored_weights(result) == result.content.count(packed) == 1
    assert result.sqnr(samples(model, 4, seed=2)) > 15


def test_a_convolution_in_a_loop():
    net, shape = Net(), (1, 12, 12, 32)
    condition, body = Net("condition", net.names), Net("body", net.names)
    count, _ = condition.input("i", (), "int32"), condition.input("x", shape)
    condition.finish(condition.add("LESS", [count, np.int32(3)], (), "bool"))
    count, x = body.input("i", (), "int32"), body.input("x", shape)
    body.finish(body.add("ADD", [count, np.int32(1)], (), "int32"), convolve(body, x))
    results = net.tensor("count", (), "int32"), net.tensor("y", shape)
    x = net.input("image", shape)
    graphs = condition.graph, body.graph
    net.graph.append(Node("WHILE", [net.constant(np.int32(0)), x], results, subgraphs=graphs))
    model = Model.of(net.finish(results[1]))
    result = quantized(model, "w4a8", noise(model, 16), "fast")
    assert not result.nodes("CONV_2D")
    assert result.matrix_types == {("int8", "int4")}
    assert result.sqnr() > 15


def test_compiled_model_runs_it_with_separate_weights(tmp_path):
    result, x = in_four_bits(convolution(stride=(2, 2))), images(1, 17, 20, 32)
    export(rewrite(result.plan), "separate").save(tmp_path / "q.tflite")
    found = CompiledSession(tmp_path / "q.tflite", 1).run("serving_default", {"x": x})
    np.testing.assert_array_equal(found["conv"], run(result.content, x))


def test_a_size_budget_counts_the_ops_that_gather():
    net = Net()
    x = net.input("x", (1, 8, 8, 32))
    for _ in range(4):
        x = convolve(net, x)
    model = net.model(x)
    limit = len(quantized(model, "int8", effort="fast").content) * 9 // 10
    result = quantized(model, "int8", effort="fast", budget=Budget(max_size=limit))
    assert len(result.content) <= limit
    assert {node.input(1).dtype for node in result.nodes("FULLY_CONNECTED")} == {"int4"}


@pytest.fixture
def thin(tmp_path):
    """Each layer's patches take more bytes than 4 bits save."""
    net = Net()
    x = net.input("x", (1, 32, 32, 12))
    for _ in range(6):
        x = convolve(net, x, units=12)
    source = models.write(net.model(x), tmp_path / "thin.tflite")
    return partial(quantkit.quantize, source, images(24, 32, 32, 12), effort="fast")


def test_a_file_that_four_bits_do_not_shrink_says_so(thin):
    narrow = thin(recipe="w4a8").report
    assert narrow.size >= thin(recipe="int8").report.size
    assert any("outweigh what 4 bits save" in note for note in narrow.notes)


@pytest.mark.parametrize("budget", [{"max_size": 8000}, {"min_sqnr": 3, "optimize": "size"}])
def test_a_budget_that_needs_the_bytes_keeps_the_convolutions(thin, budget, tmp_path):
    result = thin(**budget)
    assert result.report.size <= 8000
    weights = {
        (n.op, n.input(1).dtype) for n in read_tflite(result.to_bytes()).nodes() if n.inputs[1:]
    }
    assert ("CONV_2D", "int4") in weights and {op for op, _ in weights} == {"CONV_2D"}
    assert any("keep their own op" in note for note in result.report.notes)
    result.save(tmp_path / "q.tflite", plan=tmp_path / "plan.json")
    assert thin(plan=tmp_path / "plan.json").to_bytes() == result.to_bytes()


def test_a_budget_for_size_still_writes_a_1x1_as_dense(tmp_path):
    net = Net()
    x = convolve(net, net.input("x", (1, 12, 12, 32)), units=64)
    source = models.write(net.model(convolve(net, x, (1, 1), units=64)), tmp_path / "m.tflite")
    job = partial(quantkit.quantize, source, images(24, 12, 12, 32), effort="fast")
    result = job(min_sqnr=3, optimize="size")
    layers = [
        (n.op, n.input(1).dtype) for n in read_tflite(result.to_bytes()).nodes() if n.inputs[1:]
    ]
    assert layers == [("CONV_2D", "int4"), ("FULLY_CONNECTED", "int4")]
    result.save(tmp_path / "q.tflite", plan=tmp_path / "plan.json")
    assert job(plan=tmp_path / "plan.json").to_bytes() == result.to_bytes()


def test_a_plan_keeps_the_form_of_its_convolutions(thin, tmp_path):
    result, path = thin(recipe="w4a8"), tmp_path / "plan.json"
    result.save(tmp_path / "q.tflite", plan=path)
    assert thin(plan=path).to_bytes() == result.to_bytes()
    plan = json.loads(path.read_text())
    assert plan.pop("dense_convolutions") == "all"
    path.write_text(json.dumps(plan))
    assert "FULLY_CONNECTED" not in {n.op for n in read_tflite(thin(plan=path).to_bytes()).nodes()}


def test_reports_speak_of_the_convolution(tmp_path):
    net = Net()
    model = net.model(convolve(net, convolve(net, net.input("x", (1, 12, 12, 32))), (1, 1)))
    source, data = models.write(model, tmp_path / "model.tflite"), images(24, 12, 12, 32)
    result = quantkit.quantize(source, data, recipe="w4a8", effort="fast")
    result.save(tmp_path / "q.tflite")
    for report in (result.report, quantkit.compare(source, tmp_path / "q.tflite", data)):
        rows = [row for row in report.layers if row.op != "INPUT"]
        assert [(row.op, row.precision) for row in rows] == [("CONV_2D", "w4a8")] * 2
        assert [row.error.cause for row in rows] == ["weights"] * 2
        assert rows[0].bytes == 32 * 32 * 9 // 2 + 32 * 4
