"""`--target gpu` from end to end."""

import flatbuffers
import pytest
from ai_edge_litert import schema_py_generated as fb

import quantkit
from quantkit.exporter import export
from quantkit.precision import PRECISIONS
from quantkit.targets import target_named
from quantkit.verifier.cpu_ops import CUT_OFF
from tests.calibrator.models import loop, times
from tests.execution.models import accumulator
from tests.gpu.kit import built, for_gpu, left_to_cpu
from tests.gpu.test_float16 import ROWS, rms_norm
from tests.planner.kit import Net, i32, noise, small_cnn


def interrupted(net, x):
    """The GPU mirrors in one of the two modes."""
    x, amounts = net.op("TANH", x, name="first"), i32([0, 0], [1, 1], [0, 0], [0, 0])
    x = net.add("MIRROR_PAD", [x, amounts], (1, 6, 4, 4), name="symmetric", mode=1)
    x = net.add("MIRROR_PAD", [x, amounts], (1, 8, 4, 4), name="reflected", mode=0)
    return net.conv(net.conv(x, 4), 4)


@pytest.fixture
def quantize(tmp_path):
    def run(model, **options):
        export(model).write(tmp_path / "model.tflite")
        return quantkit.quantize(tmp_path / "model.tflite", noise(model), **options)

    return run


def test_the_default_is_fp16_verified_on_the_gpu_and_not_timed(gpu, quantize):
    report = quantize(built(rms_norm(300), ROWS), target="gpu").report
    found = report.to_dict()
    assert (found["recipe"], found["runtime"], found["cpu_ops"]) == ("fp16", "gpu", [])
    assert found["verdict"] == "good"
    assert "the GPU runs every op;" in report.to_text()
    assert "Rescaled by powers of two" in report.to_text()
    assert "faster" not in report.to_text() and "slower" not in report.to_text()


def test_the_summary_names_each_op_that_stays_on_the_cpu(gpu, quantize):
    report = quantize(built(interrupted, (1, 4, 4, 4)), target="gpu").report
    found = {each["name"]: each["reason"] for each in report.to_dict()["cpu_ops"]}
    assert list(found) == ["first", "symmetric"]
    assert found["first"] == CUT_OFF and "Reflective" in found["symmetric"]
    assert "MIRROR_PAD 'symmetric'" in " ".join(report.to_text().split())


def test_an_op_that_xnnpack_takes_is_on_the_cpu(gpu):
    model = built(lambda net, x: net.op("TANH", net.reshape(x, 1, 16)), (1, 2, 2, 2, 2))
    assert [each.op for each in left_to_cpu(gpu, model)] == ["RESHAPE"]


def test_without_a_driver_the_error_says_how_to_install_one(gpu, quantize, monkeypatch, tmp_path):
    for name in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.setenv(name, str(tmp_path / "missing.json"))
    with pytest.raises(quantkit.QuantkitError, match=r"no GPU driver.*mesa-lavapipe"):
        quantize(small_cnn(), target="gpu")


@pytest.mark.parametrize("recipe", ["int16x8", "dynamic-int4", "w4a8"])
def test_other_recipes_are_refused_by_name(recipe, quantize):
    with pytest.raises(quantkit.QuantkitError, match=f"gpu target cannot run the recipe {recipe}"):
        quantize(small_cnn(), target="gpu", recipe=recipe)


def test_integer_only_is_refused(quantize):
    with pytest.raises(quantkit.QuantkitError, match="Leave out --integer-only"):
        quantize(small_cnn(), target="gpu", integer_only=True)


def test_a_file_with_no_signatures_is_compared_on_the_gpu(gpu, tmp_path):
    model = built(rms_norm(300), ROWS)
    content, builder = fb.ModelT.InitFromPackedBuf(export(model).to_bytes()), flatbuffers.Builder()
    content.signatureDefs = None
    builder.Finish(content.Pack(builder), b"TFL3")
    (path := tmp_path / "model.tflite").write_bytes(builder.Output())
    assert quantkit.compare(path, path, noise(model, 8), target="gpu").verdict == "ruined"


def test_the_error_for_an_overflow_names_the_range_of_float16(gpu, quantize, tmp_path):
    model, path = (
        built(lambda n, x: n.op("EXP", n.op("MUL", x, 9)), ROWS),
        tmp_path / "model.tflite",
    )
    with pytest.raises(quantkit.QuantkitError, match=r"65,504.*--target cpu"):
        quantize(model, target="gpu")
    with pytest.raises(quantkit.QuantkitError, match=r"65,504.*quantize --target gpu"):
        quantkit.compare(path, path, noise(model, 8), target="gpu")


def test_int8_weights_hinder_no_fusion():
    def build(net, x):
        difference = net.op("SUB", net.dense(x, 16), x)
        return net.op("MUL", difference, difference)

    result = for_gpu(built(build, ROWS), "weights-int8")
    assert result.nodes("SQUARED_DIFFERENCE")
    assert not any("skipped" in note for note in result.plan.notes)


@pytest.mark.parametrize("recipe", ["int16x8", "dynamic-int4", "w4a8"])
def test_no_layer_falls_back_to_a_refused_recipe(recipe):
    (node,) = built(lambda net, x: net.dense(x, 8), (1, 64)).nodes()
    assert target_named("cpu").refusal(node, PRECISIONS[recipe]) is None
    assert recipe in target_named("gpu").refusal(node, PRECISIONS[recipe])


def test_variables_stay_on_the_cpu_and_keep_their_state(gpu, quantize):
    found = quantize(accumulator(), target="gpu").report.to_dict()
    assert found["sqnr_db"] > 40
    assert {"READ_VARIABLE", "ASSIGN_VARIABLE"} <= {each["op"] for each in found["cpu_ops"]}


def test_a_layer_with_variable_tensors_is_refused_by_name(quantize):
    net = Net()
    state = net.tensor("state", (1, 12))
    state.is_variable = True
    operands = [net.input("x", (1, 4)), net.normal(4, 4), net.normal(4, 3), net.normal(4), state]
    with pytest.raises(quantkit.QuantkitError, match="cannot run SVDF 'memory'"):
        quantize(net.model(net.add("SVDF", operands, (1, 4), name="memory", rank=1)), target="gpu")


def test_a_loop_stays_on_the_cpu(gpu, quantize):
    model = built(lambda net, x: net.dense(loop(net, x, 3, times(2, "step"), "loop"), 4), (1, 4))
    found = quantize(model, target="gpu").report.to_dict()
    assert found["sqnr_db"] > 40
    assert "WHILE" in {each["op"] for each in found["cpu_ops"]}
