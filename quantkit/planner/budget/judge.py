"""Measure a candidate against the budget, on the real runtime."""

import math
from contextlib import ExitStack
from dataclasses import dataclass

from quantkit.errors import QuantkitError
from quantkit.execution import scratch_file
from quantkit.exporter import export
from quantkit.plan import Plan, Scores, worse
from quantkit.planner.builder import PlanBuilder
from quantkit.planner.search.trial import open_trial
from quantkit.rewriter import exported, rewrite
from quantkit.working.request import Budget


@dataclass(frozen=True)
class Measured:
    size: int
    arena: int | None
    search: Scores
    confirmation: Scores | None

    @property
    def sqnr_db(self) -> float | None:
        return worse(self.search, self.confirmation).sqnr_db

    @property
    def drop(self) -> float | None:
        return worse(self.search, self.confirmation).drop


class Judge:
    """The search sees the tuning samples. Confirming uses those that nothing was fitted to."""

    def __init__(self, builder: PlanBuilder, budget: Budget, resources: ExitStack) -> None:
        model, runtime, samples = builder.model, builder.request.target.runtime, builder.samples
        self.budget = budget
        parts = {"search": samples and samples.tune, "confirm": samples and samples.hold}
        self.trials = {
            part: resources.enter_context(open_trial(model, runtime, data, as_delivered=True))
            for part, data in parts.items()
            if data
        }
        self._float_scores: dict[str, float] = {}
        if budget.metric:
            with scratch_file(export(model), "float.tflite") as path:
                self._float_scores = {part: budget.metric(path, part) for part in parts}

    def measure(self, plan: Plan, confirm: bool = False) -> Measured:
        parts = ("search", "confirm") if confirm else ("search",)
        file, budget = exported(plan), self.budget
        drops, arena = {}, None
        if metric := budget.metric:
            # Without decode ops the outputs are the same, and any runtime takes the file.
            with scratch_file(export(rewrite(plan)), "candidate.tflite") as path:
                drops = {part: self._float_scores[part] - metric(path, part) for part in parts}
        if budget.arena and budget.max_arena:
            with scratch_file(file, "candidate.tflite") as path:
                arena = budget.arena(path)
        sqnrs = {part: self.trials[part].score(plan) for part in parts if part in self.trials}
        scores = {part: Scores(sqnrs.get(part), drops.get(part)) for part in sqnrs | drops}
        search = scores.get("search", Scores(None))
        return Measured(file.size, arena, search, scores.get("confirm"))

    def is_accurate(self, measured: Measured) -> bool:
        least, most = self.budget.min_sqnr, self.budget.max_drop
        # Top-1 in points comes from a division, so equal may differ in the last digit.
        return _within(least, measured.sqnr_db) and _within(measured.drop, most and most + 1e-9)

    def fits(self, measured: Measured) -> bool:
        budget = self.budget
        return _within(measured.size, budget.max_size) and _within(measured.arena, budget.max_arena)

    def meets(self, measured: Measured) -> bool:
        return self.is_accurate(measured) and self.fits(measured)

    def failure(self, tried: list[Measured]) -> QuantkitError:
        """Gives the best figure that any candidate reached."""
        budget = self.budget
        small = [m for m in tried if _within(m.size, budget.max_size)]
        fitting = [m for m in small if self.fits(m)]
        if not small:
            best = min(m.size for m in tried)
            problem = f"--max-size {budget.max_size:,}: the smallest file takes {best:,} bytes"
        elif not fitting:
            best = min(m.arena or 0 for m in small)
            problem = f"--max-arena {budget.max_arena:,}: the smallest arena takes {best:,} bytes"
        elif budget.min_sqnr is not None:
            most = max(-math.inf if m.sqnr_db is None else m.sqnr_db for m in fitting)
            problem = f"--min-sqnr {budget.min_sqnr:g}: the best reached is {most:.1f} dB"
        else:
            least = min(m.drop or 0.0 for m in fitting)
            problem = f"--max-drop {budget.max_drop:g}: the least drop reached is {least:.3g}"
        limited = (small and budget.max_size) or (fitting and budget.max_arena)
        within = " within the other limits" if limited else ""
        return QuantkitError(f"No plan meets {problem}{within}. Loosen the budget.")


def _within(value: float | None, limit: float | None) -> bool:
    return value is None or limit is None or value <= limit
