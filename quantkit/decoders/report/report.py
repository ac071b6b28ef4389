"""The report that users get for a decoder."""

from typing import Any

from quantkit.decoders.report.document import document
from quantkit.decoders.report.findings import DecoderFindings
from quantkit.decoders.report.page import page
from quantkit.decoders.report.terminal import summary
from quantkit.report import Report
from quantkit.report.advice import NextStep
from quantkit.report.layers import LayerRow


class DecoderReport(Report):
    """Its layers have an estimated `harm`, and no `error`."""

    def __init__(self, findings: DecoderFindings) -> None:
        self._findings = findings

    @property
    def verdict(self) -> str:
        return self._findings.verdict

    @property
    def size(self) -> int:
        return self._findings.size

    @property
    def float_size(self) -> int:
        return self._findings.float_size

    @property
    def sqnr_db(self) -> float | None:
        return self._findings.scores.fidelity.sqnr_db

    @property
    def warnings(self) -> list[str]:
        return self._findings.warnings()

    @property
    def notes(self) -> list[str]:
        return self._findings.notes()

    @property
    def layers(self) -> list[LayerRow]:
        return self._findings.rows

    @property
    def worst_layers(self) -> list[LayerRow]:
        return self._findings.worst_layers

    @property
    def next_step(self) -> NextStep:
        return self._findings.next_step

    def to_dict(self) -> dict[str, Any]:
        return document(self._findings)

    def to_text(self) -> str:
        return summary(self._findings)

    def to_html(self) -> str:
        return page(self._findings)
