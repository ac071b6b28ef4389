"""Find the ops that an exporter spelled out: GELU, hard-swish and softmax."""

from collections import Counter
from typing import Any

import numpy as np

from quantkit.ir import Array, Node, Tensor
from quantkit.passes.elementwise import CONTINUOUS, ELEMENTWISE, evaluate_elementwise
from quantkit.passes.fusion.editor import Editor
from quantkit.passes.fusion.operands import kept_axes

_FAR = np.geomspace(8, 3e38, 128)
_POINTS = np.concatenate([-_FAR, np.linspace(-8, 8, 1025), _FAR])
_CURVES: list[tuple[str, dict[str, Any], Array]] = [
    ("GELU", {"approximate": False}, ELEMENTWISE["GELU"](_POINTS)),
    ("GELU", {"approximate": True}, ELEMENTWISE["GELU"](_POINTS, approximate=True)),
    ("HARD_SWISH", {}, ELEMENTWISE["HARD_SWISH"](_POINTS)),
]
# Room for constants that were rounded to float32. The two kinds of GELU differ by 100 times more.
_TOLERANCE = 1e-6 * np.maximum(np.abs(_POINTS), 1)
_MOST_OPS = 40


def curves(editor: Editor) -> None:
    """A run of elementwise ops on one tensor is a curve.

    It is evaluated at many points, and replaced if it is one that TFLite has an op for.
    """
    _curves(editor, editor.nodes("MUL"))


def activated(editor: Editor) -> None:
    """The curves and softmaxes whose last op has taken in a RELU that followed."""

    def ends(op: str) -> list[Node]:
        return [node for node in editor.nodes(op, activated=True) if node.activation != "NONE"]

    _curves(editor, ends("MUL"))
    # No fused activation changes a probability.
    _softmax(editor, ends("DIV"))


def _curves(editor: Editor, ends: list[Node]) -> None:
    # Each of those curves reads its input at least twice.
    reads = Counter(t for node in editor.model.nodes() for t in node.operands if t.data is None)
    for node in reversed([node for node in ends if node.outputs[0].is_float]):
        run, result = _run_ending_in(editor, node), node.outputs[0]
        forks = dict.fromkeys(t for step in run.values() for t in step.operands if reads[t] > 1)
        for source in forks:
            if source.shape == result.shape and _replace(editor, run, source, result):
                break


def _run_ending_in(editor: Editor, last: Node) -> dict[Tensor, Node]:
    """The nearest elementwise ops that lead to a node, by their results."""
    run, pending = {last.outputs[0]: last}, [last]
    for node in pending:
        for tensor in node.operands:
            earlier = tensor.producer if tensor not in run and len(run) < _MOST_OPS else None
            if earlier and editor.matches(earlier, CONTINUOUS, activated=True):
                run[tensor] = earlier
                pending.append(earlier)
    return run


def _replace(editor: Editor, run: dict[Tensor, Node], source: Tensor, result: Tensor) -> bool:
    values = {source: _POINTS}
    with np.errstate(all="ignore"):
        curve = _evaluate(result, run, values, len(source.shape or ()))
    last, activation = run[result], run[result].activation
    for op, options, bare in _CURVES if curve is not None else ():
        expected = bare if activation == "NONE" else CONTINUOUS[activation](bare)
        if (np.abs(curve - expected) <= _TOLERANCE).all():
            editor.credit(last, [run[tensor] for tensor in values if tensor is not source])
            if activation == "NONE":
                editor.rewrite(last, op, [source], **options)
            else:
                first = editor.insert(last, op, [source], like=result)
                first.options = dict(options)
                editor.rewrite(last, activation, first.outputs)
            return True
    return False


def _evaluate(
    tensor: Tensor, run: dict[Tensor, Node], values: dict[Tensor, Array], rank: int
) -> Array | None:
    """None if it depends on more than `values` and scalars, or on a scalar that adds axes."""
    if (data := tensor.data) is not None:
        return data.reshape(()).astype(np.float64) if data.size == 1 and data.ndim <= rank else None
    if tensor not in values and (node := run.get(tensor)):
        operands = []
        for operand in node.operands:
            if (value := _evaluate(operand, run, values, rank)) is None:
                return None
            operands.append(value)
        values[tensor] = evaluate_elementwise(node, operands)
    return values.get(tensor)


def softmax(editor: Editor) -> None:
    """exp(x - max) / sum(exp(x - max)), along the last axis."""
    _softmax(editor, editor.nodes("DIV"))


def _softmax(editor: Editor, ends: list[Node]) -> None:
    for node in ends:
        total = editor.producer(node.input(1), "SUM")
        power = editor.producer(node.input(0), "EXP", alone=False)
        if not total or not power or not _reduces_last_axis(total, node.input(0)):
            continue
        x = power.input(0)
        shift = editor.producer(x, "SUB")
        peak = shift and editor.producer(shift.input(1), "REDUCE_MAX")
        if shift and peak and _reduces_last_axis(peak, shift.input(0)):
            x = shift.input(0)
        editor.rewrite(node, "SOFTMAX", [x], beta=1.0)


def _reduces_last_axis(reducer: Node, x: Tensor) -> bool:
    return reducer.input(0) is x and kept_axes(reducer) == {len(x.shape or ()) - 1}


def needless_nan_guards(editor: Editor) -> None:
    """PyTorch's attention zeroes the NaNs of a fully masked row. With no mask there are none."""
    for node in editor.nodes("SELECT_V2"):
        test = editor.producer(node.input(0), "NOT_EQUAL")
        if not test or {*test.inputs} != {node.optional_input(2)} or node.input(1).shape != ():
            continue
        weights = editor.producer(node.input(2), "SOFTMAX", alone=False)
        unmasked = weights and editor.producer(weights.input(0), "BATCH_MATMUL", alone=False)
        if weights and unmasked and node.outputs[0].shape:
            editor.absorb(node, weights)
