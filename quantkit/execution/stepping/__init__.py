"""Run a model in pieces, to see every tensor inside its loops and arms.

The pieces run on LiteRT in the calling process, where their tensors are read without a copy.
"""

from quantkit.execution.stepping.probe import Probe

__all__ = ["Probe"]
