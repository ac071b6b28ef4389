"""The errors of a runtime that fails."""

from quantkit.errors import QuantkitError
from quantkit.escaping import printable


class RuntimeFailure(QuantkitError):
    """A runtime refused a file, failed while running it, or crashed."""


class HostFailure(RuntimeFailure):
    """The worker was killed or stalled, which says nothing about the file that it had."""


def one_line(text: str) -> str:
    """A runtime's messages quote names from the model, which must not steer a terminal."""
    return printable(" ".join(text.split()))
