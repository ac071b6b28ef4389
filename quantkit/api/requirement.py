"""Hold a result to the verdict that was required."""

from typing import Any

from quantkit.api.option_values import REQUIREMENTS
from quantkit.errors import QuantkitError
from quantkit.report import Report


class UnmetRequirement(QuantkitError):
    report: Report

    def __reduce__(self) -> tuple[Any, ...]:
        # A report holds open files, and the message must still reach another process.
        return QuantkitError, self.args


def check_requirement(report: Report, required: str | None) -> None:
    if required and report.verdict not in REQUIREMENTS[: REQUIREMENTS.index(required) + 1]:
        error = UnmetRequirement(
            f"The verdict is {report.verdict}, and --require asks for {required}, so no model is "
            "written. The report says what to try."
        )
        error.report = report
        raise error
