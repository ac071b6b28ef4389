"""The error that users see."""


class QuantkitError(Exception):
    """A problem the user can fix. The message names the file, op or tensor and what to try."""
