"""Turn variables that nothing writes into constants."""

from collections import defaultdict
from dataclasses import replace

from quantkit.ir import Graph, Model, Node, Tensor

# A variable's container and shared name.
Key = tuple[bytes, bytes]


def freeze_variables(model: Model) -> bool:
    """Such a variable is assigned once, from a constant, by the subgraph that CALL_ONCE runs."""
    initializers = {node.subgraphs[0] for node in model.nodes() if node.op == "CALL_ONCE"}
    handles = _handles(model) if initializers else None
    if not handles:
        return False
    writes: dict[Key, list[tuple[Graph, Node]]] = defaultdict(list)
    for graph in model.graphs:
        for node in (n for n in graph.nodes if n.op == "ASSIGN_VARIABLE"):
            writes[handles[node.input(0)]].append((graph, node))
    values = {
        key: node.input(1)
        for key, ((graph, node), *others) in writes.items()
        if not others and graph in initializers and node.input(1).data is not None
    }
    for graph in model.graphs:
        _inline(graph, {handle: values[key] for handle, key in handles.items() if key in values})
    idle = {graph for graph in initializers if all(n.op == "VAR_HANDLE" for n in graph.nodes)}
    for graph in model.graphs:
        graph.nodes = [n for n in graph.nodes if n.op != "CALL_ONCE" or n.subgraphs[0] not in idle]
    return bool(values)


def unwritten_variables(model: Model) -> list[str]:
    """The names of variables that are read, though nothing ever gives them a value."""
    handles = _handles(model) or {}
    read, written = (
        {handles[node.input(0)] for node in model.nodes() if node.op == op and handles}
        for op in ("READ_VARIABLE", "ASSIGN_VARIABLE")
    )
    return sorted(name.decode(errors="replace") for _, name in read - written)


def _inline(graph: Graph, values: dict[Tensor, Tensor]) -> None:
    kept, constants = [], {}
    for node in graph.nodes:
        if node.op not in ("ASSIGN_VARIABLE", "READ_VARIABLE") or node.input(0) not in values:
            kept.append(node)
        elif node.op == "READ_VARIABLE":
            constants[node.outputs[0]] = replace(values[node.input(0)], name=node.name)
    graph.nodes = kept
    graph.replace_uses(constants)


def _handles(model: Model) -> dict[Tensor, Key] | None:
    """The variable behind each handle, followed into loops and branches. None if one is unclear."""
    handles: dict[Tensor, Key] = {}
    for node in model.nodes():
        if node.op == "VAR_HANDLE":
            names = (node.options.get(option) or b"" for option in ("container", "shared_name"))
            container, name = (n.encode() if isinstance(n, str) else n for n in names)
            handles[node.outputs[0]] = container, name
        elif node.op in ("IF", "WHILE"):
            if not _pass_handles(node, handles):
                return None
        elif node.op in ("ASSIGN_VARIABLE", "READ_VARIABLE"):
            if node.input(0) not in handles:
                return None
        elif any(tensor in handles for tensor in node.operands):
            return None
    return handles


def _pass_handles(node: Node, handles: dict[Tensor, Key]) -> bool:
    operands = node.operands[1:] if node.op == "IF" else node.operands
    for position, operand in enumerate(operands):
        if operand.dtype != "resource":
            continue
        receivers = [graph.inputs[position] for graph in node.subgraphs]
        if node.op == "WHILE":
            if node.subgraphs[1].outputs[position] is not receivers[1]:
                return False
            receivers.append(node.outputs[position])
        key = handles.get(operand)
        if key is None or any(handles.setdefault(tensor, key) != key for tensor in receivers):
            return False
    return True
