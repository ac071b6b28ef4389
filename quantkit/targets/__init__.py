"""The runtimes that a file can be made for."""

from quantkit.targets.cpu import CPU
from quantkit.targets.target import Target

TARGETS: dict[str, Target] = {target.name: target for target in (CPU,)}

__all__ = ["TARGETS", "Target"]
