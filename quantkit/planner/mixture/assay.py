"""Run a candidate on the tuning samples, and say whether its verdict is likely to be good."""

import logging
import math
from dataclasses import dataclass, replace

from quantkit.exporter import export
from quantkit.fidelity import LIMIT_DB, Fidelity, Grade
from quantkit.fidelity.grades import GOOD_DB, GOOD_INDICES, WARNING_DB
from quantkit.planner.proposal import Proposal
from quantkit.planner.search.trial import Trial
from quantkit.planner.speed import estimated_cost, precisions_of
from quantkit.rewriter import rewrite

log = logging.getLogger(__name__)

STAGE = "Choosing precisions"
# The tuning samples have had a part in the choices, so they flatter a candidate a little.
_SPARE_DB = 1.0


@dataclass(frozen=True)
class Assayed:
    proposal: Proposal
    size: int
    cost: float
    # Empty if it did not run.
    parts: list[Fidelity]

    @property
    def is_good(self) -> bool:
        return bool(self.parts) and all(map(_is_good, self.parts))

    @property
    def sqnr_db(self) -> float:
        """Of the worst part."""
        known = (LIMIT_DB if part.sqnr_db is None else part.sqnr_db for part in self.parts)
        return min(known, default=-LIMIT_DB)

    @property
    def noise(self) -> float:
        """Summed over the parts, with 1 for a part that is just good."""
        return sum(map(_noise, self.parts)) if self.parts else math.inf


def assay(trial: Trial, proposal: Proposal) -> Assayed:
    plan = proposal.built()
    found = Assayed(
        replace(proposal, plan=plan),
        export(rewrite(plan)).size,
        estimated_cost(proposal.builder.request.target, plan.model, precisions_of(plan)),
        trial.fidelity(plan),
    )
    log.debug("%d bytes and %.2f dB at a cost of %.3g", found.size, found.sqnr_db, found.cost)
    return found


def _is_good(part: Fidelity) -> bool:
    if part.kind == "indices":
        # A count over so few samples has too wide an interval to steer by.
        part = replace(part, agreement_interval=None)
    least = part.sqnr_interval_db[0] if part.sqnr_interval_db else part.sqnr_db
    return part.grade == Grade.GOOD and (least is None or least >= GOOD_DB + _SPARE_DB)


def _noise(part: Fidelity) -> float:
    bars = (part.sqnr_db, GOOD_DB), (part.columns_db, WARNING_DB)
    ratios = [10 ** ((bar - db) / 10) for db, bar in bars if db is not None]
    if part.kind == "indices" and part.agreement is not None:
        ratios.append((1 - part.agreement) / (1 - GOOD_INDICES))
    return max(ratios, default=0.0)
