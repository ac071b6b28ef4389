"""The runtimes that a file can be made for."""

from quantkit.targets.cpu import CPU
from quantkit.targets.ethos_u import ETHOS_U
from quantkit.targets.micro import MICRO
from quantkit.targets.target import Target

TARGETS: dict[str, Target] = {target.name: target for target in (CPU, MICRO, ETHOS_U)}

__all__ = ["TARGETS", "Target"]
