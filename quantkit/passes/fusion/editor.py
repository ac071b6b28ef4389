"""What a fusion may match and change.

A pass rewrites the last node of a pattern in place, and may add ops in front of it. The rest of
the pattern then has no reader, and goes. So a tensor that stays keeps its name and its value.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from quantkit.ir import Array, Graph, Model, Names, Node, Tensor
from quantkit.ops import WEIGHTS
from quantkit.passes.dead_code import live_nodes
from quantkit.passes.fusion.tied_weights import TiedWeights

ACTIVATIONS = ("RELU", "RELU6", "RELU_N1_TO_1")
# Not taken from the op table: a new row there must not change what ONNX import gives.
WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
TAKES_ACTIVATION = (*WEIGHTED, "ADD", "SUB", "MUL", "AVERAGE_POOL_2D", "MAX_POOL_2D")

Pass: TypeAlias = Callable[["Editor"], None]


def has_plain_tensors(node: Node) -> bool:
    """A variable can change between two reads, and a quantized op also rounds."""
    return not any(tensor.is_variable or tensor.quantization for tensor in node.tensors)


class Editor:
    def __init__(self, model: Model, names: Names, pinned: Collection[Node] = ()) -> None:
        self.model, self._names, self._pinned = model, names, set(pinned)
        self._weights = TiedWeights(model)
        # For the pass in hand: what each rewritten node read before, and the ops put in front.
        self._former_operands: defaultdict[Node, list[Tensor]] = defaultdict(list)
        self._inserted: defaultdict[Node, list[Node]] = defaultdict(list)
        # Counting a much-read tensor's readers for each of them would take quadratic time.
        self._shared: set[Tensor] = set()

    def run(self, passes: Iterable[Pass]) -> bool:
        """Returns whether any of them changed the model."""
        changed = False
        for step in passes:
            step(self)
            for graph in dict.fromkeys(node.graph for node in self._former_operands):
                self._tidy(graph)
                changed = True
            for notes in (self._former_operands, self._inserted, self._shared, self._weights):
                notes.clear()
        return changed

    # Matching

    def nodes(self, *ops: str, activated: bool = False) -> list[Node]:
        """The nodes that a pass may rewrite. With `activated`, those with an activation too."""
        return [node for node in self.model.nodes() if self.matches(node, ops, activated)]

    def matches(self, node: Node, ops: Collection[str], activated: bool = False) -> bool:
        return (
            node.op in ops
            and node not in self._pinned
            and (node.activation == "NONE" or (activated and node.activation in ACTIVATIONS))
            and has_plain_tensors(node)
        )

    def producer(self, tensor: Tensor | None, *ops: str, alone: bool = True) -> Node | None:
        """The op that writes a tensor, if it is one of `ops`, and with `alone` has one reader."""
        if not tensor or not (node := tensor.producer) or not self.matches(node, ops):
            return None
        return node if not alone or self.only_reader(tensor) else None

    def only_reader(self, tensor: Tensor) -> Node | None:
        if tensor.is_returned or tensor in self._shared:
            return None
        if len(readers := tensor.readers) > 1:
            self._shared.add(tensor)
        return readers[0] if len(readers) == 1 else None

    def constant_operand(self, node: Node) -> tuple[Tensor, Tensor] | None:
        """The x and the c, if the node computes `x op c` for a constant c."""
        x, constant = node.input(0), node.input(1)
        if constant.data is None and node.op in ("ADD", "MUL"):
            x, constant = constant, x
        return None if constant.data is None else (x, constant)

    def new_weights(
        self, layer: Node, change_of: Callable[[Node], Hashable], compute: Callable[[], Array]
    ) -> Array | None:
        """`compute()`, unless the layer must keep its weights, as they are tied or pinned."""
        old, new = layer.input(1).data, self._replacement(layer, change_of, compute)
        if old is None or new is None:
            return new
        return new if self.model.constant_pins.follow(old, new, WEIGHTS[layer.op].axis) else None

    def _replacement(
        self, layer: Node, change_of: Callable[[Node], Hashable], compute: Callable[[], Array]
    ) -> Array | None:
        return self._weights.replacement(layer, change_of, compute)

    # Editing

    def constant(self, node: Node, data: Array, dtype: str = "float32") -> Tensor:
        return Tensor.constant(self._names.fresh(f"{node.name}/constant"), np.asarray(data, dtype))

    def insert(self, node: Node, op: str, inputs: Sequence[Tensor | None], like: Tensor) -> Node:
        """Add an op in front of a node that is to be rewritten. Its result is shaped as `like`."""
        name = self._names.fresh(f"{node.name}/{op.lower()}")
        result = Tensor(name, like.dtype, like.shape, default_shape=like.default_shape)
        new = Node(op, inputs, [result])
        new.sources = list(node.sources)
        # It moves to its place when the pass ends, as finding that place takes a scan.
        node.graph.append(new)
        self._inserted[node].append(new)
        return new

    def rewrite(self, node: Node, op: str, inputs: Sequence[Tensor | None], **options: Any) -> None:
        """The node keeps its fused activation, if the new op takes one."""
        if node.activation != "NONE" and op in TAKES_ACTIVATION:
            options["fused_activation_function"] = node.activation
        self._former_operands[node] += node.operands
        node.op, node.inputs, node.options, node.carried = op, inputs, options, {}

    def absorb(self, node: Node, earlier: Node) -> None:
        """Make `node` a copy of the op before it, with the source names of both."""
        self.rewrite(node, earlier.op, earlier.inputs, **earlier.options)
        node.carried = dict(earlier.carried)
        self.credit(node, [earlier])

    def credit(self, node: Node, earlier: Iterable[Node]) -> None:
        """The node now does the work of those before it too."""
        node.sources = list(dict.fromkeys(name for n in (*earlier, node) for name in n.sources))

    def bypass(self, node: Node) -> None:
        """Make the readers of an op that changes nothing read its input."""
        result = node.outputs[0]
        if self._may_bypass(result):
            for changed in (node, *result.readers):
                self._former_operands[changed].append(result)
            node.graph.replace_uses({result: node.input(0)})

    def _may_bypass(self, result: Tensor) -> bool:
        # A file may not tell a scalar from a tensor of unknown rank.
        known = bool(result.shape)
        return known and not result.is_returned and self._pinned.isdisjoint(result.readers)

    def _tidy(self, graph: Graph) -> None:
        """Put the inserted ops in their places, and drop what no longer has a reader."""
        groups = [(*self._inserted.get(node, ()), node) for node in graph.nodes]
        graph.nodes = order = list(dict.fromkeys(node for group in groups for node in group))
        kept = live_nodes(graph, keep=self._pinned)
        dropped = set(order).difference(kept)
        for node in order:
            if node in self._former_operands:
                self._inherit_names(node, dropped)
        graph.nodes = kept

    def _inherit_names(self, node: Node, dropped: set[Node]) -> None:
        """A rewritten node, and the ops put in front, answer to all names of what they replace."""
        replaced: dict[Node, None] = {}
        pending = list(self._former_operands[node])
        while pending:
            earlier = pending.pop().producer
            if earlier and earlier in dropped and earlier not in replaced:
                replaced[earlier] = None
                pending += earlier.operands
        names = [name for earlier in replaced for name in (*earlier.sources, earlier.name)]
        node.sources = list(dict.fromkeys([*node.sources, *names]))
        for new in self._inserted.get(node, ()):
            new.sources = list(dict.fromkeys([*node.sources, node.name]))
