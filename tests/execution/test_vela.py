import sys

import pytest

from quantkit.errors import QuantkitError
from quantkit.execution import RuntimeFailure
from quantkit.importer.tflite import read_tflite
from quantkit.ir import Node, Tensor
from quantkit.targets.vela import accelerator_name, compile_for_npu
from tests.execution.models import integer_sum, saved


@pytest.mark.parametrize("accelerator", ["U55", "u65-512", "ethos-u85-128"])
def test_an_integer_model_goes_wholly_to_the_npu(tmp_path, accelerator):
    path = saved(integer_sum(size=5000), tmp_path).rename(tmp_path / "-no suffix")
    result = compile_for_npu(path, accelerator)
    assert accelerator.lower() in result.accelerator
    assert (result.cpu_ops, result.npu_op_count) == ((), 1)
    assert [node.custom_code for node in read_tflite(result.content).nodes()] == ["ethos-u"]
    assert 2 * 5000 < result.arena_bytes < 4 * 5000
    assert list(tmp_path.iterdir()) == [path]


def test_an_op_left_to_the_cpu_is_named_with_the_reason(tmp_path):
    model = integer_sum()
    graph, real = model.graphs[0], Tensor("it's real", "float32", (1, 8))
    graph.append(Node("DEQUANTIZE", list(graph.outputs), [real]))
    graph.outputs = [real]
    result = compile_for_npu(saved(model, tmp_path))
    assert [str(op) for op in result.cpu_ops] == ['DEQUANTIZE at "it\'s real" (Unsupported opType)']
    assert result.npu_op_count == 1


def test_a_file_that_vela_cannot_read_is_one_error(tmp_path, capfd):
    (tmp_path / "broken.tflite").write_bytes(b"not a model at all")
    with pytest.raises(RuntimeFailure, match=r"Vela could not compile broken\.tflite"):
        compile_for_npu(tmp_path / "broken.tflite")
    assert capfd.readouterr() == ("", "")


def test_an_unknown_accelerator_lists_the_known_ones():
    with pytest.raises(QuantkitError, match=r"no accelerator 'u55-512'.*ethos-u55-256"):
        accelerator_name("u55-512")


def test_a_missing_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ethosu", None)
    with pytest.raises(QuantkitError, match=r'pip install "\.\[ethos-u\]"'):
        compile_for_npu(tmp_path / "model.tflite")
