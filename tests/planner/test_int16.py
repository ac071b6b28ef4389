"""What keeps transformers, recurrent cells and detectors accurate in a file with no float op."""

import numpy as np
import pytest

from quantkit.calibrator import calibrate
from quantkit.data import Splits, open_dataset
from quantkit.execution import MICRO, Program
from quantkit.exporter import export
from quantkit.ir import Node
from quantkit.plan import Plan
from quantkit.planner.builder import PlanBuilder
from quantkit.planner.choices import Choices
from quantkit.planner.search.int16_layers import int16_candidates
from quantkit.rewriter import rewrite
from tests.planner.kit import Net, Quantized, f32, i32, noise, offset_chain, quantized, request_for

WIDTH = 64


def _builder(model, x, target="cpu"):
    data = open_dataset({"x": x}, model)
    request = request_for(target=target, integer_only=True)
    return PlanBuilder(model, request, calibrate(model, data, storable=False), Splits.of(data))


def _file(builder, plan):
    return Quantized(builder.model, plan, export(rewrite(plan)).to_bytes())


def _widened(builder, *methods):
    choices = Choices(frozenset(methods), widened=frozenset(builder.islands))
    result = _file(builder, builder.plan(choices))
    assert result.float_ops == []
    return result


def _norm(centred=True):
    net = Net()
    x = net.input("x", (1, 8, WIDTH))

    def mean(values):
        return net.add("MEAN", [values, i32(2)], (1, 8, 1), keep_dims=True)

    if centred:
        centre = mean(x)
        square = net.op("SQUARED_DIFFERENCE", x, centre)
        x = net.op("SUB", x, centre)
    else:
        square = net.op("MUL", x, x)
    return net.model(net.op("MUL", x, net.op("RSQRT", net.op("ADD", mean(square), 1e-5))))


def _rows(spread, seed=0):
    """With an outlier in each, and sizes that differ `spread` times."""
    x = np.random.default_rng(seed).normal(size=(24, 8, WIDTH))
    x[..., 0] = 12
    return f32(x * np.geomspace(1, 1 / spread, 8)[:, None])


@pytest.mark.parametrize(("centred", "spread"), [(True, 4), (True, 100), (False, 100)])
def test_a_norm_keeps_its_quiet_rows(centred, spread):
    builder, test = _builder(_norm(centred), _rows(spread)), {"x": _rows(spread, seed=1)}
    result, passes = _widened(builder, "int16-norms"), 1 if spread < 10 else 2
    assert result.sqnr(test) > max(35, _widened(builder).sqnr(test) + 10)
    assert [node.outputs[0].dtype for node in result.nodes("RSQRT")] == ["int16"] * passes
    assert _file(builder, Plan(result.plan.model)).sqnr(test) > 100


def test_a_row_of_zeros_does_not_set_a_norms_scale():
    x = _rows(2)
    x[:, 0] = 0
    assert _widened(_builder(_norm(), 100 * x), "int16-norms").sqnr({"x": 100 * x}) > 40


def test_micro_runs_a_norm_in_two_passes():
    result = _widened(_builder(_norm(), _rows(100), "micro"), "int16-norms")
    with Program(MICRO) as micro:
        micro.load(result.model, "norm.tflite")
        assert result.sqnr({"x": _rows(100, seed=1)}, micro) > 40


def _counting_cell(returns_state=False):
    """One channel counts up for ever, and the others forget slowly."""
    net = Net()
    x = net.input("x", (1, 16))
    handle = net.add("VAR_HANDLE", [], (), "resource", shared_name="cell")
    kept = net.op("MUL", net.add("READ_VARIABLE", [handle], x.shape), [1] + [0.97] * 15)
    cell = net.op("ADD", kept, net.op("MUL", net.op("TANH", x), [1] + [0.1] * 15), name="cell")
    net.graph.append(Node("ASSIGN_VARIABLE", [handle, cell], []))
    start = Net("start", net.names)
    handle = start.add("VAR_HANDLE", [], (), "resource", shared_name="cell")
    start.graph.append(Node("ASSIGN_VARIABLE", [handle, start.constant(f32([[0] * 16]))], []))
    net.graph.nodes = [Node("CALL_ONCE", [], [], subgraphs=[start.graph]), *net.graph.nodes]
    model = net.model(net.op("TANH", cell), *[cell] * returns_state)
    x = noise(model, 600)["x"]
    x[:, 0] = 3
    return model, x


def test_the_search_clips_a_cell_that_counts_for_ever():
    model, x = _counting_cell()
    assert _widened(_builder(model, x), "consumer-limits").sqnr({"x": x}) < 22
    result = quantized(model, data={"x": x}, integer_only=True)
    assert "state-limits" in result.methods and result.float_ops == []
    assert result.tensor("cell").dtype == "int16"
    assert result.sqnr({"x": x}) > 35


def test_a_state_that_the_app_reads_is_not_clipped():
    assert "state-limits" not in _widened(_builder(*_counting_cell(True)), "state-limits").methods


@pytest.mark.parametrize("target", ["cpu", "micro"])
def test_a_table_stays_in_8_bits_beside_int16(target):
    net = Net()
    table = net.normal(200, WIDTH) * np.geomspace(1, 0.01, 200, dtype=np.float32)[:, None]
    rows = net.add("GATHER", [table, net.input("x", (1, 4), "int32")], (1, 4, WIDTH))
    ids = np.arange(200, dtype=np.int32).reshape(-1, 4)
    result = _widened(_builder(net.model(rows), ids[:10], target), "row-scales")
    assert {node.input(0).dtype for node in result.nodes("GATHER")} == {"int8"}
    # Rows that calibration never saw, a hundredth the size of the largest.
    assert result.sqnr({"x": ids[-5:]}) > 35


def test_a_score_can_rise_above_those_of_calibration():
    net = Net()
    # The last channel is not read. It gives the input's range room for a confident score.
    logits = net.dense(net.input("x", (1, 9)), 8, weights=np.eye(8, 9) * 2, bias=[-8] * 8)
    model = net.model(net.op("LOGISTIC", net.reshape(logits, 1, 2, 4)))
    x = noise(model)["x"]
    x[0, 8], test = 6, {"x": f32([[5.5] * 9])}
    builder = _builder(model, x)
    assert _widened(builder).sqnr(test) < 10
    assert _widened(builder, "score-headroom").sqnr(test) > 30


def test_a_swish_needs_no_range_far_below_zero():
    net = Net()
    x = net.op("MUL", net.input("x", (1, WIDTH)), 1.0, name="logit")
    model = net.model(net.op("MUL", x, net.op("LOGISTIC", x)))
    builder = _builder(model, np.minimum(noise(model, std=30)["x"], 4))
    result = _file(builder, builder.plan(Choices(frozenset(["consumer-limits"]))))
    assert result.tensor("logit").quantization.scale == pytest.approx(12 / 255)


def test_cautious_smoothing_leaves_room_in_a_channel_that_never_fired():
    net = Net()
    model = net.model(net.dense(net.op("RELU", net.input("x", (1, 8, WIDTH))), WIDTH))
    x = np.abs(noise(model, 128)["x"]) + 1
    x[0, 0, :3] = 60, 50, 40
    test = x[1:9].copy()
    test[:, 0, 10:20] = 12
    builder, test = _builder(model, x), {"x": test}
    bold = _widened(builder, "smoothing").sqnr(test)
    assert _widened(builder, "smoothing", "cautious-smoothing").sqnr(test) > bold + 3


def test_int16_is_offered_to_the_ends_and_then_to_the_noisiest_layers():
    model = offset_chain(100)
    work = _builder(model, noise(model)["x"]).working_copy(Choices())
    ends, noisiest, _ = int16_candidates(work, work)
    assert ends == ({"layer0", "layer16"}, pytest.approx(2 / 17))
    assert noisiest[0] == {"layer7", "layer8"}
    result = quantized(model, data=noise(model, 30), integer_only=True)
    assert result.tensor("layer7").dtype == "int16" and result.float_ops == []
    assert result.layer("layer3").precision.name == "int8"
    assert result.sqnr() > quantized(model, integer_only=True, effort="fast").sqnr() + 3
