"""Refuse a model that is not a sound float model, before any pass relies on its being one."""

from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.importer.refusals import already_quantized_error
from quantkit.ir import Model, Node, Tensor, check_wiring
from quantkit.ir.check import MalformedModelError
from quantkit.ir.flow import arguments
from quantkit.ir.pins import only_rounds
from quantkit.lists import first_names
from quantkit.ops import MULTIPLYING, WEIGHTS
from quantkit.passes.variables import unwritten_variables

_NEED_NO_INPUT = frozenset(
    {"CALL_ONCE", "CUSTOM", "HASHTABLE", "STABLEHLO_CUSTOM_CALL", "STABLEHLO_IOTA", "VAR_HANDLE"}
)
_NEED_NO_OUTPUT = frozenset(
    {"ASSIGN_VARIABLE", "CALL_ONCE", "CUSTOM", "HASHTABLE_IMPORT", "IF", "STABLEHLO_CUSTOM_CALL"}
)
_TWO_INPUTS = (
    "ADD ASSIGN_VARIABLE BATCH_MATMUL DIV EMBEDDING_LOOKUP GATHER MAXIMUM MEAN MINIMUM MUL PAD "
    "PRELU SPLIT SQUARED_DIFFERENCE SUB SUM TRANSPOSE"
)
_WEIGHT_RANKS = {op: len(WEIGHTS[op].layout) for op in MULTIPLYING}
_INPUT_COUNTS = dict.fromkeys(_TWO_INPUTS.split(), 2) | {
    op: max(weights.input, weights.source or 0) + 1 for op, weights in WEIGHTS.items()
}


def check_sound(model: Model, source: object) -> None:
    """The runtime checks each op in full. These are the rules that our own code leans on."""
    problem = next(filter(None, map(_node_problem, model.nodes())), None)
    try:
        check_wiring(model, after="reading it")
    except MalformedModelError as error:
        problem = problem or str(error)
    for signature in model.signatures:
        if not signature.outputs and not any(node.has_effects() for node in signature.graph.nodes):
            problem = problem or f"signature {signature.key!r} has no outputs"
    if problem:
        raise QuantkitError(f"{source} is corrupt: {problem}. Export or copy it again.")


def check_float(model: Model, source: object) -> None:
    if quantized := [t for t in model.tensors() if _is_quantized(t) and not only_rounds(t)]:
        evidence = f"tensor {quantized[0].name!r} is {quantized[0].dtype}"
        raise already_quantized_error(source, evidence)


def _is_quantized(tensor: Tensor) -> bool:
    return tensor.quantization is not None and "int" in tensor.dtype


def _node_problem(node: Node) -> str | None:
    needed = 0 if node.op in _NEED_NO_INPUT else _INPUT_COUNTS.get(node.op, 1)
    if any(node.optional_input(index) is None for index in range(needed)):
        return f"{node.op} {node.name!r} lacks an input"
    if not node.outputs and node.op not in _NEED_NO_OUTPUT:
        return f"{node.op} {node.name!r} has no output"
    rank = _WEIGHT_RANKS.get(node.op)
    if rank and (shape := node.input(1).shape) is not None and len(shape) != rank:
        return f"{node.op} {node.name!r} has weights of shape {list(shape)}"
    if node.op == "SHAPE" and node.outputs[0].dtype not in ("int32", "int64"):
        return f"SHAPE {node.name!r} returns {node.outputs[0].dtype}"
    if node.op in ("IF", "WHILE") and not _fits_subgraphs(node):
        return f"{node.op} {node.name!r} does not match the subgraphs that it calls"
    return None


def _fits_subgraphs(node: Node) -> bool:
    passed, returned = len(arguments(node)), len(node.outputs)
    wanted = [(passed, 1), (passed, passed)] if node.op == "WHILE" else [(passed, returned)] * 2
    found = [(len(graph.inputs), len(graph.outputs)) for graph in node.subgraphs]
    return None not in node.inputs and found == wanted and found[1][1] == returned


def check_variables(model: Model, path: Path) -> None:
    """The runtime would read whatever is in memory."""
    if names := unwritten_variables(model):
        raise QuantkitError(
            f"{path} reads the variable {first_names(names, 1)}, which nothing gives a value. "
            "TensorFlow's converter loses the weights of a Keras 3 model that a tf.Module holds: "
            "save it with keras.export.ExportArchive, or with model.export()."
        )
