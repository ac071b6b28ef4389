"""Run .tflite files on the real runtimes."""

from quantkit.runtime.failure import RuntimeFailure
from quantkit.runtime.isolated import Isolated
from quantkit.runtime.stream import run_stream

__all__ = ["Isolated", "RuntimeFailure", "run_stream"]
