"""What a file can be made for. Each target is the `TARGET` of a module here."""

from importlib import import_module
from typing import TYPE_CHECKING

from quantkit.errors import check_choice

if TYPE_CHECKING:
    from quantkit.targets.target import Target

TARGET_NAMES = ("cpu", "gpu", "micro", "ethos-u")


def target_named(name: str) -> "Target":
    """Imported on demand, so that `quantkit --help` can list the names without numpy."""
    check_choice("target", name, TARGET_NAMES)
    target: Target = import_module(f"{__name__}.{name.replace('-', '_')}").TARGET
    return target
