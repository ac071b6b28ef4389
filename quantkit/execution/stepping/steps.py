"""Cut a graph into straight lines for LiteRT and the ops between them, which Python steps."""

from collections.abc import Callable, Collection, Iterable

from quantkit.execution.stepping.segment import Segment
from quantkit.execution.stepping.state import STATE_OPS
from quantkit.ir import Graph, Node, Tensor
from quantkit.ir.schema import OPAQUE_TYPES

FUSED_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_STEPPED_OPS = {"CALL_ONCE", "IF", "WHILE", *STATE_OPS}

Step = Node | Segment
# Makes a segment of nodes, the results that later steps read, and the results to observe.
SegmentMaker = Callable[[list[Node], list[Tensor], list[Tensor]], Segment]


def decoders(graph: Graph) -> dict[Tensor, Node]:
    """The nodes that only unpack a constant, by their output, which counts as a constant too."""
    found: dict[Tensor, Node] = {}
    for node in graph.nodes:
        if node.op in ("DEQUANTIZE", "DENSIFY"):
            source = node.input(0)
            if source.data is not None or source in found:
                found[node.outputs[0]] = node
    return found


def cut(
    graph: Graph, wanted: Collection[Tensor], results: Iterable[Tensor], make: SegmentMaker
) -> list[Step]:
    """The steps that compute the wanted tensors and `results`, with every effect in its place."""
    decoded = decoders(graph)
    read_later = set(results)
    nodes = _live_nodes(graph, {*wanted, *read_later})
    # XNNPACK folds a decoder only into the ops beside it, so each segment gets its own.
    unpacking = set(decoded.values())
    stepped_reads = {t for node in nodes if node.op in _STEPPED_OPS for t in node.operands}
    handed_over = read_later | stepped_reads
    nodes = [n for n in nodes if n not in unpacking or n.outputs[0] in handed_over]
    steps: list[Step] = []
    for line in reversed(_lines(nodes, unpacking)):
        if line[0].op in _STEPPED_OPS:
            steps.append(line[0])
            read_later.update(line[0].operands)
            continue
        outputs = [tensor for node in line for tensor in node.outputs]
        kept = [t for t in outputs if t in read_later or line[0].op == FUSED_LSTM]
        segment = make(_with_decoders(line, decoded), kept, [t for t in outputs if t in wanted])
        steps.append(segment)
        read_later.update(segment.inputs)
    return steps[::-1]


def _live_nodes(graph: Graph, needed: set[Tensor]) -> list[Node]:
    live = []
    for node in reversed(graph.nodes):
        acts = node.op in _STEPPED_OPS or node.has_effects()
        if acts or not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(node.operands)
    return live[::-1]


def _lines(nodes: list[Node], unpacking: set[Node]) -> list[list[Node]]:
    # A delegate may reorder the ops of one model, so each custom op gets its own; unless
    # they pass each other values that only the runtime can hold.
    opaque = any(
        tensor.dtype in OPAQUE_TYPES
        for node in nodes
        if node.op == "CUSTOM"
        for tensor in node.outputs
    )
    lines: list[list[Node]] = []
    previous_alone = True
    for node in nodes:
        alone = node.op in _STEPPED_OPS or node.op == FUSED_LSTM or node in unpacking
        alone |= node.op == "CUSTOM" and not opaque
        if alone or previous_alone:
            lines.append([])
        lines[-1].append(node)
        previous_alone = alone
    return lines


def _with_decoders(line: list[Node], decoded: dict[Tensor, Node]) -> list[Node]:
    def chain(node: Node) -> list[Node]:
        return [*(n for t in node.operands if t in decoded for n in chain(decoded[t])), node]

    return list(dict.fromkeys(needed for node in line for needed in chain(node)))
