"""Give each tensor its planned encoding, and convert wherever a reader wants another."""

from collections.abc import Hashable
from dataclasses import replace

from quantkit.exporter import Exported, export
from quantkit.ir import Graph, Model, Names, Node, Quantization, Tensor, check
from quantkit.ir.pins import is_part_of_pin
from quantkit.plan import Encoding, Plan
from quantkit.rewriter.decoding import add_decode_ops
from quantkit.rewriter.patches import DenseWriter

_FLOAT = Encoding("float32")


def rewrite(plan: Plan) -> Model:
    """The quantized model. The plan's own model is left as it is."""
    model = plan.model.copy()
    names = Names.of(model)
    for original, graph in zip(plan.model.graphs, model.graphs, strict=True):
        _GraphRewriter(plan, original, graph, names).run()
    check(model, after="rewriting")
    return model


def exported(plan: Plan) -> Exported:
    """As it would be delivered, with its constants inline."""
    return export(add_decode_ops(rewrite(plan)))


class _GraphRewriter:
    def __init__(self, plan: Plan, original: Graph, graph: Graph, names: Names) -> None:
        self.plan, self.original, self.graph, self.names = plan, original, graph, names
        self.nodes: list[Node] = []
        self.versions: dict[Hashable, Tensor] = {}
        # The constants whose own name is taken: by a reader in float, or by their first encoding.
        self.named: set[Tensor] = set()
        # The results of a pin's ops, which convert nothing now, and the tensors that they equal.
        self.same: dict[Tensor, Tensor] = {}
        self.dense = DenseWriter(names)

    def run(self) -> None:
        for planned, tensor in zip(self.original.tensors(), self.graph.tensors(), strict=True):
            if encoding := self.plan.written.get(planned):
                tensor.dtype, tensor.quantization = encoding.dtype, encoding.quantization
            if any(use not in self.plan.read for use in planned.uses):
                self.named.add(tensor)
        for user, node in zip(self.original.nodes, self.graph.nodes, strict=True):
            node.inputs = [t and self.operand(t, user, i) for i, t in enumerate(node.inputs)]
            if node.op == "CAST":
                _retype_cast(node)
            if user in self.plan.as_dense:
                self.nodes += self.dense.rewrite(node)
            if is_part_of_pin(user):
                self.same[node.outputs[0]] = node.input(0)
            else:
                self.nodes.append(node)
        outputs = [self.operand(t, self.original, i) for i, t in enumerate(self.graph.outputs)]
        for before, after in dict(zip(self.graph.outputs, outputs, strict=True)).items():
            if before is not after and before not in self.graph.inputs:
                # Apps that use no signature find an output by its name.
                before.name, after.name = (
                    self.names.fresh(f"{before.name}:{before.dtype}"),
                    before.name,
                )
        self.graph.nodes, self.graph.outputs = self.nodes, outputs

    def operand(self, tensor: Tensor, user: Node | Graph, index: int) -> Tensor:
        tensor, encoding = self.same.get(tensor, tensor), self.plan.read.get((user, index))
        if encoding is None and tensor.quantization is None:
            return tensor
        if tensor.data is not None and encoding is not None:
            stored = self.constant(tensor, encoding)
            dequantized = (user, index) in self.plan.dequantized
            return self.converted(stored, _FLOAT) if dequantized else stored
        return self.converted(tensor, encoding or _FLOAT)

    def constant(self, tensor: Tensor, encoding: Encoding) -> Tensor:
        assert encoding.values is not None
        key = (tensor, encoding)
        if key not in self.versions:
            name = self.names.fresh(tensor.name) if tensor in self.named else tensor.name
            self.named.add(tensor)
            self.versions[key] = Tensor(
                name, encoding.dtype, tensor.shape, encoding.values, encoding.quantization
            )
            self.versions[key].index_bits = encoding.index_bits
        return self.versions[key]

    def converted(self, tensor: Tensor, wanted: Encoding) -> Tensor:
        form = _form(wanted.dtype, wanted.quantization)
        if form == _form(tensor.dtype, tensor.quantization):
            return tensor
        types = tensor.dtype, wanted.dtype
        if "uint8" in types and "int8" not in types and wanted.dtype != "float32":
            # Every runtime converts uint8 to and from int8, and not all do more.
            unsigned = wanted.quantization if wanted.dtype == "uint8" else tensor.quantization
            assert unsigned is not None
            signed = replace(unsigned, zero_point=unsigned.zero_point - 128)
            tensor = self.converted(tensor, Encoding("int8", signed))
        if (tensor, form) not in self.versions:
            result = self.versions[tensor, form] = replace(
                tensor,
                name=self.names.fresh(f"{tensor.name}:{wanted.dtype}"),
                dtype=wanted.dtype,
                quantization=wanted.quantization,
                data=None,
                is_variable=False,
            )
            op = "DEQUANTIZE" if wanted.dtype == "float32" else "QUANTIZE"
            self.nodes.append(Node(op, [tensor], [result]))
        return self.versions[tensor, form]


def _retype_cast(node: Node) -> None:
    """Its options may name the types that it had. Between two quantized tensors it rescales."""
    quantized = [tensor.quantization is not None for tensor in node.tensors]
    if any(quantized):
        node.op, node.options, node.carried = "QUANTIZE" if all(quantized) else "CAST", {}, {}


def _form(dtype: str, quantization: Quantization | None) -> Hashable:
    return dtype, quantization and quantization.key()
