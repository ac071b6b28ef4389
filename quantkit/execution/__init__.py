"""Everything that runs a model: whole, as a `Program`, or in pieces, with `stepping`."""

from quantkit.execution.failure import RuntimeFailure
from quantkit.execution.program import Program, scratch_file
from quantkit.execution.runtimes import LITERT, MICRO, Runtime

__all__ = ["LITERT", "MICRO", "Program", "Runtime", "RuntimeFailure", "scratch_file"]
