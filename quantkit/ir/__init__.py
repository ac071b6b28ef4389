"""The in-memory model. It speaks TFLite's op vocabulary, with references in place of indices."""

from quantkit.ir.builder import GraphBuilder
from quantkit.ir.check import check, check_wiring
from quantkit.ir.graph import Graph, Node, Use, tensor_at
from quantkit.ir.model import Model, Signature
from quantkit.ir.names import Names, make_names_unique
from quantkit.ir.tensor import Array, Quantization, Tensor

__all__ = [
    "Array",
    "Graph",
    "GraphBuilder",
    "Model",
    "Names",
    "Node",
    "Quantization",
    "Signature",
    "Tensor",
    "Use",
    "check",
    "check_wiring",
    "make_names_unique",
    "tensor_at",
]
