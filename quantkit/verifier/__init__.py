"""Measure a quantized model against the float one."""

from quantkit.verifier.layers.analysis import Analysis, analyze_layers
from quantkit.verifier.layers.blame import LayerError
from quantkit.verifier.verification import Verification, verify

__all__ = ["Analysis", "LayerError", "Verification", "analyze_layers", "verify"]
