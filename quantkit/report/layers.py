"""One row for each layer of the float model: what became of it in the quantized file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain

from quantkit.ir import Model, Node, Tensor
from quantkit.ir.pins import is_part_of_pin
from quantkit.plan import Layer
from quantkit.precision import DYNAMIC_INT4_PER_CHANNEL, FLOAT, INT8, INT16X8, PRECISIONS
from quantkit.report.rationale import rationale
from quantkit.report.storage import stored_bytes, stored_constants
from quantkit.verifier import LayerError
from quantkit.verifier.layers.matching import constants, match_tensors

# Names that lowering makes up for a signature's outputs.
_ANONYMOUS = ("StatefulPartitionedCall", "PartitionedCall", "Identity")
# Ops that only supply an operand, such as "add_1/y" and "dense/MatMul/ReadVariableOp".
_CONSTANT = re.compile(
    r"/([xy]|ReadVariableOp|[Cc]onst|axis|dim|perm|shape|stack|paddings)[\d_#]*$"
)


@dataclass(frozen=True)
class LayerRow:
    """A layer, or an input (op "INPUT"). `error` is None where nothing could be compared."""

    name: str
    # A shorter name, for people.
    label: str
    op: str
    precision: str
    reason: str = ""
    methods: list[str] = field(default_factory=list)
    # Of the constants that no earlier layer reads.
    bytes: int = 0
    error: LayerError | None = None
    # After a budget search: its share of the noise, and what its precision costs or saves.
    rationale: str = ""


def layer_rows(
    model: Model, quantized: Model, planned: Mapping[Node, Layer], errors: Mapping[str, LayerError]
) -> list[LayerRow]:
    """In the order that the layers run, with a loop's body ahead of the loop."""
    matched = match_tensors(model, quantized)
    uncounted = stored_constants(quantized)
    rows = [
        LayerRow(t.name, name, "INPUT", _type_name(matched[t]), error=errors.get(t.name))
        for signature in model.signatures
        for name, t in signature.input_tensors().items()
        if t.is_float and t in matched
    ]
    for node in _in_running_order(model):
        if node not in planned and not any(tensor.is_float for tensor in node.outputs):
            continue
        if is_part_of_pin(node):
            continue
        twins = (matched[t].producer for t in node.outputs if t in matched)
        other = next(twins, None)
        own = set(constants(other) if other else ()) & uncounted
        uncounted -= own
        layer = planned.get(node)
        found = [errors[tensor.name] for tensor in node.outputs if tensor.name in errors]
        rows.append(
            LayerRow(
                node.name,
                _label(node.sources or [node.name]) or node.op,
                node.op,
                layer.precision.name if layer else _precision_of(other),
                layer.reason if layer else "",
                list(layer.methods) if layer else [],
                sum(map(stored_bytes, own)),
                min(found, key=lambda error: (error.effect_db, error.added_db), default=None),
                rationale(layer) if layer else "",
            )
        )
    return rows


def _precision_of(node: Node | None) -> str:
    """The recipe that would give this op, judged by its types."""
    if node is None:
        return "unknown"
    if node.subgraphs:
        return "control flow"
    weights = {tensor.dtype for tensor in constants(node) if _holds_reals(tensor)}
    read = {tensor.dtype for tensor in node.operands if _holds_reals(tensor)}
    computed = (tensor for tensor in (*node.outputs, *node.operands) if tensor.data is None)
    activations = next((t.dtype for t in computed if t.quantization and not t.is_float), "float32")
    if activations == "uint8":
        return activations
    index_bits = max((tensor.index_bits for tensor in constants(node)), default=0)
    scales = [tensor.quantization for tensor in constants(node) if tensor.quantization]
    per_channel = any(each.scale.size > 1 and not each.block_size for each in scales)
    fitting = [
        precision
        for precision in PRECISIONS.values()
        if precision.activations == activations
        and (not precision.weights.table or 0 < index_bits <= precision.weights.bits)
        and (precision != DYNAMIC_INT4_PER_CHANNEL or per_channel)
        and (precision.weights.dtype in weights or precision in (FLOAT, INT8, INT16X8))
        and (precision.dynamic == (precision.weights.dtype in read) or precision.static)
    ]
    return min(fitting, key=lambda precision: precision.weights.bits, default=FLOAT).name


def _holds_reals(tensor: Tensor) -> bool:
    return tensor.dtype.startswith("float") or tensor.quantization is not None


def _type_name(tensor: Tensor) -> str:
    return "float" if tensor.is_float else tensor.dtype


def _label(names: list[str]) -> str:
    """A layer's own ops have its name as a scope; a bare "Relu_3" or "Identity" says less."""
    scoped = (name for name in names if "/" in name and not _CONSTANT.search(name))
    named = (name for name in names if not name.startswith(_ANONYMOUS))
    return next(chain(scoped, named, names), "")


def _in_running_order(model: Model) -> list[Node]:
    order: dict[Node, None] = {}

    def visit(nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node not in order:
                for graph in node.subgraphs:
                    visit(graph.nodes)
                order[node] = None

    for signature in model.signatures:
        visit(signature.graph.nodes)
    return list(order)
