"""Turn a plan into a quantized model."""

from quantkit.rewriter.apply import exported, rewrite
from quantkit.rewriter.decoding import add_decode_ops
from quantkit.rewriter.reset import add_reset_signature

__all__ = ["add_decode_ops", "add_reset_signature", "exported", "rewrite"]
