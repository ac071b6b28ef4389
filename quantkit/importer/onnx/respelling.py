"""Bring what each framework spells differently, such as norms, to forms that quantize well.

A layer norm becomes (x - mean) * rsqrt(mean((x - mean)^2) + epsilon) * gamma + beta.
"""

import math
from itertools import permutations

import numpy as np

from quantkit.importer.onnx.editor import Editor, Rule
from quantkit.importer.onnx.kernels import KERNELS
from quantkit.ir import Node, Tensor


def _axes(reducer: Node) -> list[int]:
    return list(np.asarray(reducer.input(1).data).tolist())


def _mean_from_sum(editor: Editor, node: Node) -> None:
    total = editor.producer(node.input(0), "SUM") if node.op == "MUL" else None
    if total and (factor := node.input(1).data) is not None and factor.shape == ():
        sizes = [(total.input(0).shape or ())[axis] for axis in _axes(total)]
        if (
            -1 not in sizes
            and node.outputs[0].is_float
            and factor == np.float32(1) / np.float32(math.prod(sizes))
        ):
            editor.absorb(node, total)
            node.op = "MEAN"


def _squared(editor: Editor, tensor: Tensor) -> Tensor | None:
    product = editor.producer(tensor, "MUL", alone=False)
    return product.input(0) if product and product.inputs[0] is product.inputs[1] else None


def _centred_variance(editor: Editor, node: Node) -> None:
    """Flax takes mean(x^2) - mean(x)^2, a small difference of large numbers that int8 loses."""
    power = editor.producer(node.input(0), "MEAN") if node.op == "SUB" else None
    if not power or not (x := _squared(editor, power.input(0))):
        return
    mean = editor.producer(_squared(editor, node.input(1)), "MEAN", alone=False)
    if mean and mean.input(0) is x and _axes(mean) == _axes(power):
        editor.absorb(node, power)
        node.set_input(0, editor.insert(node, "SQUARED_DIFFERENCE", [x, mean.outputs[0]], like=x))


def _other_factor(editor: Editor, tensor: Tensor, factor: Tensor) -> Tensor | None:
    product = editor.producer(tensor, "MUL")
    pairs = permutations(product.operands) if product else ()
    return next((other for one, other in pairs if one is factor), None)


def _subtracted_mean(
    editor: Editor, tensor: Tensor, gain: Tensor
) -> tuple[Tensor, Tensor | None] | None:
    """The mean and beta, if the tensor is beta - mean * gain."""
    if (difference := editor.producer(tensor, "SUB")) and difference.input(0).data is not None:
        mean = _other_factor(editor, difference.input(1), gain)
        return (mean, difference.input(0)) if mean else None
    beta = None
    if (total := editor.producer(tensor, "ADD")) and total.input(1).data is not None:
        tensor, beta = total.operands
    negation = editor.producer(_other_factor(editor, tensor, gain), "NEG")
    return (negation.input(0), beta) if negation else None


def _centre_first(editor: Editor, node: Node) -> None:
    """Keras takes x * gain + (beta - mean * gain)."""
    for scaled, offset in permutations(node.operands) if node.op == "ADD" else ():
        product = editor.producer(scaled, "MUL")
        for x, gain in permutations(product.operands) if product else ():
            if x.shape == node.outputs[0].shape and (
                found := _subtracted_mean(editor, offset, gain)
            ):
                mean, beta = found
                node.op, node.inputs = "MUL", [editor.insert(node, "SUB", [x, mean], like=x), gain]
                if beta:
                    node.op, node.inputs = (
                        "ADD",
                        [editor.insert(node, "MUL", node.operands, like=x), beta],
                    )
                return


def _gamma_last(editor: Editor, node: Node) -> None:
    """x * (rsqrt * gamma) makes a full-sized tensor of gains, and hides gamma from rescaling."""
    for x, gain in permutations(node.operands) if node.op == "MUL" else ():
        product = editor.producer(gain, "MUL")
        if not product or product.input(1).data is None or x.shape != node.outputs[0].shape:
            continue
        if editor.producer(product.input(0), "RSQRT", alone=False):
            node.inputs = [
                editor.insert(node, "MUL", [x, product.input(0)], like=x),
                product.input(1),
            ]
            return


def _softmax(editor: Editor, node: Node) -> None:
    """exp(x - max) / sum(exp(x - max)), along the last axis."""
    total = editor.producer(node.input(1), "SUM") if node.op == "DIV" else None
    power = total and editor.producer(node.input(0), "EXP", alone=False)
    if not total or not power or total.input(0) is not node.input(0):
        return
    x = power.input(0)
    if _axes(total) != [len(x.shape or ()) - 1]:
        return
    shift = editor.producer(x, "SUB")
    peak = shift and editor.producer(shift.input(1), "REDUCE_MAX")
    if shift and peak and peak.input(0) is shift.input(0) and _axes(peak) == _axes(total):
        x = shift.input(0)
    node.op, node.inputs, node.options = "SOFTMAX", [x], {"beta": 1.0}


def _multiply_by_rsqrt(editor: Editor, node: Node) -> None:
    """x / sqrt(v), as in a layer norm. An int8 DIV fails when a divisor rounds to zero."""
    if node.op != "DIV" or not (root := editor.producer(node.input(1), "SQRT")):
        return
    numerator = node.input(0).data
    if numerator is not None and numerator.shape == () and numerator == 1:
        editor.absorb(node, root)
        node.op = "RSQRT"
    else:
        node.op = "MUL"
        node.set_input(1, editor.insert(root, "RSQRT", root.operands, like=root.outputs[0]))


def _square_difference(editor: Editor, node: Node) -> None:
    is_square = node.op == "MUL" and node.inputs[0] is node.inputs[1] and node.outputs[0].is_float
    if is_square and (difference := editor.producer(node.input(0), "SUB", alone=False)):
        node.op, node.inputs = "SQUARED_DIFFERENCE", list(difference.inputs)


def _drop_nan_guard(editor: Editor, node: Node) -> None:
    """PyTorch's attention zeroes the NaNs of a fully masked row. With no mask there are none."""
    test = editor.producer(node.input(0), "NOT_EQUAL") if node.op == "SELECT_V2" else None
    if not test or {*test.inputs} != {node.input(2)} or node.input(1).shape != ():
        return
    softmax = editor.producer(node.input(2), "SOFTMAX", alone=False)
    if softmax and editor.producer(softmax.input(0), "BATCH_MATMUL", alone=False):
        editor.absorb(node, softmax)


def _compare_integers(editor: Editor, node: Node) -> None:
    """tf2onnx compares loop counters as floats, which would be quantized."""
    if node.op not in KERNELS or KERNELS[node.op].result != "bool" or not node.input(0).is_float:
        return
    casts = {
        t: op.input(0) for t in node.operands if (op := editor.producer(t, "CAST", alone=False))
    }
    constants = {t: t.data for t in node.operands if t.data is not None}
    types = {source.dtype for source in casts.values()}
    whole = all(
        (np.abs(data) < 2**24).all() and (data % 1 == 0).all() for data in constants.values()
    )
    if types in ({"int32"}, {"int64"}) and whole and {*casts, *constants} == {*node.operands}:
        (dtype,) = types
        node.inputs = [casts.get(t) or editor.constant(constants[t], dtype) for t in node.operands]


RULES: tuple[Rule, ...] = (
    _mean_from_sum,
    _centred_variance,
    _square_difference,
    _multiply_by_rsqrt,
    _centre_first,
    _gamma_last,
    _softmax,
    _drop_nan_guard,
    _compare_integers,
)
