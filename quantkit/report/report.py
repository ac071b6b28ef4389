"""The report that users get."""

import html
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from quantkit.plan import Plan
from quantkit.report.advice import NextStep
from quantkit.report.document import document
from quantkit.report.findings import Findings
from quantkit.report.invocation import Invocation
from quantkit.report.layers import LayerRow
from quantkit.report.page import page
from quantkit.report.terminal import summary
from quantkit.targets.compiler import Compiled
from quantkit.verifier import Verification


class Report(ABC):
    """Size, latency and fidelity before and after."""

    @property
    @abstractmethod
    def verdict(self) -> str:
        """One of "good", "fair", "poor", "ruined" and "not measured"."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    @abstractmethod
    def float_size(self) -> int: ...

    @property
    @abstractmethod
    def sqnr_db(self) -> float | None:
        """The lowest among the parts of the outputs; None if it was not measured."""

    @property
    @abstractmethod
    def warnings(self) -> list[str]: ...

    @property
    @abstractmethod
    def notes(self) -> list[str]: ...

    @property
    @abstractmethod
    def layers(self) -> list[LayerRow]: ...

    @property
    @abstractmethod
    def worst_layers(self) -> list[LayerRow]:
        """The few layers that cause most of the error in the outputs, worst first."""

    @property
    @abstractmethod
    def next_step(self) -> NextStep: ...

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON."""

    @abstractmethod
    def to_text(self) -> str: ...

    @abstractmethod
    def to_html(self) -> str:
        """One page that needs no other file and no network."""

    def __repr__(self) -> str:
        return self.to_text()

    def _repr_html_(self) -> str:
        # In a sandboxed frame, the page and the notebook cannot touch each other.
        return (
            f'<iframe sandbox="allow-scripts" title="quantkit report" allow="clipboard-write" '
            f'style="width:100%;height:900px;border:0" srcdoc="{html.escape(self.to_html())}">'
            "</iframe>"
        )


class GraphReport(Report):
    """On a model that was imported as a graph. Layers are analyzed when first asked for."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings

    @property
    def verdict(self) -> str:
        return self._findings.verdict

    @property
    def size(self) -> int:
        return self._findings.verification.size

    @property
    def float_size(self) -> int:
        return self._findings.verification.float_size

    @property
    def sqnr_db(self) -> float | None:
        return self._findings.sqnr_db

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
        return self._findings.worst_layers(analyzed=True)

    @property
    def next_step(self) -> NextStep:
        """Below "good", the first use tries a few suggestions, each in a quick run."""
        return self._findings.next_step(analyzed=True)

    def to_dict(self) -> dict[str, Any]:
        """Layers have errors if fidelity is poor, or in a comparison."""
        return document(self._findings, self._findings.needs_analysis)

    def to_text(self) -> str:
        return summary(self._findings)

    def to_html(self) -> str:
        return page(self._findings)


def arena_bytes(report: Report) -> int | None:
    """What the file that goes on the board needs."""
    assert isinstance(report, GraphReport)
    findings = report._findings
    return findings.npu.arena_bytes if findings.npu else findings.verification.arena_bytes


def build_report(
    verification: Verification,
    *,
    plan: Plan | None = None,
    npu: Compiled | None = None,
    notes: Sequence[str] = (),
    warnings: Sequence[str] = (),
    figures_only: bool = False,
    **invocation: Any,
) -> Report:
    """With no plan, for a file from any tool. Other keywords are the fields of `Invocation`.

    Unless only its figures are wanted, a poor result is analyzed now, while its samples are there.
    """
    findings = Findings(verification, plan, Invocation(**invocation), npu, notes, warnings)
    if findings.needs_analysis and not figures_only:
        findings.rows(analyzed=True)
    return GraphReport(findings)
