"""Leave a message if this process dies inside LiteRT, where no exception can be raised."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_MESSAGE = (
    "quantkit was ended while LiteRT was calibrating the float model. Unless you ended it, LiteRT"
    " or a custom op library crashed, or memory ran out. Check that the float model runs by"
    " itself, or use --workers 1, which keeps LiteRT in a process of its own."
)
# The pipe closes with nothing in it only if the writer died. Ctrl-C is the writer's to handle.
_WATCHER = """
import _signal, sys
_signal.signal(_signal.SIGINT, _signal.SIG_IGN)
if not sys.stdin.buffer.read(1):
    print(sys.argv[1], file=sys.stderr)
"""


@contextmanager
def crash_notice() -> Iterator[None]:
    command = [sys.executable, "-I", "-S", "-c", _WATCHER, _MESSAGE]
    watcher = None
    # Where no process can be started, calibration goes on without the notice.
    with suppress(OSError):
        watcher = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    try:
        yield
    finally:
        if watcher:
            watcher.communicate(b"done")
