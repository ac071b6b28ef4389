"""No file for TFLite Micro has a pattern that CMSIS-NN gets wrong, and each is still right."""

from dataclasses import replace

import numpy as np
import pytest

from quantkit.calibrator import calibrate
from quantkit.data import open_dataset
from quantkit.execution import MICRO, Program
from quantkit.precision import W4A8
from quantkit.targets.cmsis_nn import fallback_warnings
from quantkit.targets.compiler import Compiled, CpuOp
from quantkit.working.request import LayerRule
from tests.passes.respelling_cases import Case
from tests.passes.test_respelling import in_float, planned, sqnr
from tests.planner.kit import MATRIX_OPS
from tests.targets import cmsis_nn_cases as cases
from tests.targets.cmsis_nn_cases import IMAGE, IN_INT8, IN_INT16, OF_HIGH_RANK

LEAST_DB = {"float": 100, "int8": 30, "int16x8": 36, "w4a8": 14}
DENSE = Case("", cases.dense)


@pytest.fixture(scope="module")
def micro():
    with Program(MICRO) as program:
        yield program


def is_known_fault(node):
    """From the file alone, and not from the target's table."""
    ranks = {len(tensor.shape) for tensor in (node.input(0), node.outputs[0])}
    dtype, weights = node.outputs[0].dtype, node.optional_input(1)
    match node.op:
        case "TRANSPOSE" | "PAD" | "PADV2" | "BATCH_MATMUL":
            return max(ranks) > 4
        case "FULLY_CONNECTED":
            per_channel = dtype == "int16" and weights.quantization.scale.size > 1
            return per_channel or not ranks <= {2, 3, 4}
        case "CONV_2D" if dtype == "int16" or weights.dtype == "int4":
            return weights.shape[-1] != node.input(0).shape[-1]
        case "DEPTHWISE_CONV_2D" if weights.dtype == "int4":
            return weights.shape[-1] != node.input(0).shape[-1] or node.input(0).shape[0] > 1
        case "TRANSPOSE_CONV" if dtype == "int16":
            return node.activation != "NONE"
        case "TRANSPOSE_CONV" if dtype == "int8":
            (_, rows, _, channels), stride = node.input(2).shape, node.options["stride_h"]
            spare = (rows - 1) * stride + weights.shape[1] - node.outputs[0].shape[1]
            return spare < 0 or (channels <= 16 and spare // 2 % stride > 0)
    return False


def faults(result):
    return [node.op for node in result.model.nodes() if is_known_fault(node)]


def check(case, recipe, micro, **options):
    elsewhere = planned(case, recipe, **options | {"target": "cpu"})
    assert faults(elsewhere), "The case does not have the pattern."
    result = planned(case, recipe, **options)
    assert faults(result) == []
    assert recipe == "float" or result.float_ops == []
    micro.load(result.model)
    assert sqnr(case, micro) > LEAST_DB[recipe]
    return result


@pytest.mark.parametrize("integer_only", [False, True])
@pytest.mark.parametrize(
    "case, recipe",
    [(case, "int8") for case in OF_HIGH_RANK + IN_INT8] + [(case, "int16x8") for case in IN_INT16],
    ids=str,
)
def test_a_layer_is_respelled_at_the_precision_that_was_asked(case, recipe, integer_only, micro):
    result = check(case, recipe, micro, integer_only=integer_only)
    assert case.respelling in result.plan.saved()["fusions"]
    assert {layer.precision.name for layer in result.plan.layers.values()} == {recipe}
    assert sqnr(case, in_float(result.plan.model)) > 100


@pytest.mark.parametrize("case", OF_HIGH_RANK, ids=str)
def test_ranks_are_limited_in_float_too(case, micro):
    check(case, "float", micro, integer_only=False)


@pytest.mark.parametrize("case", OF_HIGH_RANK, ids=str)
def test_stored_statistics_serve_for_a_lower_rank(case, micro):
    model = case.model()
    stats = calibrate(model, open_dataset(case.samples(48, 0), model))
    check(case, "int8", micro, stats=stats, data=None)


@pytest.mark.parametrize("spread, op", [(1, "FULLY_CONNECTED"), (300, "CONV_2D")])
def test_an_int16_dense_layer_has_one_scale_or_is_a_convolution(spread, op, micro):
    def build(n, x):
        weights, gains = n.normal(5, 6), np.geomspace(1, spread, 5)
        weights *= (gains / np.abs(weights).max(1))[:, None]
        return n.op("MUL", n.dense(x, 5, activation="RELU", weights=weights), gains**-0.2)

    result = check(Case("", build), "int16x8", micro)
    assert [node.op for node in result.nodes(*MATRIX_OPS)] == [op]
    assert result.matrix_types == {("int16", "int8")}


@pytest.mark.parametrize(
    "case",
    [
        Case("grouped", cases.grouped(2, 4), IMAGE),
        Case("times 3", cases.depthwise(3, 1), IMAGE),
        Case("times 8", cases.depthwise(8, 1), IMAGE),
        Case("a strided batch", cases.depthwise(1, 2), (2, 4, 5, 6)),
    ],
    ids=str,
)
def test_a_convolution_keeps_8_bits_where_4_would_be_wrong(case, micro):
    (node,) = case.model().nodes()
    result = check(case, "w4a8", micro, rules={node.name: LayerRule("the test", W4A8)})
    assert result.matrix_types == {("int8", "int8")}
    assert "CMSIS-NN" in result.layer(node.name).reason


def test_a_volume_does_not_get_its_activation_back(micro):
    def build(n, x):
        operands = [cases.i32(1, 4, 6, 8, 3), n.normal(2, 2, 2, 3, 6), x]
        strides = dict.fromkeys(("stride_d", "stride_h", "stride_w"), 2)
        return n.op(
            "RELU", n.add("CONV_3D_TRANSPOSE", operands, (1, 4, 6, 8, 3), "float32", **strides)
        )

    case = Case("", build, cases.VOLUME)
    result = planned(case, "int16x8")
    assert faults(result) == []
    assert result.nodes("TRANSPOSE_CONV")[0].outputs[0].dtype == "int16"
    micro.load(result.model)
    assert sqnr(case, micro) > LEAST_DB["int16x8"]


@pytest.mark.parametrize(
    "case",
    [
        Case("3x3", cases.transposed(3, 2, "SAME", (8, 10), "RELU"), IMAGE),
        Case("stride 1", cases.transposed(3, 1, "SAME", (4, 5)), IMAGE),
        Case("many channels", cases.transposed(4, 2, "SAME", (8, 10)), (1, 4, 5, 17)),
        Case("grouped", cases.grouped(2, 4), IMAGE),
    ],
    ids=str,
)
def test_what_it_gets_right_stays_one_op(case):
    assert len(planned(case).plan.layers) == 1


@pytest.mark.parametrize("case, recipe", [(IN_INT8[0], "int8"), (DENSE, "int16x8")], ids=str)
def test_the_npu_keeps_the_pattern_and_is_warned_only_if_it_falls_back(case, recipe):
    result = planned(case, recipe, target="ethos-u")
    (node,) = filter(is_known_fault, result.model.nodes())
    on_npu = Compiled(b"", "u55-256", (), 1, 0)
    assert fallback_warnings(result.plan, on_npu) == []
    left = replace(on_npu, cpu_ops=(CpuOp(node.op, node.name, node.outputs[0].dtype, ""),))
    (warning,) = fallback_warnings(result.plan, left)
    assert "stays on the CPU, and CMSIS-NN's" in warning
