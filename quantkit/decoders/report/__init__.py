"""Show what quantizing did to a decoder: in the terminal, as JSON and as a page."""

from quantkit.decoders.report.advice import DecoderInvocation
from quantkit.decoders.report.findings import DecoderFindings
from quantkit.decoders.report.report import DecoderReport

__all__ = ["DecoderFindings", "DecoderInvocation", "DecoderReport"]
