"""An op that a target lacks is written as ops that it has, and the file is run there."""

import json

import numpy as np
import pytest

import quantkit
from quantkit.calibrator import calibrate
from quantkit.data import open_dataset
from quantkit.errors import QuantkitError
from quantkit.execution import MICRO, Program
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.ir import Node
from quantkit.passes.respelling import RESPELLINGS
from quantkit.planner.assign.respell import respelled_at_best
from quantkit.planner.prepare import FUSION_NAMES
from quantkit.planner.stored.plan_file import load_plan
from quantkit.precision import FLOAT, INT16X8
from quantkit.targets import target_named
from quantkit.working.request import LayerRule
from tests.passes import respelling_cases as cases
from tests.passes.respelling_cases import CASES, Case, one, two
from tests.planner.kit import Net, f32, i32, quantized
from tests.targets.cmsis_nn_cases import IN_INT8, IN_INT16, OF_HIGH_RANK

KEY = "serving_default"


@pytest.fixture(scope="module")
def micro():
    with Program(MICRO) as program:
        yield program


def planned(case, recipe="int8", **options):
    options = {"target": "micro", "integer_only": True, "effort": "fast"} | options
    return quantized(case.model(), recipe, options.pop("data", case.samples(48, 0)), **options)


def outputs(session, case, samples):
    feeds = (sample.feed for sample in open_dataset(samples, case.model()))
    return np.float64([next(iter(session.run(KEY, feed).values())) for feed in feeds])


def in_float(model):
    return LiteRTSession(export(model).to_bytes())


def sqnr(case, session):
    # Those of calibration, since a fresh sample can be an outlier.
    samples = case.samples(16, 0)
    expected, found = (outputs(s, case, samples) for s in (in_float(case.model()), session))
    assert found.shape == expected.shape
    return 10 * np.log10(np.sum(expected**2) / (np.sum((found - expected) ** 2) + 1e-30))


def ops(result):
    return [node.op for node in result.model.nodes() if not node.op.endswith("QUANTIZE")]


def approximations(result):
    return [note for note in result.plan.notes if "is approximate" in note]


def test_each_respelling_has_a_case_and_a_name_of_its_own():
    tested = CASES + OF_HIGH_RANK + IN_INT8 + IN_INT16
    assert {case.respelling for case in tested} == {rule.name for rule in RESPELLINGS}
    assert len(set(FUSION_NAMES)) == len(FUSION_NAMES)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_runs_on_micro_in_integers(case, micro):
    result = planned(case)
    assert case.respelling in result.plan.saved()["fusions"]
    assert result.float_ops == []
    assert sqnr(case, in_float(result.plan.model)) > case.float_db
    assert case.float_db == 100 or approximations(result)
    micro.load(result.model)
    assert sqnr(case, micro) > case.least_db


CURVES = [
    Case("EXP", one("EXP")),
    Case("LOG", one("LOG"), interval=(0.2, 9)),
    Case("SQRT", one("SQRT"), interval=(0, 500)),
    Case("SIN", one("SIN"), interval=(-5, 5)),
    Case("POW", one("POW", f32(-1.3)), interval=(1, 4)),
    Case("a run", lambda n, x: n.op("LOG", n.op("ADD", n.op("EXP", x), 7)), interval=(-20, 20)),
]


@pytest.mark.parametrize("recipe, least_db", [("int8", 32), ("w4a8", 32), ("int16x8", 42)])
@pytest.mark.parametrize("case", CURVES, ids=str)
def test_any_other_curve_becomes_segments_within_the_stated_error(case, recipe, least_db, micro):
    result = planned(case, recipe)
    planned_ops = [layer.op for layer in result.plan.layers.values() if layer.op != "RESHAPE"]
    assert planned_ops == ["FULLY_CONNECTED", "FULLY_CONNECTED"]
    assert len(ops(result)) == 4 or recipe == "int16x8"
    assert result.matrix_types == {("int16" if recipe == "int16x8" else "int8", "int8")}
    assert "within 0.25% of the result's range" in approximations(result)[0]
    models, samples = (case.model(), result.plan.model), case.samples(48, 0)
    expected, found = (outputs(in_float(model), case, samples) for model in models)
    assert np.abs(found - expected).max() < 0.0025 * np.ptp([0, *expected.flat])
    micro.load(result.model)
    assert sqnr(case, micro) > least_db


def test_segments_take_any_sizes():
    case = Case("", one("SIN"), (-1, -1, 6))
    x = f32(np.random.default_rng(0).uniform(-3, 3, (40, 5, 6)))
    result = quantized(case.model(), data={"x": x}, integer_only=True, effort="fast")
    found = LiteRTSession(result.content).run(KEY, {"x": x[:2, :3]})["y"]
    np.testing.assert_allclose(found, np.sin(x[:2, :3]), atol=0.03)


def test_a_value_in_the_middle_of_a_curve_can_have_other_readers(micro):
    def build(n, x):
        grown = n.op("EXP", x)
        return n.concat(n.op("SIN", grown), grown, n.op("SQRT", n.op("MINIMUM", grown, 2)))

    case = Case("", build, interval=(-1, 1.5))
    micro.load(planned(case).model)
    assert sqnr(case, micro) > 33


def test_a_curve_that_segments_cannot_follow_is_refused_by_name():
    with pytest.raises(QuantkitError, match=r"SIN 'y', and 96 straight segments .* from -"):
        planned(Case("", one("SIN"), interval=(-200, 200)))


def test_an_activation_that_is_only_near_a_known_one_is_not_taken_for_it():
    case = Case("", lambda n, x: n.op("MINIMUM", cases.softplus(n, x), 20), interval=(-30, 30))
    assert sqnr(case, in_float(planned(case).plan.model)) > 45
    scaled = Case("", lambda n, x: n.op("DIV", x, n.op("ADD", n.op("EXP", n.op("NEG", x)), 1.01)))
    assert "sigmoids" not in planned(scaled).plan.saved()["fusions"]


def test_a_divisor_keeps_a_sign_that_calibration_did_not_show():
    calibrated, met = (Case("", two("DIV"), interval=span) for span in ((0.5, 3), (-3, -0.5)))
    assert sqnr(met, in_float(planned(calibrated).plan.model)) > 100
    assert ops(planned(Case("", cases.normalized))) == ["LOGISTIC", "SUM", "RSQRT", "MUL", "MUL"]


def test_upsampling_both_axes_is_one_resize():
    assert ops(planned(Case("", cases.upsampled, (1, 3, 4, 5)))) == ["RESIZE_NEAREST_NEIGHBOR"]


@pytest.mark.parametrize(
    "build, op",
    [
        (cases.conv3d(), "CONV_2D"),
        (cases.conv3d_transpose((3, 2, 2), (2, 2, 1), "SAME"), "TRANSPOSE_CONV"),
    ],
)
def test_a_volume_of_any_batch_size_is_one_fused_convolution(build, op):
    case = Case("", build, (-1, *cases.VOLUME[1:]))
    result = planned(case, target="cpu", integer_only=op != "CONV_2D")
    assert [node.op for node in result.nodes(op, "ADD", "RELU")] == [op]
    assert result.float_ops == []
    sessions = in_float(case.model()), LiteRTSession(result.content)
    expected, found = (next(iter(s.run(KEY, case.samples(3, 0)).values())) for s in sessions)
    np.testing.assert_allclose(found, expected, atol=0.02 * expected.max())


@pytest.mark.parametrize("build, in_float", [(cases.mish, ["DIV"]), (cases.softplus, [])])
def test_a_cpu_needs_no_search_to_hold_what_was_spelled_with_exp(build, in_float):
    case = Case("", build, interval=(-12, 12))
    result = planned(case, target="cpu", integer_only=False)
    assert result.float_ops == in_float
    assert sqnr(case, LiteRTSession(result.content)) > 35


def test_a_spelled_out_gelu_gets_the_form_that_micro_can_hold(micro):
    def build(n, x):
        inner = n.op("ADD", x, n.op("MUL", n.op("POW", x, 3), 0.044715))
        gate = n.op("ADD", n.op("TANH", n.op("MUL", inner, np.sqrt(2 / np.pi))), 1)
        return n.op("MUL", n.op("MUL", x, 0.5), gate)

    result = planned(case := Case("", build, interval=(-10, 10)))
    assert result.plan.saved()["fusions"] == ["curves", "gelu"]
    micro.load(result.model)
    assert sqnr(case, micro) > 35


@pytest.mark.parametrize("largest", [255, 4000, 0.01])
def test_values_of_any_size_can_be_compared(largest, micro):
    def build(n, x):
        return n.op("SELECT_V2", n.op("GREATER", x, largest / 2, dtype="bool"), x, 0.0)

    micro.load(planned(case := Case("", build, interval=(0, largest))).model)
    assert sqnr(case, micro) > 22


def test_int64_indices_inside_a_model_become_int32(micro):
    def build(n, x):
        rows = n.add("GATHER", [x, np.int64([3, 0])], (1, 2, 6), axis=1)
        best = n.add("ARG_MAX", [rows, np.int32(1)], (1, 6), "int64", output_type=4)
        return n.add("GATHER", [f32([5, 4]), best], (1, 6))

    result = planned(case := Case("", build))
    assert "int64" not in {tensor.dtype for tensor in result.model.tensors()}
    micro.load(result.model)
    assert sqnr(case, micro) > 30


@pytest.mark.parametrize("is_read", [False, True])
def test_a_seed_that_no_output_reads_is_dropped(is_read):
    net = Net()
    handle = net.add("VAR_HANDLE", [], (), "resource", shared_name="seed")
    seed = net.add("READ_VARIABLE", [handle], (2,), "int64")
    stepped = net.add("ADD", [seed, np.int64([0, 1])], (2,), "int64")
    net.graph.append(Node("ASSIGN_VARIABLE", [handle, stepped], []))
    model = net.model(net.op("TANH", net.input("x", (1, 8))), *[stepped] * is_read)
    left = [node.op for node in respelled_at_best(model, target_named("micro")).nodes()]
    assert left == ([node.op for node in model.nodes()] if is_read else ["TANH"])


def test_segments_are_widened_with_their_island_and_a_plan_repeats_them(tmp_path, micro):
    case, path = Case("", one("SIN")), tmp_path / "plan.json"
    path.write_text(json.dumps(planned(case).plan.saved() | {"widened": ["x"], "layers": []}))
    first = planned(case, saved=load_plan(path))
    assert first.matrix_types == {("int16", "int8")}
    micro.load(first.model)
    assert sqnr(case, micro) > 45
    path.write_text(json.dumps(first.plan.saved()))
    assert planned(case, saved=load_plan(path)).content == first.content


@pytest.mark.parametrize("target", ["cpu", "micro"])
def test_a_dear_respelling_is_not_used_where_float_is_allowed(target):
    case = Case("", two("DIV", lambda n, x: n.op("SIN", x)), interval=(1, 2))
    assert planned(case, target=target, integer_only=False).float_ops == ["SIN", "DIV"]


def test_the_float_recipe_respells_only_what_would_be_refused():
    case = Case("", lambda n, x: one("TILE", i32(1, 2, 1), shape=(1, 8, 6))(n, cases.swish(n, x)))
    result = planned(case, "float", integer_only=False)
    assert ops(result) == ["NEG", "EXP", "ADD", "DIV", "CONCATENATION"]


def test_a_rule_covers_all_the_ops_that_stand_for_its_layer():
    case = Case("", two("DIV"), interval=(1, 2))
    rule = LayerRule("rule 1", INT16X8, output_range=(-8, 8))
    result = planned(case, rules={"y": rule})
    assert {node.outputs[0].dtype for node in result.nodes("ABS", "RSQRT", "MUL")} == {"int16"}
    assert result.nodes("MUL")[-1].outputs[0].quantization.scale == pytest.approx(8 / 32767)
    assert sqnr(case, LiteRTSession(result.content)) > 35
    kept = planned(case, target="ethos-u", integer_only=False, rules={"y": LayerRule("", FLOAT)})
    assert ops(kept) == ["REVERSE_V2", "DIV"]


def test_a_plan_records_the_respellings_and_gives_the_same_file(tmp_path):
    case, path = Case("", cases.mish), tmp_path / "plan.json"
    first = planned(case, target="cpu")
    path.write_text(json.dumps(first.plan.saved()))
    assert planned(case, target="cpu", saved=load_plan(path)).content == first.content
    older = first.plan.saved() | {"fusions": [], "layers": []}
    path.write_text(json.dumps(older))
    assert "EXP" in ops(planned(case, target="cpu", saved=load_plan(path)))


def test_statistics_alone_allow_only_what_needs_no_new_range():
    def with_statistics(case, target):
        stats = calibrate(model := case.model(), open_dataset(case.samples(48, 0), model))
        return planned(case, data=None, stats=stats, target=target)

    result = with_statistics(case := Case("", cases.mish), "micro")
    assert any("sigmoids was skipped" in note for note in result.plan.notes)
    assert result.float_ops == []
    assert sqnr(case, LiteRTSession(result.content)) > 35
    with pytest.raises(QuantkitError, match=r"DIV 'y' must be respelled .* only --data"):
        with_statistics(Case("", two("DIV"), interval=(1, 2)), "cpu")


def test_what_no_respelling_covers_is_refused_with_what_to_change():
    net, target = Net(), target_named("micro")
    x = net.op("SIGN", net.op("GELU", net.input("x", (1, 8))))
    model = net.model(net.add("ARG_MAX", [x, np.int32(1)], (1,), "int64", "best", output_type=4))
    with pytest.raises(QuantkitError, match=r"cannot run ARG_MAX at 'best' \(.*int32 indices"):
        target.check_model(respelled_at_best(model, target))


def test_quantize_respells_before_it_checks_the_target(tmp_path):
    case = Case("", lambda n, x: n.op("SIGN", n.op("GELU", cases.upsampled(n, x))), (1, 3, 4, 5))
    export(case.model()).write(path := tmp_path / "float.tflite")
    result = quantkit.quantize(path, case.samples(32, 0), target="micro", effort="fast")
    assert "is approximate" in str(result.report)
