"""The error that users see."""

from collections.abc import Collection
from typing import Any


class QuantkitError(Exception):
    """A problem the user can fix. The message names the file, op or tensor and what to try."""

    # The `Report` on a result that fell short of `require`. None for any other error.
    report: Any = None


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise QuantkitError(f"There is no {option} {value!r}. Use {', '.join(choices)}.")
