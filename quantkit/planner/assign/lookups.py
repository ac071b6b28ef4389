"""Read embedding tables with EMBEDDING_LOOKUP, whose table can have a scale for each row."""

import math

import numpy as np

from quantkit.ir import Node, Tensor, schema
from quantkit.ops import gathers_rows, weight_tensor
from quantkit.plan import Layer
from quantkit.planner.assign.precisions import settle
from quantkit.precision import DYNAMIC_INT8, FLOAT, WEIGHTS_INT8, Precision
from quantkit.targets.older import OlderTarget
from quantkit.working.copy import WorkingCopy

_TIED = "its table is also a layer's weights, and is stored once"


def gathers_to_lookups(work: WorkingCopy) -> None:
    dense = {work.parameters.of(t) for node in work.model.nodes() if (t := weight_tensor(node))}
    target = work.request.target
    # An older release may take the table's scales only through a DEQUANTIZE.
    least = WEIGHTS_INT8 if isinstance(target, OlderTarget) else DYNAMIC_INT8
    for node in [n for n in work.model.nodes() if n in work.layers and gathers_rows(n)]:
        wanted, reason = _table_precision(work, node, work.parameters.of(node.input(0)) in dense)
        trial = Node("EMBEDDING_LOOKUP", node.inputs[::-1], node.outputs)
        if wanted and not target.refusal(trial, least):
            _replace(work, node, wanted, reason)


def _table_precision(work: WorkingCopy, node: Node, tied: bool) -> tuple[Precision | None, str]:
    """None where GATHER serves better: on a float table, or with int8 rows for int8 readers."""
    layer, rule = work.layers[node], work.rule(node)
    asked = rule.precision or work.request.precision
    if not asked.weights.integer:
        return None, ""
    if not layer.precision.static:
        return (asked if rule.precision and asked.dynamic else DYNAMIC_INT8), layer.reason
    may_be_float = work.request.wide == FLOAT
    return (DYNAMIC_INT8, _TIED) if tied and may_be_float and not rule.origin else (None, "")


def _replace(work: WorkingCopy, node: Node, wanted: Precision, reason: str) -> None:
    table, ids = node.operands
    assert table.data is not None and ids.shape is not None
    output, width, shape = node.outputs[0], table.data.shape[1], ids.shape
    nodes: list[Node] = []

    def add(op: str, inputs: list[Tensor], result: Tensor, **options: int) -> Tensor:
        nodes.append(Node(op, [*inputs], [result], dict(options)))
        return result

    def integers(*values: int) -> Tensor:
        return work.constant(output, values, np.int32)

    count = -1 if -1 in shape else math.prod(shape)
    flat = ids
    if ids.dtype != "int32":
        flat = add("CAST", [flat], work.like(ids, "int32", dtype="int32"))
    if len(shape) != 1:
        flat = add("RESHAPE", [flat, integers(-1)], work.like(flat, "flat", shape=(count,)))
    rows = output if len(shape) == 1 else work.like(output, "rows", shape=(count, width))
    add("EMBEDDING_LOOKUP", [flat, table], rows)
    lookup = nodes[-1]
    if rows is not output:
        target = integers(*shape, width)
        if shape.count(-1) > 1:
            sizes = work.like(ids, "shape", shape=(len(shape),), dtype="int32")
            add("SHAPE", [ids], sizes, out_type=schema.TYPE_CODES["int32"])
            target = work.like(output, "shape", shape=(len(shape) + 1,), dtype="int32")
            add("CONCATENATION", [sizes, integers(width)], target)
        add("RESHAPE", [rows, target], output)
        if output.name in work.observed:
            work.observed[rows.name] = work.observed[output.name]
    rule = work.rules.get(node)
    around = reason if work.request.precision.static else ""
    work.replace_node(node, nodes, Layer("", "", FLOAT, around))
    work.rules[lookup], work.layers[lookup] = rule, settle(work, lookup, wanted, reason)
