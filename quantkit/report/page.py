"""The report as one HTML page. Its script draws everything from JSON, and sets names as text."""

import base64
import hashlib
import html
import json
from importlib.resources import files
from pathlib import PurePath
from string import Template
from typing import Any

from quantkit.escaping import printable
from quantkit.report import gpu, wording
from quantkit.report.document import document, plans_tried
from quantkit.report.explanation import clipped_share
from quantkit.report.findings import Findings
from quantkit.report.runtimes import runtime_sentences
from quantkit.report.terminal import summary

_SHARED_SCRIPTS = ("dom.js", "cards.js", "table.js")
_SCRIPTS = ("charts.js", "budget.js", "page.js")


def page(findings: Findings) -> str:
    data = document(findings, analyzed=True)
    data["trade_offs"] = plans_tried(findings)
    data["words"] = _words(findings)
    return drawn_by("\n".join(map(_asset, _SCRIPTS)), data, summary(findings))


def drawn_by(own_script: str, data: dict[str, Any], text: str) -> str:
    """A page of this data. `text` stands in for it where scripts do not run."""
    script = "\n".join([*map(_asset, _SHARED_SCRIPTS), own_script])
    return Template(_asset("page.html")).substitute(
        title=html.escape(printable(data["words"]["title"])),
        style=_asset("page.css"),
        summary=html.escape(text),
        # Without "<", no name can end the element that holds the data.
        data=json.dumps(_compact(data), separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _words(findings: Findings) -> dict[str, Any]:
    """What is worded here, so that the page and the terminal agree."""
    measured, part, analysis = findings.verification, findings.worst_part, findings.analysis
    times = measured.float_latency_ms, measured.latency_ms
    return {
        "title": PurePath(findings.how.source or "").name or "Quantized model",
        "headline": findings.headline,
        "basis": findings.basis,
        "analysis_basis": analysis and wording.counted(analysis.sample_count, "sample"),
        "size": wording.size_texts(measured.float_size, measured.size),
        "latency": [
            *map(wording.latency_text, times),
            wording.change_text(*times, "faster", "slower"),
        ],
        "gpu": None if measured.cpu_ops is None else gpu.share_text(measured.cpu_ops),
        "runtimes": "; ".join(runtime_sentences(measured)),
        # The top of the page already says what a warning about fidelity would.
        "warnings": findings.warnings(with_fidelity=part is None),
        "worst_part": part and [findings.part_name(part), *wording.figures(part)],
        "parts": [[findings.part_name(part), *wording.figures(part)] for part in findings.parts],
        "clipped": [
            clipped_share(values) if values and values.grid else None
            for values in (row.error and row.error.distribution for row in findings.rows(True))
        ],
    }


def _compact(value: Any, key: str = "") -> Any:
    """With no more digits than the page shows, but for the scales that an app copies."""
    if isinstance(value, dict):
        return {name: _compact(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_compact(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) and key != "scale" else value


def _asset(name: str) -> str:
    return (files(__package__) / name).read_text(encoding="utf-8")
