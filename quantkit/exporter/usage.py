"""What a node asks of its kernel. The tables of op versions and of faults are written in this."""

from quantkit.ir import Node, Tensor

_ABSENT = Tensor("", "none", ())


class Usage:
    """Questions about a node, which have an answer even where operands are missing."""

    def __init__(self, node: Node) -> None:
        self.node, self.option = node, node.options.get
        self.output = node.outputs[0] if node.outputs else _ABSENT
        self.rank = max((len(tensor.shape or ()) for tensor in node.operands), default=0)

    def __getitem__(self, index: int) -> Tensor:
        return self.node.optional_input(index) or _ABSENT

    def hybrid(self, weight: int = 1) -> bool:
        return self[0].is_float and self[weight].dtype in ("int8", "int4")

    def asymmetric(self, weight: int = 1) -> bool:
        return self.hybrid(weight) and bool(self.option("asymmetric_quantize_inputs"))

    def plain_int16(self) -> bool:
        return self[0].dtype == "int16" and self[0].quantization is None

    def names_bias_type(self) -> bool:
        return self.output.dtype == "int16" and bool(self.option("quantized_bias_type"))

    def broadcasts_past_4d(self) -> bool:
        return self.rank > 4 and self[0].shape != self[1].shape

    def grouped(self) -> bool:
        channels = [(self[index].shape or (-1,))[-1] for index in (0, 1)]
        return channels[0] > 0 and channels[0] != channels[1]

    def dilated(self) -> bool:
        return any(self.option(f"dilation_{axis}_factor", 1) != 1 for axis in "hw")

    def amplifies(self) -> bool:
        a, b, out = (tensor.quantization for tensor in (self[0], self[1], self.output))
        return bool(a and b and out and a.scale.max() * b.scale.max() >= out.scale.max())


def scale_count(tensor: Tensor) -> int:
    return tensor.quantization.scale.size if tensor.quantization else 0
