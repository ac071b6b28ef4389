"""From a float decoder to a model with small weights: rotate, round, and share out the bytes."""

from quantkit.decoders.compression.pipeline import Compressed, StoredLayer, compress

__all__ = ["Compressed", "StoredLayer", "compress"]
