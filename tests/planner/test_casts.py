"""Casts between integers and real numbers, in files with no float op."""

import numpy as np
import pytest

import quantkit
from quantkit.calibrator import calibrate
from quantkit.data import open_dataset
from quantkit.errors import QuantkitError
from quantkit.execution import MICRO, Program
from quantkit.exporter import export
from quantkit.importer.tflite import read_tflite
from quantkit.planner.builder import PlanBuilder
from quantkit.planner.choices import Choices
from quantkit.precision import INT8, INT16X8
from tests.planner.kit import Net, f32, quantized, request_for

WIDTH = 16
TARGETS = ["cpu", "micro"]


def _cast(net, x, dtype):
    return net.add("CAST", [x], x.shape, dtype)


def _draw(low, high, dtype, count=32):
    values = np.random.default_rng(0).integers(low, high, (count, WIDTH), endpoint=True)
    values[0, :2] = low, high
    return values.astype(dtype)


def _integer_only(model, x, target="cpu"):
    result = quantized(model, data={"x": x}, effort="fast", integer_only=True, target=target)
    assert result.float_ops == []
    return result


@pytest.fixture(scope="module")
def run():
    with Program() as litert, Program(MICRO) as micro:

        def run(result, x, target="cpu"):
            program = micro if target == "micro" else litert
            program.load(result.model, "cast.tflite")
            [y] = program.run(result.model.signatures[0].key, {"x": x.reshape(1, WIDTH)}).values()
            return y[0]

        yield run


def _halved(dtype):
    net = Net()
    return net.model(net.op("MUL", _cast(net, net.input("x", (1, WIDTH), dtype), "float32"), 0.5))


@pytest.mark.parametrize(
    ("dtype", "low", "high", "target"),
    [
        ("bool", 0, 1, "cpu"),
        ("bool", 0, 1, "micro"),
        ("uint8", 0, 255, "cpu"),
        ("uint8", 0, 255, "micro"),
        ("int8", -128, 127, "cpu"),
        ("uint16", 0, 65535, "cpu"),
        ("int32", -40, 900, "micro"),
        ("int32", -(10**6), 10**7, "micro"),
        ("int64", 0, 10**7, "cpu"),
    ],
)
def test_integers_become_real_numbers(run, dtype, low, high, target):
    x = _draw(low, high, dtype)
    result = _integer_only(_halved(dtype), x, target)
    assert result.model.signatures[0].graph.inputs[0].dtype == dtype
    assert run(result, x[0], target) == pytest.approx(x[0] / 2, abs=(high - low) / 255)


@pytest.mark.parametrize(("dtype", "target"), [("int64", "cpu"), ("int32", "micro")])
def test_an_integer_beyond_calibration_saturates_and_the_plan_warns(run, dtype, target):
    result = _integer_only(_halved(dtype), _draw(-20, 40, dtype), target)
    beyond = np.resize(np.array([256, 2**16, 2**31 - 1, -(2**16)], dtype), WIDTH)
    assert run(result, beyond, target)[:4] == pytest.approx([20, 20, 20, -10], abs=0.2)
    assert "-20 to 40" in result.plan.warnings[0]


@pytest.mark.parametrize(("low", "warned"), [(0, False), (1, True)])
def test_a_mask_is_warned_of_only_if_it_never_changed(low, warned):
    result = _integer_only(_halved("int64"), _draw(low, 1, "int64"))
    assert bool(result.plan.warnings) == warned


def test_a_cast_does_not_give_its_scale_to_what_it_is_joined_with(run):
    net = Net()
    flags = _cast(net, net.input("x", (1, WIDTH), "bool"), "float32")
    model = net.model(net.concat(flags, net.op("MUL", flags, 0.3)))
    x = _draw(0, 1, "bool")
    assert run(_integer_only(model, x), x[0])[WIDTH:] == pytest.approx(0.3 * x[0], abs=0.01)


@pytest.mark.parametrize("target", TARGETS)
def test_ids_that_are_fed_as_floats_stay_exact(run, target):
    net = Net()
    rows = net.reshape(net.reshape(net.input("x", (1, WIDTH)), WIDTH, 1), 1, WIDTH)
    result = _integer_only(net.model(_cast(net, rows, "int32")), _draw(0, 900, "float32"), target)
    unseen = _draw(0, 32767, "float32")[0]
    assert run(result, unseen, target).tolist() == unseen.tolist()


@pytest.mark.parametrize(("dtype", "target"), [("int64", "cpu"), ("int32", "micro")])
def test_a_fraction_is_dropped_towards_zero(run, dtype, target):
    net = Net()
    model = net.model(_cast(net, net.input("x", (1, WIDTH)), dtype))
    x = f32(_draw(-100, 100, "int32") / 10)
    y = run(_integer_only(model, x, target), x[1], target)
    assert y.dtype == dtype and y.tolist() == x[1].astype(dtype).tolist()


def test_a_real_number_beyond_a_narrow_type_does_not_wrap(run):
    net = Net()
    model = net.model(_cast(net, net.input("x", (1, WIDTH)), "uint8"))
    result = _integer_only(model, f32(_draw(0, 2550, "int32") / 10))
    assert run(result, np.resize(f32([-3, 7.9, 300]), WIDTH))[:3].tolist() == [0, 7, 255]


def test_a_cast_to_bool_is_a_comparison(run):
    net = Net()
    model = net.model(_cast(net, net.input("x", (1, WIDTH)), "bool"))
    x = _draw(-2, 2, "float32")
    assert run(_integer_only(model, x), x[1]).tolist() == (x[1] != 0).tolist()


def test_real_numbers_too_large_to_count_in_int16_are_refused():
    net = Net()
    model = net.model(_cast(net, net.input("x", (1, WIDTH)), "int32"))
    with pytest.raises(QuantkitError, match=r"CAST 'cast' .*int16"):
        _integer_only(model, _draw(0, 50_000, "float32"))


def test_a_budget_or_a_saved_plan_cannot_change_a_casts_type():
    model = _halved("bool")
    data = open_dataset({"x": _draw(0, 1, "bool")}, model)
    builder = PlanBuilder(model, request_for(integer_only=True), calibrate(model, data), None)
    plan = builder.plan(Choices().setting({("cast", ""): INT16X8, ("mul", ""): INT16X8}, "asked"))
    assert [layer.precision for layer in plan.layers.values()] == [INT8, INT16X8]


def test_camera_bytes_are_read_by_a_quantize(tmp_path):
    net = Net()
    pixels = _cast(net, net.input("x", (1, WIDTH), "uint8"), "float32")
    export(net.model(net.dense(net.op("MUL", pixels, 1 / 255), 8))).write(tmp_path / "m.tflite")
    options = {"integer_only": True, "io": "uint8", "target": "micro"}
    result = quantkit.quantize(tmp_path / "m.tflite", _draw(0, 255, "uint8", 120), **options)
    result.save(tmp_path / "q.tflite")
    graph = read_tflite((tmp_path / "q.tflite").read_bytes()).signatures[0].graph
    assert graph.nodes[0].op == "QUANTIZE" and not any(t.is_float for t in graph.tensors())
    assert result.report.verdict == "good"
