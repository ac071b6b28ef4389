"""One spelling for what a model can say in several ways. Activations keep their names."""

from collections.abc import Hashable

import numpy as np

from quantkit.ir import Array, Model, Node, Tensor, make_names_unique

_PEEK = 64


def canonical_copy(model: Model) -> Model:
    model = model.copy()
    _share_equal_constants(model)
    transposed: dict[Tensor, Tensor] = {}
    for node in model.nodes():
        if node.op == "BATCH_MATMUL":
            _as_dense(node, transposed)
    _share_equal_constants(model)
    make_names_unique(model)
    return model


def _share_equal_constants(model: Model) -> None:
    """Make tied weights one array, across graphs too, so that `id` tells which are tied."""
    seen: dict[Hashable, list[Array]] = {}
    for tensor in model.tensors():
        if tensor.is_float and (data := tensor.data) is not None:
            alike = seen.setdefault((data.shape, data.flat[:_PEEK].tobytes()), [])
            tensor.data = next((known for known in alike if _same(known, data)), data)
            if not any(known is tensor.data for known in alike):
                alike.append(data)


def _same(first: Array, second: Array) -> bool:
    same_memory = first.__array_interface__ == second.__array_interface__
    return same_memory or np.array_equal(first.view(np.uint32), second.view(np.uint32))


def _as_dense(node: Node, transposed: dict[Tensor, Tensor]) -> None:
    """A product with a constant matrix is a dense layer, which has a scale for each channel."""
    source, weights = node.operands
    if weights.data is None or weights.data.ndim != 2 or not weights.is_float:
        return
    if source.data is not None or node.options.get("adj_x"):
        return
    if not node.options.get("adj_y"):
        if weights not in transposed:
            transposed[weights] = Tensor.constant(weights.name, weights.data.T.copy())
        weights = transposed[weights]
    node.op, node.inputs = "FULLY_CONNECTED", [source, weights, None]
    node.options, node.carried = {"keep_num_dims": True}, {}
