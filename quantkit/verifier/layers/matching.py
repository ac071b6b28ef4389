"""Find the tensor of a quantized file that stands for each tensor of the float model.

Tools keep most names but not all, and add conversions. So inputs and outputs pair by signature,
other tensors by name, and the rest by their place in the graph next to those.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from quantkit.ir import Model, Node, Tensor
from quantkit.ir.names import joined_names
from quantkit.ir.tensor import same_shape
from quantkit.passes import FUSIONS, fuse

_CONVERSIONS = frozenset({"QUANTIZE", "DEQUANTIZE"})
# The pairs of ops that a tool may write one for the other.
_ALIKE = ({"GATHER", "EMBEDDING_LOOKUP"}, {"CONV_2D", "FULLY_CONNECTED"})


def match_tensors(float_model: Model, quantized: Model) -> dict[Tensor, Tensor]:
    """For computed tensors, the one that the op wrote; for inputs, the one that ops read."""
    matcher = _Matcher(float_model)
    for signature in float_model.signatures:
        other = quantized.signature(signature.key)
        for ours, theirs in (
            (signature.input_tensors(), other.input_tensors()),
            (signature.output_tensors(), other.output_tensors()),
        ):
            for name, tensor in ours.items():
                matcher.pair(tensor, theirs[name])
    matcher.by_name(quantized)
    matcher.by_structure()
    return {ours: _as_read(theirs) for ours, theirs in matcher.pairs.items()}


def nearest_form(float_model: Model, quantized: Model) -> Model:
    """The float model, with its ops fused if the file's maker seems to have fused them."""
    fused = float_model.copy()
    if not fuse(fused, FUSIONS):
        return float_model

    def misfits(model: Model) -> int:
        matched = match_tensors(model, quantized)
        twins = ((n, matched.get(t)) for n in model.nodes() for t in n.outputs if t.is_float)
        return sum(not (twin and _same_work(node, twin.producer)) for node, twin in twins)

    return min(float_model, fused, key=misfits)


def origin(tensor: Tensor) -> Tensor:
    """The tensor before any conversions."""
    while tensor.producer and tensor.producer.op in _CONVERSIONS:
        tensor = tensor.producer.input(0)
    return tensor


def activations(node: Node) -> list[Tensor]:
    return [t for t in map(origin, node.operands) if t.data is None]


def constants(node: Node) -> list[Tensor]:
    return [t for t in map(origin, node.operands) if t.data is not None]


def _readers(tensor: Tensor) -> Iterator[Node]:
    """Seen through conversions."""
    for node in tensor.readers:
        yield from _readers(node.outputs[0]) if node.op in _CONVERSIONS else [node]


def _as_read(tensor: Tensor) -> Tensor:
    """An input as ops read it."""
    quantized = [node.outputs[0] for node in tensor.readers if node.op == "QUANTIZE"]
    return quantized[-1] if quantized and not tensor.producer else tensor


class _Matcher:
    def __init__(self, float_model: Model) -> None:
        self.nodes = [node for node in float_model.nodes() if node.op not in _CONVERSIONS]
        self.pairs: dict[Tensor, Tensor] = {}
        self.taken: set[Tensor] = set()
        self.joined: set[Node] = set()

    def pair(self, ours: Tensor, theirs: Tensor) -> None:
        theirs = origin(theirs)
        free = ours not in self.pairs and theirs not in self.taken
        if free and ours.data is None and theirs.data is None and same_shape(ours, theirs):
            self.pairs[ours] = theirs
            self.taken.add(theirs)

    def by_name(self, quantized: Model) -> None:
        """A converter numbers repeated names as it goes, so the op must agree too."""
        named = defaultdict(list)
        for tensor in (tensor for node in quantized.nodes() for tensor in node.outputs):
            named[tensor.name].append(origin(tensor))
        for node in self.nodes:
            for tensor in node.outputs:
                found = named[tensor.name]
                if len(found) == 1 and _same_work(node, found[0].producer):
                    self.pair(tensor, found[0])

    def by_structure(self) -> None:
        """Going back from a pair is never in doubt, so that comes before each step forward."""
        count = None
        while count != len(self.pairs):
            count = len(self.pairs)
            for node in reversed(self.nodes):
                self.back_from(node)
            for node in self.nodes:
                self.forward_to(node)

    def back_from(self, node: Node) -> None:
        paired = (self.pairs[t] for t in node.outputs if t in self.pairs)
        other = next((tensor.producer for tensor in paired), None)
        if node in self.joined or other is None or not _same_work(node, other):
            return
        self.joined.add(node)
        for ours, theirs in self.neighbours(node, other):
            a, b = ours.producer, theirs.producer
            if _same_work(a, b) if a else b is None:
                self.pair(ours, theirs)

    def neighbours(self, node: Node, other: Node) -> Iterator[tuple[Tensor, Tensor]]:
        sides: list[tuple[Sequence[Tensor], Sequence[Tensor]]] = [
            (activations(node), activations(other))
        ]
        sides.append((node.outputs, other.outputs))
        for a, b in zip(node.subgraphs, other.subgraphs, strict=False):
            sides += [(a.inputs, b.inputs), (a.outputs, list(map(origin, b.outputs)))]
        for ours, theirs in sides:
            if len(ours) == len(theirs):
                yield from zip(ours, theirs, strict=True)

    def forward_to(self, node: Node) -> None:
        inputs = [self.pairs.get(tensor) for tensor in activations(node)]
        if not node.outputs or node.outputs[0] in self.pairs or not inputs or inputs[0] is None:
            return
        candidates = [
            other
            for other in _readers(inputs[0])
            if _same_work(node, other)
            and activations(other) == inputs
            and other.outputs[0] not in self.taken
            and same_shape(node.outputs[0], other.outputs[0])
        ]
        names = _name_parts([*node.outputs, *constants(node)])
        if candidates:
            # Among equals, `max` keeps the first, and tools keep the order of ops.
            best = max(
                candidates,
                key=lambda n: len(names & _name_parts([*n.outputs, *constants(n)])),
            )
            self.pair(node.outputs[0], best.outputs[0])


def _name_parts(tensors: Iterable[Tensor]) -> set[str]:
    return {part for tensor in tensors for part in joined_names(tensor.name)}


def _same_work(a: Node | None, b: Node | None) -> bool:
    if a is None or b is None:
        return False
    return a.op == b.op or {a.op, b.op} in _ALIKE
