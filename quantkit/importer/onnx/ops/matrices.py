"""Matrix products."""

from collections.abc import Sequence

from quantkit.importer.onnx.ops.table import OnnxCall, translates
from quantkit.importer.values.arithmetic import add, mul, reduction
from quantkit.importer.values.broadcasting import broadcast_shape, expand
from quantkit.importer.values.layout import move_axis, reshape, transpose, unsqueeze
from quantkit.importer.values.products import matmul
from quantkit.importer.values.sizes import product
from quantkit.importer.values.value import Unsupported, Value

# A value and the label of each of its axes.
_Term = tuple[Value, list[str]]


@translates("MatMul", limits="float, up to 5 dimensions")
def _matmul(call: OnnxCall) -> Value:
    return matmul(call[0], call[1])


@translates("Gemm", limits="float")
def _gemm(call: OnnxCall) -> Value:
    a, b = (
        move_axis(x, -1, -2) if call.attribute(flag) and x.rank > 1 else x
        for x, flag in ((call[0], "transA"), (call[1], "transB"))
    )
    result, beta = mul(matmul(a, b), call.attribute("alpha")), call.attribute("beta")
    bias = call.optional(2)
    return result if bias is None or beta == 0 else add(result, mul(bias, beta))


@translates("Einsum", limits="no label twice in one operand")
def _einsum(call: OnnxCall) -> Value:
    left, arrow, right = call.attribute("equation").replace(" ", "").partition("->")
    terms = [
        (x, _labels(text, x.rank)) for x, text in zip(call.operands, left.split(","), strict=True)
    ]
    every = [label for _, labels in terms for label in labels]
    broadcast = sorted({label for label in every if len(label) > 1}, key=int)
    if arrow:
        wanted = _labels(right, len(right) - 3 + len(broadcast))
    else:
        wanted = broadcast + sorted(c for c in every if len(c) == 1 and every.count(c) == 1)
    result, *rest = terms
    while rest:
        other, *rest = rest
        result = _contract(result, other, {*wanted, *(c for _, labels in rest for c in labels)})
    return _aligned(_summed(result, set(wanted)), wanted)


def _labels(text: str, rank: int) -> list[str]:
    """The axes under an ellipsis are labelled from its end, as they broadcast from there."""
    before, ellipsis, after = text.partition("...")
    hidden = rank - len(before + after) if ellipsis else 0
    labels = [*before, *map(str, range(-hidden, 0)), *after]
    if len(set(labels)) < len(labels):
        raise Unsupported(f"the diagonal that {text!r} takes is not supported")
    return labels


def _summed(term: _Term, kept: set[str]) -> _Term:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return reduction("SUM", x, axes, keep=False), [label for label in labels if label in kept]


def _aligned(term: _Term, order: Sequence[str]) -> Value:
    x, labels = term
    x = transpose(x, [labels.index(label) for label in order if label in labels])
    return unsqueeze(x, [axis for axis, label in enumerate(order) if label not in labels])


def _contract(a: _Term, b: _Term, kept: set[str]) -> _Term:
    a, b = _summed(a, kept | set(b[1])), _summed(b, kept | set(a[1]))
    batch = [label for label in a[1] if label in b[1] and label in kept]
    inner = [label for label in a[1] if label not in kept]
    rows = [label for label in a[1] if label not in b[1]]
    columns = [label for label in b[1] if label not in a[1]]
    labels = batch + rows + columns
    if not inner:
        return mul(_aligned(a, labels), _aligned(b, labels)), labels
    x, y = _aligned(a, batch + rows + inner), _aligned(b, batch + inner + columns)
    first, second = len(batch), len(batch + inner)
    summed = broadcast_shape([x.shape[-len(inner) :], y.shape[first:second]])
    row_sizes, column_sizes = x.shape[first : -len(inner)], y.shape[second:]
    x = expand(x, summed)
    y = expand(y, summed + column_sizes)
    x = reshape(x, [*x.shape[:first], product(row_sizes), product(summed)])
    y = reshape(y, [*y.shape[:first], product(summed), product(column_sizes)])
    result = matmul(x, y)
    return reshape(result, result.shape[:first] + row_sizes + column_sizes), labels
