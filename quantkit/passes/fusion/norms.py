"""Bring the norms that each framework spells differently to one form, which quantizes well.

A layer norm becomes (x - mean) * rsqrt(mean((x - mean)^2) + epsilon) * gamma + beta.
"""

import math
from itertools import permutations

import numpy as np

from quantkit.ir import Node, Tensor
from quantkit.passes.fusion.editor import Editor
from quantkit.passes.fusion.operands import kept_axes, listed_axes


def mean_from_sum(editor: Editor) -> None:
    for node in editor.nodes("MUL"):
        operands = editor.constant_operand(node) if node.outputs[0].is_float else None
        if not operands or not (total := editor.producer(operands[0], "SUM")):
            continue
        sizes = [(total.input(0).shape or ())[axis] for axis in set(listed_axes(total))]
        if min(sizes, default=0) > 0 and _is_scalar(operands[1], 1 / np.float32(math.prod(sizes))):
            editor.absorb(node, total)
            node.op = "MEAN"


def _is_scalar(tensor: Tensor, value: float | np.float32) -> bool:
    return tensor.data is not None and tensor.data.shape == () and bool(tensor.data == value)


def centre_variance(editor: Editor) -> None:
    """Flax takes mean(x^2) - mean(x)^2, a small difference of large numbers that int8 loses."""
    for node in editor.nodes("SUB", activated=True):
        # A RELU only guards against the rounding that this removes.
        if node.activation not in ("NONE", "RELU") or not node.outputs[0].is_float:
            continue
        power = editor.producer(node.input(0), "MEAN")
        if not power or not (x := _squared(editor, power.input(0))):
            continue
        mean = editor.producer(_squared(editor, node.input(1)), "MEAN", alone=False)
        if mean and mean.input(0) is x and kept_axes(mean) == kept_axes(power) != set():
            editor.absorb(node, power)
            deviation = editor.insert(node, "SQUARED_DIFFERENCE", [x, *mean.outputs], like=x)
            node.set_input(0, deviation.outputs[0])


def _squared(editor: Editor, tensor: Tensor) -> Tensor | None:
    product = editor.producer(tensor, "MUL", "SQUARE", alone=False)
    return product.input(0) if product and _is_square(product) else None


def _is_square(product: Node) -> bool:
    return len(set(product.inputs)) == 1


def square_difference(editor: Editor) -> None:
    for node in editor.nodes("MUL", "SQUARE"):
        is_square = _is_square(node) and node.outputs[0].is_float
        if is_square and (difference := editor.producer(node.input(0), "SUB", alone=False)):
            editor.rewrite(node, "SQUARED_DIFFERENCE", difference.inputs)


def multiply_by_rsqrt(editor: Editor) -> None:
    """x / sqrt(v), as in a layer norm. An int8 DIV fails when a divisor rounds to zero."""
    for node in editor.nodes("DIV", activated=True):
        if not (root := editor.producer(node.input(1), "SQRT")):
            continue
        if _is_scalar(node.input(0), 1) and node.activation == "NONE":
            editor.absorb(node, root)
            node.op = "RSQRT"
        else:
            inverse = editor.insert(node, "RSQRT", root.inputs, like=root.outputs[0])
            inverse.sources = list(root.sources)
            editor.rewrite(node, "MUL", [node.input(0), *inverse.outputs])


def centre_first(editor: Editor) -> None:
    """Keras takes x * gain + (beta - mean * gain)."""
    for node in editor.nodes("ADD", activated=True):
        if not (found := _uncentred_norm(editor, node)):
            continue
        x, gain, mean, beta = found
        factors = [*editor.insert(node, "SUB", [x, mean], like=x).outputs, gain]
        if beta:
            scaled = editor.insert(node, "MUL", factors, like=x)
            editor.rewrite(node, "ADD", [*scaled.outputs, beta])
        else:
            editor.rewrite(node, "MUL", factors)


def _uncentred_norm(
    editor: Editor, node: Node
) -> tuple[Tensor, Tensor, Tensor, Tensor | None] | None:
    """Its x, gain, mean and beta."""
    for scaled, offset in permutations(node.operands):
        product = editor.producer(scaled, "MUL")
        for x, gain in permutations(product.operands) if product else ():
            found = _subtracted_mean(editor, offset, gain)
            if found and x.shape == node.outputs[0].shape:
                return x, gain, *found
    return None


def _subtracted_mean(
    editor: Editor, tensor: Tensor, gain: Tensor
) -> tuple[Tensor, Tensor | None] | None:
    """The mean and beta, if the tensor is beta - mean * gain."""
    if (difference := editor.producer(tensor, "SUB")) and difference.input(0).data is not None:
        mean = _other_factor(editor, difference.input(1), gain)
        return (mean, difference.input(0)) if mean else None
    beta = None
    if (total := editor.producer(tensor, "ADD")) and (terms := editor.constant_operand(total)):
        tensor, beta = terms
    negation = editor.producer(_other_factor(editor, tensor, gain), "NEG")
    return (negation.input(0), beta) if negation else None


def _other_factor(editor: Editor, tensor: Tensor, factor: Tensor) -> Tensor | None:
    product = editor.producer(tensor, "MUL")
    pairs = permutations(product.operands) if product else ()
    return next((other for one, other in pairs if one is factor), None)


def gamma_last(editor: Editor) -> None:
    """x * (rsqrt * gamma) makes a full-sized tensor of gains, and hides gamma from rescaling."""
    for node in editor.nodes("MUL", activated=True):
        for x, gain in permutations(node.operands):
            product = editor.producer(gain, "MUL")
            factors = product and editor.constant_operand(product)
            if not factors or x.shape != node.outputs[0].shape:
                continue
            inverse, gamma = factors
            if editor.producer(inverse, "RSQRT", alone=False):
                normalized = editor.insert(node, "MUL", [x, inverse], like=x)
                editor.rewrite(node, "MUL", [*normalized.outputs, gamma])
                break
