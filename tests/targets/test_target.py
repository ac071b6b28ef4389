import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from quantkit.errors import QuantkitError
from quantkit.execution import Program
from quantkit.ir import GraphBuilder, Model, Signature
from quantkit.ops import OPS
from quantkit.precision import DYNAMIC_INT4, DYNAMIC_INT8, FLOAT, FP16, INT8, INT16X8, W4A8
from quantkit.targets import target_named
from quantkit.targets.compiler import Compiled, CpuOp
from quantkit.targets.ethos_u import check_fallbacks
from tests.execution.models import KEY, X, accumulator, dense, quantized, saved
from tests.planner.kit import Net
from tests.targets.cases import CASES

CPU, MICRO, ETHOS_U = target_named("cpu"), target_named("micro"), target_named("ethos-u")


def _model(name):
    return next(case for case in CASES if str(case) == name).model()


def _node(name):
    return next(_model(name).nodes())


def test_every_op_in_the_table_has_a_kernel_and_a_case():
    assert set().union(*CPU.kernels.values()) == set(OPS)
    assert set(OPS) - {case.op for case in CASES} == set()


@pytest.mark.parametrize(
    "target, case, precision, reason",
    [
        (CPU, "SIN", INT8, "no int8 kernel"),
        (CPU, "HARD_SWISH", INT16X8, "no int16x8 kernel"),
        (CPU, "TRANSPOSE_CONV", W4A8, "no w4a8 kernel"),
        (CPU, "CONV_2D computed weights", INT8, "weights are computed"),
        (CPU, "CONV_2D computed bias", INT8, "bias is computed"),
        (CPU, "FULLY_CONNECTED odd size", DYNAMIC_INT4, "multiple of 32"),
        (CPU, "DIV", INT8, "could round to zero"),
        (CPU, "DIV by a constant near zero", INT16X8, "could round to zero"),
        (CPU, "MEAN long", INT16X8, "overflow"),
        (MICRO, "CONV_2D", FP16, "does not run fp16"),
        (MICRO, "CONV_2D", DYNAMIC_INT8, "no dynamic-int8 kernel"),
        (MICRO, "SPACE_TO_BATCH_ND", INT8, "zero point"),
        (ETHOS_U, "GELU", FLOAT, "no float kernel"),
    ],
)
def test_a_refusal_says_why(target, case, precision, reason):
    assert reason in target.refusal(_node(case), precision)


@pytest.mark.parametrize("precision", [W4A8, DYNAMIC_INT8, DYNAMIC_INT4, FP16])
def test_weights_do_not_matter_to_an_op_that_has_none(precision):
    node = _node("ADD")
    assert CPU.refusal(node, precision) is None
    assert CPU.cost(node, precision) == CPU.cost(node, INT8 if precision.static else FLOAT)


def test_each_target_falls_back_to_its_cheapest_wide_precision():
    net = Net()
    node = net.conv(net.input("x", (1, 32, 32, 32)), 32, 3).producer
    cpu = [CPU.cost(node, p) for p in (INT8, DYNAMIC_INT8, W4A8, FLOAT, INT16X8)]
    assert cpu == sorted(set(cpu))
    assert ETHOS_U.cost(node, INT8) < ETHOS_U.cost(node, INT16X8) < ETHOS_U.cost(node, FLOAT)


@pytest.mark.parametrize(
    "case, multiplications, values",
    [
        ("CONV_2D", 6 * 6 * 6 * 3 * 3 * 4, 144 + 216),
        ("DEPTHWISE_CONV_2D x2", 6 * 6 * 8 * 3 * 3, 144 + 288),
        ("TRANSPOSE_CONV", 6 * 6 * 4 * 3 * 3 * 3, 144 + 432),
        ("BATCH_MATMUL adjoint left", 2 * 3 * 4 * 8, 48 + 64 + 24),
        ("FULLY_CONNECTED rank 3", 2 * 3 * 6 * 32, 192 + 36),
        ("GATHER", 0, 15),
        ("RESHAPE", 0, 0),
    ],
)
def test_costs_count_multiplications_and_values(case, multiplications, values):
    assert MICRO.cost(_node(case), INT8) == multiplications + values * MICRO.costs.value["int8"]


@pytest.mark.parametrize("target", [CPU, MICRO], ids=lambda target: target.name)
def test_each_conversion_that_the_rewriter_writes_runs(target, tmp_path):
    encodings = {"int8": (0.01, -3), "uint8": (0.012, 120), "int16": (1e-4, 0)}
    signed = set(product(("float32", "int8", "int16"), repeat=2)) - {("float32", "float32")}
    unsigned = {("uint8", "float32"), ("uint8", "int8"), ("int8", "uint8")}
    with Program(target.runtime) as session:
        for source, result in sorted(signed | unsigned):
            builder = GraphBuilder()
            x = builder.input("x", (1, 8), source)
            op = "DEQUANTIZE" if result == "float32" else "QUANTIZE"
            y = builder.add(op, [x], (1, 8), result, name="y")
            for tensor, gain in (x, 1), (y, 1.3):
                if tensor.dtype in encodings:
                    quantized(tensor, encodings[tensor.dtype][0] * gain, encodings[tensor.dtype][1])
            session.load_file(saved(Model.of(builder.finish(y)), tmp_path))
            np.testing.assert_allclose(session.run(KEY, {"x": X})["y"], X, atol=0.015)


def test_ops_that_a_target_cannot_run_are_named_together():
    builder = GraphBuilder()
    x = builder.input("x", (1, 8))
    for name, op in ("first", "GELU"), ("second", "GELU"), ("sign", "SIGN"), ("mine", "CUSTOM"):
        x = builder.add(op, [x], (1, 8), name=name)
    builder.graph.nodes[-1].custom_code = "Mine\x1b"
    model = Model.of(builder.finish(x))
    CPU.check_model(model)
    wanted = r"GELU at 'first' and 1 more .*SIGN at 'sign' .*custom op 'Mine\\x1b' at 'mine'"
    with pytest.raises(QuantkitError, match=wanted):
        MICRO.check_model(model)
    with pytest.raises(QuantkitError, match="ethos-u target cannot run SIGN"):
        ETHOS_U.check_model(model)


def test_an_integer_op_that_micro_lacks_is_found_by_trying_it():
    builder = GraphBuilder()
    x = builder.input("x", (1, 8), "int64")
    with pytest.raises(QuantkitError, match=r"micro target cannot run.* MUL "):
        MICRO.check_model(Model.of(builder.finish(builder.add("MUL", [x, x], (1, 8), "int64"))))
    MICRO.check_model(accumulator())


def test_micro_runs_one_signature():
    model = dense()
    model.signatures.append(Signature.from_tensor_names(dense().graphs[0], "other"))
    with pytest.raises(QuantkitError, match=r"'serving_default', 'other'.*--signature"):
        MICRO.check_model(model)


def test_a_recipe_that_a_target_cannot_run_lists_those_it_can():
    with pytest.raises(QuantkitError, match=r"recipe dynamic-int8\. It runs int8, int16x8.*--data"):
        ETHOS_U.check_precision(DYNAMIC_INT8)


@pytest.mark.parametrize("target, module", [(MICRO, "tflite_micro"), (ETHOS_U, "ethosu")])
def test_a_missing_extra_is_found_first(monkeypatch, target, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(QuantkitError, match=rf"pip install .*\[{target.name}\]"):
        target.check_model(dense())


def test_a_fallback_that_tflite_micro_lacks_is_an_error():
    exp = CpuOp("EXP", "head/exp", "int8", "too large")
    check_fallbacks(Compiled(b"", "ethos-u55-256", (replace(exp, dtype="float32"),), 1, 0))
    with pytest.raises(QuantkitError, match=r"EXP at 'head/exp' \(too large\)"):
        check_fallbacks(Compiled(b"", "ethos-u55-256", (exp,), 1, 0))
