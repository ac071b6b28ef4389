"""How close one part of an output is to the float model's, and what to call that."""

from dataclasses import dataclass, field
from enum import IntEnum

from quantkit.fidelity.decibels import LIMIT_DB
from quantkit.fidelity.parts import Kind
from quantkit.numerics import Interval

# Below this, a result always comes with a warning.
WARNING_DB = 10.0
_LOST_DB = 3.0
# From here on, values and indices are good.
GOOD_DB, GOOD_INDICES = 20.0, 0.95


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
    """`agreement` is the share of equal top-1 classes, or of equal indices. `kl` is in nats.

    An interval is (low, high), or None where the samples are too few to give one.
    """

    signature: str
    label: str
    kind: Kind
    # None for indices, and where the float model gave only zeros.
    sqnr_db: float | None
    agreement: float | None = None
    kl: float | None = None
    # Of the worst column with its mean taken out; None where no column varies.
    columns_db: float | None = None
    lost_columns: list[int] = field(default_factory=list)
    # On the samples that set the extremes of the ranges, and on their outputs that stand out.
    extremes_db: float | None = None
    standouts_db: float | None = None
    sqnr_interval_db: Interval | None = None
    agreement_interval: Interval | None = None
    kl_interval: Interval | None = None
    columns_interval_db: Interval | None = None

    @property
    def measured(self) -> bool:
        return self.sqnr_db is not None or self.agreement is not None

    @property
    def grade(self) -> Grade:
        """By the worse end of each interval, and no better than its columns and extremes allow."""
        sqnr = self.sqnr_interval_db[0] if self.sqnr_interval_db else self.sqnr_db
        agreement = self.agreement_interval[0] if self.agreement_interval else self.agreement
        kl = self.kl_interval[1] if self.kl_interval else self.kl
        by_worse_ends = min(_grade(sqnr, agreement, kl), _cap(self.least_columns_db))
        # Over few samples, a count and a single column have wide intervals, which show no harm.
        at_least = min(_grade(sqnr, self.agreement, kl), _cap(self.columns_db), Grade.FAIR)
        return min(max(by_worse_ends, at_least), _cap(self.standouts_db))

    @property
    def least_columns_db(self) -> float | None:
        return self.columns_interval_db[0] if self.columns_interval_db else self.columns_db

    @property
    def is_in_doubt(self) -> bool:
        """Whether it is graded lower than usable figures would be, for their intervals alone."""
        caps = (_cap(self.columns_db), _cap(self.standouts_db))
        by_figures = min(_grade(self.sqnr_db, self.agreement, self.kl), *caps)
        return by_figures > max(self.grade, Grade.POOR)

    def badness(self) -> tuple[int, float]:
        """Sorts the worst first."""
        return self.grade, LIMIT_DB if self.sqnr_db is None else self.sqnr_db


def _grade(sqnr: float | None, agreement: float | None, kl: float | None) -> Grade:
    sqnr = LIMIT_DB if sqnr is None else sqnr
    if agreement is None:
        return Grade(sum(sqnr >= bar for bar in (WARNING_DB, 15, GOOD_DB)))
    if kl is None:
        return Grade(sum(agreement >= bar for bar in (0.5, 0.8, GOOD_INDICES)))
    # Near-ties flip the top class under any noise, so disagreement counts only beside KL.
    if sqnr < 3 or (sqnr < WARNING_DB and agreement < 0.75) or (agreement < 0.6 and kl > 0.5):
        return Grade.RUINED
    if sqnr < WARNING_DB or (agreement < 0.8 and kl > 0.25):
        return Grade.POOR
    agrees = (agreement >= 0.9, kl < 0.02)
    good = any(agrees) if sqnr >= GOOD_DB else sqnr >= 15 and all(agrees)
    return Grade.GOOD if good else Grade.FAIR


def _cap(db: float | None) -> Grade:
    if db is None or db >= WARNING_DB:
        return Grade.GOOD
    return Grade.FAIR if db >= _LOST_DB else Grade.POOR
