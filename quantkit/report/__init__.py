"""Show what quantizing did: in the terminal, as JSON and as a page."""

from quantkit.report.report import Report, build_report

__all__ = ["Report", "build_report"]
