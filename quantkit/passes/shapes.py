"""Carry fixed input sizes through a model.

LiteRT runs each graph once, which shows every tensor's shape. A shape is adopted only if no input
value could have made it come out differently.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing

from quantkit.execution import Program, RuntimeFailure
from quantkit.ir import Graph, Model, Node, Tensor, tensor_at
from quantkit.ir.flow import arguments
from quantkit.ir.model import reached_graphs
from quantkit.ir.schema import OPAQUE_TYPES, TYPE_CODES
from quantkit.passes.evaluate import evaluate

Shape = tuple[int, ...]

# The operands whose values, and not just their shapes, decide an op's output shape.
_SHAPE_OPERAND_ROWS = {
    (0,): "CONV_3D_TRANSPOSE FILL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM SPLIT TRANSPOSE_CONV "
    "UNIQUE WHERE",
    (1,): "ARG_MAX ARG_MIN BROADCAST_TO DILATE EXPAND_DIMS MEAN MIRROR_PAD MULTINOMIAL ONE_HOT PAD "
    "PADV2 REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD RESHAPE RESIZE_BILINEAR "
    "RESIZE_NEAREST_NEIGHBOR RFFT2D SEGMENT_SUM SPARSE_TO_DENSE SUM TILE TOPK_V2 TRANSPOSE",
    (2,): "EMBEDDING_LOOKUP_SPARSE NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND "
    "UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM",
    (1, 2): "BATCH_TO_SPACE_ND SLICE SPACE_TO_BATCH_ND SPLIT_V",
    (0, 1, 2): "RANGE",
    (1, 2, 3): "REDUCE_WINDOW STRIDED_SLICE",
}
_SHAPE_OPERANDS = {op: at for at, ops in _SHAPE_OPERAND_ROWS.items() for op in ops.split()}
_UNPREDICTABLE = ("CUSTOM", "READ_VARIABLE", "SKIP_GRAM")


def propagate_shapes(model: Model) -> bool:
    """Raises RuntimeFailure if a signature does not run at its inputs' shapes."""
    before = [tensor.shape for tensor in model.tensors()]
    calls = Counter(graph for node in model.nodes() for graph in node.subgraphs)
    with closing(Program()) as program:
        for graph in dict.fromkeys(signature.graph for signature in model.signatures):
            _Propagation(program, calls).through(graph)
    return before != [tensor.shape for tensor in model.tensors()]


class _Propagation:
    def __init__(self, program: Program, calls: Counter[Graph]) -> None:
        self.program, self.calls = program, calls

    def through(self, graph: Graph) -> None:
        seen = self.observe(graph)
        # Tensors whose values are the same on every call.
        settled = {tensor for tensor in graph.tensors() if tensor.data is not None}
        for node in graph.nodes:
            if self.has_fixed_outputs(node, settled):
                for tensor in node.outputs:
                    if tensor in seen:
                        tensor.shape, tensor.default_shape = seen[tensor], None
            reads_shape = node.op in ("RANK", "SHAPE") and _is_fixed(node.input(0))
            if reads_shape or (settled.issuperset(node.operands) and not node.has_effects()):
                settled.update(node.outputs)

    def observe(self, graph: Graph) -> dict[Tensor, Shape]:
        """The shapes that the tensors of unknown size take in one run."""
        nodes, shapes = [], {}
        for node in graph.nodes:
            nodes.append(node)
            for tensor in (t for t in node.outputs if not _is_fixed(t)):
                rank = -1 if tensor.shape is None else len(tensor.shape)
                shapes[tensor] = Tensor("shape", "int32", (rank,))
                nodes.append(
                    Node("SHAPE", [tensor], [shapes[tensor]], {"out_type": TYPE_CODES["int32"]})
                )
        if not shapes:
            return {}
        probe = Graph.excerpt(graph.inputs, list(shapes.values()), nodes)
        try:
            values = evaluate(self.program, probe)
        except RuntimeFailure:
            # Zeros can be a divisor or a length.
            values = evaluate(self.program, probe, fill=1)
        return {t: tuple(value.tolist()) for t, value in zip(shapes, values, strict=True)}

    def has_fixed_outputs(self, node: Node, settled: set[Tensor]) -> bool:
        if node.op in _UNPREDICTABLE or not all(map(_is_fixed, node.operands)):
            return False
        if node.subgraphs:
            return node.op in ("IF", "WHILE") and self.enter(node)
        operands = map(node.optional_input, _SHAPE_OPERANDS.get(node.op, ()))
        return all(tensor is None or tensor in settled for tensor in operands)

    def enter(self, node: Node) -> bool:
        """Propagate into a loop or a branch. Return whether its results have one shape."""
        if any(self.calls[graph] > 1 for graph in node.subgraphs):
            return False
        nested = reached_graphs(node.subgraphs)
        tensors = [tensor for graph in nested for tensor in graph.tensors()]
        saved = [(tensor, tensor.shape, tensor.default_shape) for tensor in tensors]
        operands = list(map(tensor_at, arguments(node)))
        first, second = node.subgraphs
        if self.call(first, operands) and self.call(second, operands):
            expected = operands if node.op == "WHILE" else first.outputs
            agree = [t.shape for t in expected] == [t.shape for t in second.outputs]
            if agree and all(map(_is_fixed, expected)):
                return True
        # A loop whose values grow, say: the first iteration's shapes do not hold for the rest.
        for tensor, shape, default_shape in saved:
            tensor.shape, tensor.default_shape = shape, default_shape
        return False

    def call(self, graph: Graph, operands: Sequence[Tensor]) -> bool:
        if len(operands) != len(graph.inputs) or any(t.dtype in OPAQUE_TYPES for t in operands):
            return False
        for parameter, operand in zip(graph.inputs, operands, strict=True):
            parameter.shape, parameter.default_shape = operand.shape, None
        try:
            self.through(graph)
        except RuntimeFailure:
            # It cannot run on its own, as when it reads a variable.
            return False
        return True


def _is_fixed(tensor: Tensor) -> bool:
    return tensor.dtype in OPAQUE_TYPES or tensor.has_fixed_shape
