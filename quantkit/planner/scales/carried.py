"""The type of each value that is carried by a loop, an IF, a variable or the app."""

from quantkit.errors import QuantkitError
from quantkit.ir import Model, Node, Tensor, Use
from quantkit.ir.flow import Link, same_values
from quantkit.ops import SHAPE_READERS, real_activations
from quantkit.plan import Layer
from quantkit.precision import FLOAT, INT8, INT16X8
from quantkit.working.copy import WorkingCopy

_BY_WIDTH = ("int8", "int16", "float32")
_STORED_AS = {"int8": INT8, "int16": INT16X8, "float32": FLOAT}


def float_links(model: Model) -> list[Link]:
    return [link for link in same_values(model) if all(t.is_float for t in link.tensors)]


def edge_types(work: WorkingCopy) -> dict[Tensor | Use, str]:
    """The type in which the app writes each float input and reads each float output."""
    request, types = work.request, dict[Tensor | Use, str]()
    for graph in (signature.graph for signature in work.model.signatures):
        edges: list[tuple[Tensor | Use, Tensor, str]] = [
            *((t, t, request.input_type) for t in graph.inputs),
            *(((graph, i), t, request.output_type) for i, t in enumerate(graph.outputs)),
        ]
        for place, tensor, dtype in edges:
            if not tensor.is_float:
                continue
            if dtype != "float32" and tensor.data is None and tensor.name not in work.observed:
                raise QuantkitError(
                    f"{tensor.name!r} cannot be {dtype}, as calibration gave it no range. "
                    "Pass --data with samples that reach it, or use --io float."
                )
            types[place] = dtype
    return types


def link_types(work: WorkingCopy, links: list[Link], edges: dict[Tensor | Use, str]) -> list[str]:
    """Carry a value no wider than it is computed, and no wider than it is used."""
    link_at: dict[Tensor | Use, int] = {}
    for n, link in enumerate(links):
        link_at |= dict.fromkeys(link.reads, n)
        link_at |= dict.fromkeys(link.writes, n)
    made, used = [-1] * len(links), [-1] * len(links)
    onward: list[tuple[int, int]] = []

    def width(node: Node | None) -> int:
        precision = work.precision(node) if node else work.request.precision
        return _BY_WIDTH.index(precision.activations)

    for n, link in enumerate(links):
        for tensor in real_activations(link.sources):
            if tensor in link_at:
                onward.append((link_at[tensor], n))
            else:
                made[n] = max(made[n], width(tensor.producer))
        for user, index in (read for tensor in link.writes for read in tensor.uses):
            node = user if isinstance(user, Node) else None
            if (user, index) not in link_at and not (node and node.op in SHAPE_READERS):
                used[n] = max(used[n], width(node))
    while changes := [(a, b) for a, b in onward if made[a] > made[b] or used[b] > used[a]]:
        for a, b in changes:
            made[b], used[a] = max(made[a], made[b]), max(used[a], used[b])
    return [
        _link_type(work, link, [w for w in widths if w >= 0] or [width(None)], edges)
        for link, *widths in zip(links, made, used, strict=True)
    ]


def _link_type(
    work: WorkingCopy, link: Link, widths: list[int], edges: dict[Tensor | Use, str]
) -> str:
    at_edges = {edges[place] for place in (*link.reads, *link.writes) if place in edges}
    if len(at_edges) > 1:
        raise QuantkitError(
            f"The state {link.writes[0].name!r} goes out and comes back in, so inputs and outputs "
            "need one type. Set both with --io."
        )
    if at_edges:
        return at_edges.pop()
    return _BY_WIDTH[min(widths)] if _calibrated(work, link) else "float32"


def _calibrated(work: WorkingCopy, link: Link) -> bool:
    return all(tensor.name in work.observed for tensor in real_activations(link.tensors))


def describe_variable(work: WorkingCopy, link: Link, dtype: str) -> dict[Node, Layer]:
    """A line in the plan for each read of a variable, which says how it is stored."""
    reason = ""
    if _BY_WIDTH.index(dtype) > _BY_WIDTH.index(work.request.precision.activations):
        reason = "the variable is stored as wide as the ops that write and read it compute"
        if not _calibrated(work, link):
            reason = "calibration never reached a use of the variable"
    reads = (tensor.producer for tensor in link.writes)
    return {
        node: Layer(node.name, node.op, _STORED_AS[dtype], reason)
        for node in reads
        if node and node.op == "READ_VARIABLE"
    }
