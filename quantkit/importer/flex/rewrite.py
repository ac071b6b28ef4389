"""Go through a model's graphs, and put each translation in the place of its op."""

from contextlib import suppress

from quantkit.execution import RuntimeFailure
from quantkit.importer.flex.table import TRANSLATORS, Complex, FlexCall
from quantkit.importer.refusals import LackingOp, tensorflow_ops_error
from quantkit.importer.values.layout import arrange
from quantkit.importer.values.scope import Scope, Translation, current, vector
from quantkit.importer.values.value import Unsupported, Value
from quantkit.ir import Graph, Model, Names, Node, Signature, Tensor
from quantkit.ir.pins import is_part_of_pin
from quantkit.passes import propagate_shapes

_LEAVES_GRAPH = "its complex result is returned; return tf.math.real and tf.math.imag of it"


def needs_translation(node: Node) -> bool:
    """A Flex op, simulated quantization, or an FFT whose length is no power of two."""
    if node.op == "FAKE_QUANT" or (node.op == "DEQUANTIZE" and is_part_of_pin(node)):
        return True
    lengths = node.optional_input(1) if node.op == "RFFT2D" else None
    if lengths and lengths.data is not None and lengths.dtype == "int32":
        return bool((lengths.data & (lengths.data - 1)).any())
    return node.tensorflow_op is not None


def translate_flex_ops(model: Model, source: object) -> None:
    """Results keep their names. One error lists all the ops that cannot be written."""
    shared = Translation(Names.of(model), constant_pins=model.constant_pins)
    lacking = [op for graph in model.graphs for op in _GraphRewrite(graph, shared).run()]
    if lacking:
        raise tensorflow_ops_error(source, lacking)
    model.notes += shared.notes


class _GraphRewrite:
    def __init__(self, graph: Graph, shared: Translation) -> None:
        self.graph, self.scope = graph, Scope.extending(graph, shared)
        self.split: dict[Tensor, Complex] = {}
        self.kept_names = set(graph.tensors())

    def run(self) -> list[LackingOp]:
        nodes, lacking = list(self.graph.nodes), []
        self.graph.nodes = []
        replaced: dict[Tensor, Tensor] = {}
        with self.scope.entered():
            for node in nodes:
                node.inputs = [t and replaced.get(t, t) for t in node.inputs]
                call = FlexCall(node, self.split)
                try:
                    if needs_translation(node) or any(t in self.split for t in node.operands):
                        self.find_sizes(node)
                        replaced |= self.translate(call)
                        continue
                except Unsupported as error:
                    lacking.append(LackingOp(call.op, node.name, str(error)))
                self.graph.append(node)
        self.graph.outputs = [replaced.get(t, t) for t in self.graph.outputs]
        return lacking

    def find_sizes(self, node: Node) -> None:
        """Sizes that --input-shape gave stop at the first Flex op. The graph so far can run."""
        if all(tensor.has_fixed_shape for tensor in self.graph.inputs) and not all(
            tensor.has_fixed_shape or tensor in self.split for tensor in node.operands
        ):
            with suppress(RuntimeFailure):
                propagate_shapes(Model([Signature("so far", self.graph, {}, {})]))

    def translate(self, call: FlexCall) -> dict[Tensor, Tensor]:
        """The tensors that stand for the op's real results."""
        if call.op not in TRANSLATORS:
            raise Unsupported("" if call.node.tensorflow_op else "it is given complex numbers")
        self.scope.shared.label = call.node.name
        replaced = {}
        try:
            found = TRANSLATORS[call.op](call)
            results = [found] if isinstance(found, Value | Complex) else found
            for tensor, result in zip(call.node.outputs, results, strict=True):
                if isinstance(result, Value):
                    replaced[tensor] = self.in_place_of(tensor, result)
                elif tensor.is_returned:
                    raise Unsupported(_LEAVES_GRAPH)
                else:
                    self.split[tensor] = result
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise Unsupported(f"its inputs and attributes do not fit together: {error}") from error
        return replaced

    def in_place_of(self, old: Tensor, result: Value) -> Tensor:
        new = current().local(arrange(result))
        if new.producer is None or new in self.kept_names:
            if not old.is_returned:
                return new
            # An output needs an op and a tensor of its own.
            copy = self.scope.tensor(old.name, new.dtype, result.shape)
            shape = current().local(vector(result.shape))
            self.graph.append(Node("RESHAPE", [new, shape], [copy]))
            new = copy
        new.name = old.name
        self.kept_names.add(new)
        return new
