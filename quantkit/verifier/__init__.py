"""Measure a quantized model against the float one."""

from quantkit.verifier.analysis import Analysis, analyze_layers
from quantkit.verifier.layer_error import LayerError
from quantkit.verifier.verification import Verification, verify

__all__ = [
    "Analysis",
    "LayerError",
    "Verification",
    "analyze_layers",
    "verify",
]
