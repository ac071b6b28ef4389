"""`--target gpu` from end to end."""

import pytest

import quantkit
from quantkit.exporter import export
from quantkit.verifier.cpu_ops import CUT_OFF
from tests.gpu.kit import built, left_to_cpu
from tests.gpu.test_float16 import ROWS, rms_norm
from tests.planner.kit import i32, noise, small_cnn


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
