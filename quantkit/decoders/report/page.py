"""A decoder's report as one HTML page."""

from importlib.resources import files
from pathlib import Path

from quantkit.decoders.report.document import document
from quantkit.decoders.report.findings import DecoderFindings
from quantkit.decoders.report.terminal import model_text, size_texts, summary
from quantkit.report import wording
from quantkit.report.page import drawn_by


def page(findings: DecoderFindings) -> str:
    words = {
        "title": Path(findings.how.source).absolute().name,
        "headline": findings.headline,
        "model": model_text(findings),
        "basis": findings.basis,
        "figures": findings.figures,
        "size": size_texts(findings),
        "latency": wording.latency_text(findings.scores.decode_ms),
        "warnings": findings.warnings(with_fidelity=False),
    }
    script = (files(__package__) / "page.js").read_text(encoding="utf-8")
    return drawn_by(script, document(findings) | {"words": words}, summary(findings))
