"""From tallies of groups of samples to figures, each with an interval."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import attrgetter

import numpy as np

from quantkit.fidelity.classes import kl_divergence
from quantkit.fidelity.decibels import decibels
from quantkit.fidelity.grades import WARNING_DB, Fidelity
from quantkit.fidelity.parts import Part
from quantkit.fidelity.tally import PartTally, Tally
from quantkit.ir import Array
from quantkit.numerics import Interval

_GROUPS = 16
# Fewer samples than this give no interval, and so no good grade.
FEWEST_SAMPLES = 8
# The 97.5% points of the normal distribution, and of Student's t for 2 to `_GROUPS` groups. SciPy
# has them, and takes longer to import than a small model takes to quantize.
_Z = 1.96
_T = (12.71, 4.3, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.2, 2.18, 2.16, 2.14, 2.13)

_Figure = Callable[[PartTally], float | None]


class GroupedTally:
    """Deals `count` calls out to the groups that `estimate` takes."""

    def __init__(self, parts: Mapping[str, Sequence[Part]], count: int, stream: bool) -> None:
        self._groups = [Tally(parts, kl_divergence, by_column=True) for _ in range(_GROUPS)]
        # Neighbouring steps of a stream are alike, so they stay in one group.
        self._together = max(1, count // (_GROUPS * len(parts))) if stream else 1
        self.calls = Counter[str]()

    def add(self, key: str, expected: Mapping[str, Array], actual: Mapping[str, Array]) -> None:
        self._groups[self.calls[key] // self._together % _GROUPS].add(key, expected, actual)
        self.calls[key] += 1

    def by_part(self) -> list[tuple[PartTally, ...]]:
        return list(zip(*(group.parts for group in self._groups), strict=True))


def estimate(groups: Sequence[PartTally], fitted: PartTally | None = None) -> Fidelity:
    """The groups are of one part, on independent samples, with `kl_divergence` as class error.

    `fitted` samples flatter a file, so they count only where they lower its SQNR. That shows that
    the others, being few, have missed a rare large error.
    """
    total = reduce(PartTally.merged, groups)
    used = [group for group in groups if group.signal or group.noise or group.decisions]
    others = ([*used[:at], *used[at + 1 :]] for at in range(len(used)))
    rests = [reduce(PartTally.merged, rest) for rest in others if len(used) >= FEWEST_SAMPLES]

    sqnr, interval = sqnr_db(total), _db_interval(_jackknife(_noise_ratio, total, rests))
    pooled = sqnr_db(total.merged(fitted)) if fitted else None
    if sqnr is not None and pooled is not None and pooled < sqnr:
        interval = interval and (interval[0] - sqnr + pooled, interval[1] - sqnr + pooled)
        sqnr = pooled

    agreement, kl = _agreement(total), _kl(total)
    ratios = total.judged_columns.ratios(total.part.bounded) if total.judged_columns else {}
    return Fidelity(
        total.signature,
        total.part.label,
        total.part.kind,
        sqnr,
        agreement,
        kl,
        _db(total.column_ratio),
        [column for column, ratio in ratios.items() if decibels(1, ratio) < WARNING_DB],
        sqnr_interval_db=interval,
        agreement_interval=_wilson(total) if rests and agreement is not None else None,
        kl_interval=_jackknife(_kl, total, rests),
        columns_interval_db=_db_interval(_jackknife(attrgetter("column_ratio"), total, rests)),
    )


def sqnr_db(tally: PartTally) -> float | None:
    return decibels(tally.signal, tally.noise) if tally.signal else None


def _noise_ratio(tally: PartTally) -> float | None:
    return tally.ratio if tally.signal else None


def _db(ratio: float | None) -> float | None:
    return None if ratio is None else decibels(1, ratio)


def _db_interval(ratios: Interval | None) -> Interval | None:
    return ratios and (decibels(1, ratios[1]), decibels(1, ratios[0]))


def _agreement(tally: PartTally) -> float | None:
    kind = tally.part.kind
    decided = tally.decisions and kind != "values" and (tally.signal or kind == "indices")
    return tally.agreed / tally.decisions if decided else None


def _kl(tally: PartTally) -> float | None:
    scored = _agreement(tally) is not None and tally.part.kind != "indices"
    return tally.class_noise / tally.decisions if scored else None


def _jackknife(figure: _Figure, total: PartTally, rests: list[PartTally]) -> Interval | None:
    """For an amount of error, from how it moves as each group is left out.

    The low end is as many times below the figure as the high end is above, so it stays positive.
    """
    centre, values = figure(total), [x for x in map(figure, rests) if x is not None]
    if centre is None or len(values) < 2:
        return None
    error = math.sqrt((len(values) - 1) * np.var(values))
    high = centre + _T[len(values) - 2] * error
    return centre**2 / high if high else 0.0, high


def _wilson(tally: PartTally) -> Interval:
    """For a share, which is in doubt also when every sample agrees."""
    count, missed = tally.decisions, tally.decisions - tally.agreed
    reach = _Z * math.sqrt(tally.agreed * missed / count + _Z**2 / 4)
    low, high = ((tally.agreed + _Z**2 / 2 + end) / (count + _Z**2) for end in (-reach, reach))
    return max(low, 0.0), min(high, 1.0)
