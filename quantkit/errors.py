"""The error that users see."""

import math
from collections.abc import Collection
from numbers import Real
from typing import Any


class QuantkitError(Exception):
    """A problem the user can fix. The message names the file, op or tensor and what to try."""

    # The `Report` on a result that fell short of `require`. None for any other error.
    report: Any = None


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise QuantkitError(f"There is no {option} {value!r}. Use {', '.join(choices)}.")


def check_number(option: str, value: object, least: float) -> None:
    if value is None:
        return
    if not isinstance(value, Real) or not math.isfinite(value) or value < least:
        bound = f" of at least {least}" if least > -math.inf else ""
        raise QuantkitError(f"{option} must be a finite number{bound}, not {value!r}.")
