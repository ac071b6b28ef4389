"""Read embedding tables with EMBEDDING_LOOKUP, whose table can have a scale for each row."""

import math

import numpy as np

from quantkit.ir import Graph, Node, Tensor
from quantkit.ops import weight_tensor
from quantkit.plan import Layer
from quantkit.planner.draft import Draft
from quantkit.planner.precisions import settle
from quantkit.precision import DYNAMIC_INT4, DYNAMIC_INT8, FLOAT, FP16, Precision

_TIED = "its table is also a layer's weights, and is stored once"


def gathers_to_lookups(draft: Draft) -> None:
    dense = {id(t.data) for node in draft.model.nodes() if (t := weight_tensor(node))}
    for graph in draft.model.graphs:
        for node in [n for n in graph.nodes if n in draft.layers and _gathers_rows(n)]:
            wanted, reason = _table_precision(draft, node, id(node.input(0).data) in dense)
            trial = Node("EMBEDDING_LOOKUP", node.inputs[::-1], node.outputs)
            if wanted and not draft.request.target.refusal(trial, DYNAMIC_INT8):
                _replace(draft, graph, node, wanted, reason)


def _gathers_rows(node: Node) -> bool:
    if node.op != "GATHER" or node.options.get("axis") or node.options.get("batch_dims"):
        return False
    table, ids = node.operands
    is_table = table.data is not None and table.data.ndim == 2 and table.data.shape[1] > 1
    return is_table and ids.data is None and ids.shape is not None


def _table_precision(draft: Draft, node: Node, tied: bool) -> tuple[Precision | None, str]:
    """None where GATHER serves better: on a float table, or with int8 rows for int8 readers."""
    layer, rule = draft.layers[node], draft.rule(node)
    asked = rule.precision or draft.request.precision
    if asked in (FLOAT, FP16):
        return None, ""
    if not layer.precision.static:
        return (DYNAMIC_INT4 if rule.precision == DYNAMIC_INT4 else DYNAMIC_INT8), layer.reason
    may_be_float = draft.request.target.wide == FLOAT and not draft.request.integer_only
    return (DYNAMIC_INT8, _TIED) if tied and may_be_float and not rule.origin else (None, "")


def _replace(draft: Draft, graph: Graph, node: Node, wanted: Precision, reason: str) -> None:
    table, ids = node.operands
    assert table.data is not None and ids.shape is not None
    output, width, shape = node.outputs[0], table.data.shape[1], ids.shape
    nodes: list[Node] = []

    def add(op: str, inputs: list[Tensor], result: Tensor, **options: int) -> Tensor:
        nodes.append(Node(op, [*inputs], [result], dict(options)))
        return result

    def integers(*values: int) -> Tensor:
        return draft.constant(output, values, np.int32)

    count = -1 if -1 in shape else math.prod(shape)
    flat = ids
    if ids.dtype != "int32":
        flat = add("CAST", [flat], draft.like(ids, "int32", dtype="int32"))
    if len(shape) != 1:
        flat = add("RESHAPE", [flat, integers(-1)], draft.like(flat, "flat", shape=(count,)))
    rows = output if len(shape) == 1 else draft.like(output, "rows", shape=(count, width))
    add("EMBEDDING_LOOKUP", [flat, table], rows)
    lookup = nodes[-1]
    if rows is not output:
        target = integers(*shape, width)
        if shape.count(-1) > 1:
            sizes = draft.like(ids, "shape", shape=(len(shape),), dtype="int32")
            add("SHAPE", [ids], sizes, out_type=2)
            target = draft.like(output, "shape", shape=(len(shape) + 1,), dtype="int32")
            add("CONCATENATION", [sizes, integers(width)], target)
        add("RESHAPE", [rows, target], output)
        if output.name in draft.observed:
            draft.observed[rows.name] = draft.observed[output.name]
    rule = draft.rules.get(node)
    around = reason if draft.request.precision.static else ""
    draft.replace_node(node, nodes, Layer("", "", FLOAT, around))
    draft.rules[lookup], draft.layers[lookup] = rule, settle(draft, lookup, wanted, reason)
