"""The ops of `decode`, ordered by the matrices before them, and experiments on those between.

What lies between two matrices can be spelled in many ways. So it is not matched, but run on values
that show its constants.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from quantkit.decoders.recovery.mismatch import MismatchError, expect
from quantkit.execution import Program
from quantkit.ir import Array, Graph, Model, Node, Signature, Tensor

# The operand that is the table.
_LOOKUPS = {"EMBEDDING_LOOKUP": 1, "GATHER": 0, "GATHER_ND": 0}


class Dataflow:
    """A tensor's depth is the most matrices on any path to it from the table."""

    def __init__(self, signature: Signature, program: Program) -> None:
        graph = signature.graph
        graph.nodes = list(_inlined(graph.nodes))
        self._order = {node: position for position, node in enumerate(graph.nodes)}
        self.inputs, self.outputs = signature.input_tensors(), signature.output_tensors()
        self._program = program
        self.embedded, self.table = self._lookup()
        depths = {self.embedded: 0}
        self._by_depth: dict[tuple[str, int], list[Node]] = defaultdict(list)
        for node in graph.nodes:
            if reached := [depths[tensor] for tensor in node.operands if tensor in depths]:
                self._by_depth[node.op, max(reached)].append(node)
                depth = max(reached) + (node.op == "FULLY_CONNECTED")
                depths.update(dict.fromkeys(node.outputs, depth))
        self.depth = depths.get(self.outputs["logits"], 0)
        self._products = {n.outputs[0] for n in graph.nodes if n.op == "FULLY_CONNECTED"}
        self._products &= depths.keys()

    def nodes(self, op: str, depth: int) -> list[Node]:
        """Those whose deepest operand has that depth, in the order that they run."""
        return self._by_depth[op, depth]

    def behind(self, tensor: Tensor, given: Collection[Tensor] = ()) -> list[Node]:
        """The ops that compute it from what is given, the table's row and the matrices' results."""
        found: set[Node] = set()
        pending = [tensor]
        for each in pending:
            is_cut = each in given or each in self._products or each is self.embedded
            if not is_cut and each.producer and each.producer not in found:
                found.add(each.producer)
                pending += each.producer.operands
        return sorted(found, key=self._order.__getitem__)

    def value(self, tensor: Tensor, given: Mapping[Tensor, ArrayLike], position: int = 0) -> Array:
        """Flat. Nothing is masked, and all else that it is computed from and not given is zero."""
        mask = self.inputs["mask"]
        given = {self.inputs["input_pos"]: position, mask: mask.dtype == "bool", **given}
        nodes = self.behind(tensor, given)
        if not nodes:
            return _filled(tensor, given.get(tensor, 0)).ravel()
        written = {output for node in nodes for output in node.outputs}
        operands = dict.fromkeys(operand for node in nodes for operand in node.operands)
        inputs = {str(n): t for n, t in enumerate(operands) if t not in written and t.data is None}
        part = Graph.excerpt(list(inputs.values()), [tensor], nodes)
        positions = {name: position for position, name in enumerate(inputs)}
        self._program.load(Model([Signature("part", part, positions, {"value": 0})]))
        feed = {name: _filled(t, given.get(t, 0)) for name, t in inputs.items()}
        return self._program.run("part", feed)["value"].ravel()

    def _lookup(self) -> tuple[Tensor, Array]:
        from_tokens = {self.inputs["tokens"]}
        for node in self._order:
            if not from_tokens.isdisjoint(node.operands):
                from_tokens.update(node.outputs)
                table = constant_of(node.optional_input(_LOOKUPS.get(node.op)))
                if table is not None and table.ndim == 2:
                    return node.outputs[0], table
        raise MismatchError("it looks its tokens up in no table")


def constant_of(tensor: Tensor | None) -> Array | None:
    """A view of the file, which may be float16."""
    if tensor and tensor.producer and tensor.producer.op == "DEQUANTIZE":
        tensor = tensor.producer.input(0)
    return tensor.data if tensor and tensor.dtype in ("float32", "float16") else None


def _filled(tensor: Tensor, values: ArrayLike) -> Array:
    return np.resize(np.asarray(values, tensor.dtype), tensor.allocated_shape)


def _inlined(nodes: Iterable[Node]) -> Iterator[Node]:
    """With each composite replaced by the ops that it stands for."""
    for node in nodes:
        if node.op != "STABLEHLO_COMPOSITE":
            yield node
            continue
        (body,) = node.subgraphs
        inner, outer = [*body.inputs, *body.outputs], node.tensors
        expect(len(inner) == len(outer), f"composite {node.name!r} does not match its subgraph")
        tensors = {tensor: replace(tensor) for tensor in body.tensors()}
        tensors.update(zip(inner, outer, strict=True))
        yield from _inlined(each.copy(tensors) for each in body.nodes)
