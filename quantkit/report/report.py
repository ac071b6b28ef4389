"""The report that users get."""

import html
from collections.abc import Callable, Sequence
from typing import Any

from quantkit.plan import Plan
from quantkit.report.advice import Invocation, NextStep
from quantkit.report.document import document
from quantkit.report.findings import Findings
from quantkit.report.layers import LayerRow
from quantkit.report.page import page
from quantkit.report.terminal import summary
from quantkit.targets.compiler import Compiled
from quantkit.verifier import Verification
from quantkit.working.request import Request


class Report:
    """Size, latency and fidelity before and after. Layers are analyzed when first asked for."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    @property
    def verdict(self) -> str:
        """One of "good", "fair", "poor", "ruined" and "not measured"."""
        return self._findings.verdict

    @property
    def size(self) -> int:
        return self._findings.verification.size

    @property
    def float_size(self) -> int:
        return self._findings.verification.float_size

    @property
    def sqnr_db(self) -> float | None:
        """The lowest among the parts of the outputs; None if it was not measured."""
        return min((p.sqnr_db for p in self._findings.parts if p.sqnr_db is not None), default=None)

    @property
    def warnings(self) -> list[str]:
        return self._findings.warnings()

    @property
    def notes(self) -> list[str]:
        return self._findings.notes()

    @property
    def layers(self) -> list[LayerRow]:
        return self._findings.rows(analyzed=True)

    @property
    def worst_layers(self) -> list[LayerRow]:
        """The few layers that cause most of the error in the outputs, worst first."""
        return self._findings.worst_layers(analyzed=True)

    @property
    def next_step(self) -> NextStep:
        return self._findings.next_step(analyzed=True)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON. Layers have errors if fidelity is poor, or in a comparison."""
        return document(self._findings, self._findings.needs_analysis)

    def to_text(self) -> str:
        return summary(self._findings)

    def to_html(self) -> str:
        """One page that needs no other file and no network."""
        return page(self._findings)

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        # In a sandboxed frame, the page and the notebook cannot touch each other.
        return (
            f'<iframe sandbox="allow-scripts" title="quantkit report" allow="clipboard-write" '
            f'style="width:100%;height:900px;border:0" srcdoc="{html.escape(self.to_html())}">'
            "</iframe>"
        )


def build_report(
    verification: Verification,
    *,
    plan: Plan | None = None,
    request: Request | None = None,
    npu: Compiled | None = None,
    source: str | None = None,
    data: str | None = None,
    options: Sequence[str] = (),
    check_source: Callable[[], None] = lambda: None,
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
) -> Report:
    """With no plan, for a file from any tool. `source`, `data` and `options` go into commands."""
    how = Invocation(request, source, data, options, check_source)
    findings = Findings(verification, plan, how, npu, notes, warnings)
    if findings.needs_analysis:
        findings.rows(analyzed=True)
    return Report(findings)
