"""How close one part of an output is to the float model's, and what to call that."""

from dataclasses import dataclass
from enum import IntEnum

from quantkit.fidelity.decibels import LIMIT_DB
from quantkit.fidelity.parts import Kind

# Below this, a result always comes with a warning.
WARNING_DB = 10.0


class Grade(IntEnum):
    """From worst to best."""

    RUINED = 0
    POOR = 1
    FAIR = 2
    GOOD = 3

    def __str__(self) -> str:
        return self.name.lower()


@dataclass(frozen=True)
class Fidelity:
    """`agreement` is the share of equal top-1 classes, or of equal indices. `kl` is in nats."""

    signature: str
    label: str
    kind: Kind
    # None for indices, and where the float model gave only zeros.
    sqnr_db: float | None
    agreement: float | None = None
    kl: float | None = None

    @property
    def measured(self) -> bool:
        return self.sqnr_db is not None or self.agreement is not None

    @property
    def grade(self) -> Grade:
        sqnr = LIMIT_DB if self.sqnr_db is None else self.sqnr_db
        if self.agreement is None:
            return Grade(sum(sqnr >= bar for bar in (WARNING_DB, 15, 20)))
        if self.kl is None:
            return Grade(sum(self.agreement >= bar for bar in (0.5, 0.8, 0.95)))
        # Near-ties flip the top class under any noise, so disagreement counts only beside KL.
        if sqnr < 3 or (sqnr < WARNING_DB and self.agreement < 0.75):
            return Grade.RUINED
        if self.agreement < 0.6 and self.kl > 0.5:
            return Grade.RUINED
        if sqnr < WARNING_DB or (self.agreement < 0.8 and self.kl > 0.25):
            return Grade.POOR
        agrees = (self.agreement >= 0.9, self.kl < 0.02)
        good = any(agrees) if sqnr >= 20 else sqnr >= 15 and all(agrees)
        return Grade.GOOD if good else Grade.FAIR

    def badness(self) -> tuple[int, float]:
        """Sorts the worst first."""
        return self.grade, LIMIT_DB if self.sqnr_db is None else self.sqnr_db
