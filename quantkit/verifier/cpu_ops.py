"""Which of a file's ops the GPU leaves to the CPU.

The runtime names only the kinds of op that it declines. So each such op is put to it alone.
"""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from quantkit.execution import Program, RuntimeFailure
from quantkit.ir import Graph, Model, Node

CUT_OFF = "the GPU runs only the longest stretch between ops that it declines"


class OpOnCpu(NamedTuple):
    name: str
    op: str
    reason: str


def ops_on_cpu(program: Program, model: Model) -> list[OpOnCpu]:
    """`program` has the model loaded on the GPU, and is left with another."""
    kinds = program.declined()
    if not kinds:
        return []
    answers: dict[str, str | None] = {}
    found = []
    for graph in model.graphs:
        nodes = [node for node in graph.nodes if not _widens_constant(node)]
        declined = {}
        for node in nodes:
            if reason := kinds.get(f"CUSTOM {node.custom_code}" if node.custom_code else node.op):
                if (form := _form(node)) not in answers:
                    answers[form] = _ask(program, node, reason)
                declined[node] = answers[form]
        reasons = _left_over(nodes, {node: why for node, why in declined.items() if why})
        found += [OpOnCpu(n.name, n.custom_code or n.op, why) for n, why in reasons.items()]
    return found


def _widens_constant(node: Node) -> bool:
    """Such an op goes with the op that reads it."""
    return node.op == "DEQUANTIZE" and node.input(0).data is not None


def _form(node: Node) -> str:
    """Equal for ops that the GPU treats alike."""
    tensors = [
        (t.dtype, t.shape, t.data is None, node.tensors.index(t), t.dtype == "int32" and t.data)
        for t in node.tensors
    ]
    return repr((node.op, node.custom_code, node.options, tensors))


def _ask(program: Program, node: Node, reason_of_kind: str) -> str | None:
    if node.has_effects() or node.subgraphs or any(t.dtype == "resource" for t in node.tensors):
        return reason_of_kind
    producers = dict.fromkeys(tensor.producer for tensor in node.operands)
    nodes = [*(n for n in producers if n and _widens_constant(n)), node]
    fed = dict.fromkeys(t for t in node.operands if t.data is None and t.producer not in nodes)
    with suppress(RuntimeFailure):
        program.load(Model.of(Graph.excerpt(list(fed), node.outputs, nodes)))
        reason = (program.declined() or {}).get(node.op)
        # Some end in a tensor's name.
        for tensor in node.tensors:
            reason = reason and reason.removesuffix(f" {tensor.name}")
        return reason
    return reason_of_kind


def _left_over(nodes: list[Node], declined: dict[Node, str]) -> dict[Node, str]:
    """LiteRT takes turns between the two sides, and runs all that is ready on each turn."""
    turns: dict[Node, int] = {}
    for node in nodes:
        earlier = (turns[t.producer] for t in node.operands if t.producer in turns)
        turn = max(earlier, default=int(nodes[0] in declined))
        # The CPU's turns are the odd ones.
        turns[node] = turn + (turn % 2 != (node in declined))
    sizes = Counter(turn for turn in turns.values() if turn % 2 == 0)
    longest = max(sorted(sizes), key=sizes.__getitem__, default=None)
    return {node: declined.get(node, CUT_OFF) for node in nodes if turns[node] != longest}
