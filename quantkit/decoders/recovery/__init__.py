"""Read a decoder back from a float .tflite that has LiteRT-LM's signatures."""

from quantkit.decoders.recovery.recovering import recover_decoder
from quantkit.decoders.recovery.signatures import has_decoder_signatures

__all__ = ["has_decoder_signatures", "recover_decoder"]
