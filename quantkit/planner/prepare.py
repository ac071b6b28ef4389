"""One spelling for what a model can say in several ways. Activations keep their names."""

from quantkit.ir import Model, Node, Tensor, make_names_unique
from quantkit.ir.parameters import Parameters


def canonical_copy(model: Model) -> Model:
    model = model.copy()
    transposed: dict[Tensor, Tensor] = {}
    for node in model.nodes():
        if node.op == "BATCH_MATMUL":
            _as_dense(node, transposed)
    # Tied weights become one array here, so that each working copy finds them at a glance.
    Parameters(model)
    make_names_unique(model)
    return model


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
