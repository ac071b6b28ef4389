"""What another Python's runtime made of the file."""

from dataclasses import dataclass

from quantkit.execution import RuntimeFailure
from quantkit.execution.guest.program import Guest
from quantkit.exporter.releases.support import unfit_releases
from quantkit.fidelity import Fidelity
from quantkit.ir import Model
from quantkit.ir.names import joined_names

# Runtimes round sums differently. Past this, and below a figure that nobody needs, one is wrong.
_TOLERATED_DB, _AMPLE_DB = 3.0, 60.0


@dataclass(frozen=True)
class GuestRun:
    guest: Guest
    # The lowest of any part, there and on our own runtime.
    sqnr_db: float | None
    own_sqnr_db: float | None

    @property
    def falls_short(self) -> bool:
        if self.sqnr_db is None or self.own_sqnr_db is None:
            return False
        return self.sqnr_db < min(self.own_sqnr_db - _TOLERATED_DB, _AMPLE_DB)


def lowest_sqnr_db(parts: list[Fidelity]) -> float | None:
    return min((part.sqnr_db for part in parts if part.sqnr_db is not None), default=None)


def known_cause(guest: Guest, file: Model) -> str:
    """What the table of releases has against the file there, and the cure. It may have nothing."""
    if not guest.release or not (found := unfit_releases(file).get(guest.release)):
        return "quantkit knows of no cause. Try another recipe."
    node, reason = found
    name = joined_names(node.name)[0]
    return f"At {node.op} {name!r}, {reason}. Add --oldest-runtime {guest.release.name}."


def guest_failure(error: Exception, guest: Guest, file: Model) -> RuntimeFailure:
    text = str(error) if isinstance(error, RuntimeFailure) else f"On {guest}: {error}"
    return RuntimeFailure(f"{text.rstrip('.')}. {known_cause(guest, file)}")
