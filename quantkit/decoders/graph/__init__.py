"""Write a decoder as a model with the signatures that LiteRT-LM expects."""

from quantkit.decoders.graph.signatures import build_model

__all__ = ["build_model"]
