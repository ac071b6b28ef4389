"""Each claim in the targets' tables: plan a one-op model, and run it on the real runtime."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pytest

from quantkit.calibrator import calibrate
from quantkit.data import Splits, open_dataset
from quantkit.errors import QuantkitError
from quantkit.execution import LITERT, MICRO, Program
from quantkit.execution.runtimes.litert import LiteRTSession
from quantkit.exporter import export
from quantkit.ir import Array, Graph, Model, Node, Tensor
from quantkit.numerics import covered_interval, round_trip
from quantkit.ops import OPS, weight_tensor
from quantkit.planner import make_plan
from quantkit.precision import FLOAT, INT8, INT16X8, Precision
from quantkit.rewriter import rewrite
from quantkit.targets import target_named
from quantkit.targets.target import Target
from quantkit.targets.vela import compile_for_npu
from quantkit.working.request import LayerRule, Request
from tests.execution.models import KEY, saved
from tests.targets.cases import CASES, FLOAT_ONLY, Case

SAMPLES = 6
# How far a kernel may be from exact arithmetic on its own operands, in steps of its output.
STEPS = 1.6
# These int16 kernels interpolate in a table of 512 entries.
INTERPOLATED, INTERPOLATED_STEPS = ("EXP", "LOG", "RSQRT", "SOFTMAX", "TANH"), 8
# How far the whole file may be from the float model, as a share of the output's range.
SHARE = {"float32": 1e-4, "float16": 1e-3, "int8": 0.03, "int4": 0.2}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("kernels") / "model.tflite"
    with Program() as litert, Program(MICRO) as micro:

        def run(target: Target, model: Model, feeds) -> dict[str, Array]:
            session = micro if target.runtime == MICRO else litert
            export(model).write(path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)
            session.load_file(path)
            return _stacked([session.run(KEY, feed) for feed in feeds])

        yield run


def _stacked(results) -> dict[str, Array]:
    return {name: np.stack([result[name] for result in results]) for name in results[0]}


def _in_process(model: Model, feeds) -> dict[str, Array]:
    session = LiteRTSession(export(model).to_bytes())
    return _stacked([session.run(KEY, feed) for feed in feeds])


def _quantizer(case: Case):
    model, feeds = case.model(), case.feeds(SAMPLES)
    data = open_dataset(feeds, model)
    stats = calibrate(model, data)

    def quantize(target: Target, precision: Precision) -> Model:
        if precision == FLOAT:
            return model
        # Unless a rule says otherwise, a table keeps 8 bits, and a depthwise layer is not dynamic.
        spared = case.op in ("EMBEDDING_LOOKUP", "DEPTHWISE_CONV_2D")
        rules = {"y0": LayerRule("the test", precision)} if spared else {}
        return rewrite(
            make_plan(model, Request(precision, target, rules, "fast"), Splits.of(data), stats)
        )

    return model, feeds, quantize


def _claims(node: Node) -> Iterator[tuple[Target, Precision]]:
    for target in target_named("cpu"), target_named("micro"):
        for precision in target.precisions:
            distinct = precision in (FLOAT, INT8, INT16X8) or weight_tensor(node)
            is_reference = target.runtime == LITERT and precision == FLOAT
            if distinct and not is_reference and target.refusal(node, precision) is None:
                yield target, precision


def _real(tensor: Tensor) -> Array:
    """A constant's values, worked out here so that the test does not lean on the rewriter."""
    q, data = tensor.quantization, tensor.data
    if q is None:
        return data
    shape = [-1 if axis == q.axis else 1 for axis in range(data.ndim)]
    return np.float32((data - q.zero_point.reshape(shape)) * q.scale.reshape(shape))


def _parameters(tensor: Tensor) -> tuple[float, int, str]:
    q = tensor.quantization
    return float(q.scale[0]), int(q.zero_point[0]), tensor.dtype


def _steps_from_exact(model: Model, node: Node, feeds, found: dict[str, Array]) -> float:
    """Run the node's float twin on exactly the values that the integer kernel was given."""
    signature = model.signatures[0]
    names = {t: n for n, t in (signature.input_tensors() | signature.output_tensors()).items()}
    feeds, twins = [dict(feed) for feed in feeds], {None: None}
    for held in node.tensors:
        if held.data is not None:
            twins[held] = Tensor.constant(held.name, _real(held))
        elif held in names:
            twins[held] = replace(held, name=names[held])
        elif held in node.outputs:
            twins[held] = Tensor(names[held.readers[0].outputs[0]], "float32", held.shape)
        else:
            name = names[held.producer.input(0)]
            twins[held] = Tensor(name, "float32", held.shape)
            for feed in feeds:
                feed[name] = round_trip(feed[name], *_parameters(held))
    twin = Node(node.op, *([twins[t] for t in ts] for ts in (node.inputs, node.outputs)))
    twin.options = {k: v for k, v in node.options.items() if k != "quantized_bias_type"}
    given = [tensor for tensor in twin.operands if tensor.data is None]
    exact, steps = _in_process(Model.of(Graph("twin", given, twin.outputs, [twin])), feeds), [0.0]
    for held in (tensor for tensor in node.outputs if tensor.quantization):
        expected = np.clip(exact[twins[held].name], *covered_interval(*_parameters(held)))
        steps.append(np.abs(found[twins[held].name] - expected).max() / _parameters(held)[0])
    return max(steps)


def _assert_types(model: Model, node: Node, precision: Precision, has_weights: bool) -> None:
    computed = [t for t in node.tensors if t.data is None and not t.is_variable]
    assert {t.dtype for t in computed if t.is_float or t.quantization} == {precision.activations}
    if has_weights:
        weights = node.input(OPS[node.op].weights.input)
        if not (precision.static or precision.dynamic or precision == FLOAT):
            weights = weights.producer.input(0)
        assert weights.dtype == precision.weights.dtype


def _stays_float(case: Case) -> bool:
    """Ops that read only a shape, and comparisons of values too large for the integer kernel."""
    compares = case.op in OPS and OPS[case.op].input_scales
    return case.op in ("SHAPE", "RANK") or bool(compares and case.variant == "wide")


def _assert_close(found: dict[str, Array], expected: dict[str, Array], share: float) -> None:
    for name, values in expected.items():
        if values.dtype.kind == "f":
            span = max(values.max(), 0) - min(values.min(), 0)
            assert np.abs(found[name] - values).max() <= share * span
        else:
            assert np.mean(found[name] != values) <= 2 * share


@pytest.mark.parametrize("case", [x for x in CASES if str(x) in FLOAT_ONLY], ids=str)
def test_what_no_target_claims_stays_float_on_cpu_and_is_refused_on_micro(case, run):
    model, feeds, quantize = _quantizer(case)
    source, expected = next(model.nodes()), _in_process(model, feeds)
    assert not list(_claims(source))
    assert FLOAT_ONLY[str(case)] in target_named("cpu").refusal(source, INT8)
    for precision in INT8, INT16X8:
        quantized = quantize(target_named("cpu"), precision)
        assert [node.op for node in quantized.nodes()] == [case.op]
        assert not any(tensor.quantization for tensor in quantized.tensors())
        _assert_close(run(target_named("cpu"), quantized, feeds), expected, SHARE["float32"])
    with pytest.raises(QuantkitError, match=f"micro target cannot run {case.op}"):
        target_named("micro").check_model(model)


@pytest.mark.parametrize("case", [x for x in CASES if str(x) not in FLOAT_ONLY], ids=str)
def test_what_a_target_claims_runs_in_those_types_and_is_right(case, run):
    model, feeds, quantize = _quantizer(case)
    source, expected = next(model.nodes()), _in_process(model, feeds)
    claims = list(_claims(source))
    assert claims, "With no claim this would test nothing: list the case in FLOAT_ONLY."
    for target, precision in claims:
        print(f"{target.name} {precision.name}")
        quantized = quantize(target, precision)
        found = run(target, quantized, feeds)
        _assert_close(found, expected, SHARE[precision.weights.dtype])
        # For CMSIS-NN, an int16 dense layer may be a convolution between two of these.
        around = ["RESHAPE"] * any(n.op == "CONV_2D" != case.op for n in quantized.nodes())
        (node,) = (n for n in quantized.nodes() if n.op not in ("QUANTIZE", "DEQUANTIZE", *around))
        if _stays_float(case):
            _assert_types(quantized, node, FLOAT, has_weights=False)
            continue
        _assert_types(quantized, node, precision, weight_tensor(source) is not None)
        if precision.static and not model.has_state() and not around:
            tabulated = precision == INT16X8 and node.op in INTERPOLATED
            steps = _steps_from_exact(quantized, node, feeds, found)
            assert steps <= (INTERPOLATED_STEPS if tabulated else STEPS)


@pytest.mark.parametrize("accelerator", ["u55", "u85"])
@pytest.mark.parametrize("precision", [INT8, INT16X8], ids=lambda precision: precision.name)
def test_the_npu_runs_the_ops_that_tflite_micro_lacks(precision, accelerator, tmp_path):
    ops = target_named("ethos-u").kernels[precision] - target_named("micro").kernels[precision]
    together = Graph("together")
    for case in (case for case in CASES if case.op in ops and not case.variant):
        graph = _quantizer(case)[2](target_named("ethos-u"), precision).graphs[0]
        (node,) = (node for node in graph.nodes if node.op == case.op)
        graph.nodes = []
        together.append(node)
        together.inputs += [tensor for tensor in node.operands if tensor.data is None]
        together.outputs += node.outputs
    for number, tensor in enumerate(together.tensors()):
        tensor.name = f"tensor{number}"
    assert {node.op for node in together.nodes} == ops
    assert compile_for_npu(saved(Model.of(together), tmp_path), accelerator).cpu_ops == ()
