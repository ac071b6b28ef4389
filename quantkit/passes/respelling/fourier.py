"""A real FFT as products with a matrix, for targets that have no complex numbers."""

import numpy as np

from quantkit.ir import Node, Tensor
from quantkit.passes.respelling.draft import Draft, UnspellableError, known, shape_of, values

_MOST_WEIGHTS = 1 << 22
_MOVES = ("EXPAND_DIMS", "RESHAPE", "SLICE", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE")


def spectrum(draft: Draft, node: Node) -> Tensor:
    if node.op != "COMPLEX_ABS":
        return _part(draft, node.input(0), node.op)
    real, imaginary = (_part(draft, node.input(0), part) for part in ("REAL", "IMAG"))
    squares = draft.op("MUL", real, real), draft.op("MUL", imaginary, imaginary)
    return draft.op("SQRT", draft.op("ADD", *squares))


def _part(draft: Draft, tensor: Tensor, part: str) -> Tensor:
    if not (node := draft.producer(tensor, "RFFT2D", *_MOVES)):
        raise UnspellableError
    if node.op == "RESHAPE":
        return draft.reshape(_part(draft, node.input(0), part), shape_of(tensor))
    if node.op != "RFFT2D":
        moved = _part(draft, node.input(0), part)
        return draft.op(node.op, moved, *node.inputs[1:], shape=shape_of(tensor), **node.options)
    *outer, height, width = shape_of(node.input(0))
    rows, columns = values(node.input(1)).tolist()
    size, bins = np.prod(known(height, width)), (rows, columns // 2 + 1)
    if size * np.prod(bins) > _MOST_WEIGHTS:
        raise UnspellableError
    # The FFT crops its input to these lengths, or pads it with zeros.
    down, across = np.fft.fft(np.eye(height), rows), np.fft.rfft(np.eye(width), columns)
    matrix = np.kron(down, across).T
    signal = draft.reshape(node.input(0), (*outer, int(size)))
    flat = draft.dense(signal, matrix.real if part == "REAL" else matrix.imag)
    return draft.reshape(flat, (*outer, *bins))
