"""Write a decoder as a model with the signatures that LiteRT-LM expects."""

from quantkit.decoders.graph.signatures import build_model, prefill_length

__all__ = ["build_model", "prefill_length"]
