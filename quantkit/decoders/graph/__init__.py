"""Write a decoder as a model with the signatures that LiteRT-LM expects."""

from quantkit.decoders.graph.signatures import DECODE_KEY, build_model

__all__ = ["DECODE_KEY", "build_model"]
