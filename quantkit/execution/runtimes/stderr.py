"""Catch what native code prints, which never passes through sys.stderr."""

import os
import tempfile
from collections.abc import Callable

from quantkit.files import needing_room


def captured_stderr(action: Callable[[], object]) -> str:
    """Run `action`, and return what the process wrote to its standard error meanwhile."""
    with needing_room():
        capture = tempfile.TemporaryFile()  # noqa: SIM115
    with capture:
        original = os.dup(2)
        try:
            os.dup2(capture.fileno(), 2)
            action()
        finally:
            os.dup2(original, 2)
            os.close(original)
        capture.seek(0)
        return capture.read().decode(errors="replace")
