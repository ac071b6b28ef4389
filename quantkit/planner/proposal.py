"""One recipe's plan: the layers that leave it for speed, the methods, and the build."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from quantkit.calibrator import Statistics
from quantkit.calibrator.outputs import SeenOutputs
from quantkit.calibrator.statistics.model import kept_of
from quantkit.data import Splits
from quantkit.data.splits import with_indices
from quantkit.execution import Runtime
from quantkit.ir import Model
from quantkit.mathematics.ranges import MIN_MAX, PADDED
from quantkit.methods import METHODS
from quantkit.methods.equalization import EQUALIZATION
from quantkit.plan import Plan
from quantkit.planner.builder import PlanBuilder
from quantkit.planner.choices import Choices
from quantkit.planner.search.methods import MethodSearch
from quantkit.planner.search.outputs import KnownOutputs
from quantkit.planner.search.trial import Trial, open_trial
from quantkit.planner.speed import faster_precisions
from quantkit.working.request import Request

# Fewer than these leave the extremes of a small tensor well short of what the app will meet.
_FEW_SAMPLES, _FEW_VALUES = 20, 500


@dataclass(frozen=True)
class Proposal:
    builder: PlanBuilder
    choices: Choices
    # What the choices build, if that has been done.
    plan: Plan | None = None
    notes: tuple[str, ...] = ()
    # The methods that the search tried, and did not choose.
    dropped: frozenset[str] = frozenset()

    def built(self) -> Plan:
        return self.plan or self.builder.plan(self.choices)


@dataclass(frozen=True)
class Evidence:
    """A prepared model, and all that is known of its activations."""

    model: Model
    samples: Splits | None
    stats: Statistics | None
    # Without the tuning samples, where those could be kept apart.
    blind_stats: Statistics | None
    extremes: list[int]

    @cached_property
    def known(self) -> KnownOutputs:
        return KnownOutputs(SeenOutputs(kept_of(self.stats) if self.stats else {}))

    @contextmanager
    def trial(self, runtime: Runtime, as_delivered: bool = False) -> Iterator[Trial]:
        """On the tuning samples, and watching the extremes."""
        assert self.samples is not None
        with open_trial(self.model, runtime, self.samples.tune, as_delivered, self.known) as trial:
            trial.watch(self.model, with_indices(self.samples.seen, self.extremes))
            yield trial

    def builder(self, request: Request) -> PlanBuilder:
        return PlanBuilder(self.model, request, self.stats, self.samples)

    def untried(self, request: Request) -> Proposal:
        """With the methods that are safe with no trial."""
        stats, static = self.stats, request.precision.static
        safe = [name for name, method in METHODS.items() if method.safe_untried(request.precision)]
        scarce = static and stats and stats.sample_count < _FEW_SAMPLES
        pinned = (
            _thinly_seen_outputs(self.model, stats) if self.samples and stats and static else {}
        )
        choices = Choices(frozenset(safe), PADDED if scarce else MIN_MAX, pinned)
        builder = self.builder(request)
        builder.request = replace(request, for_speed=faster_precisions(builder, choices))
        # Only now, since no layer is to leave its recipe for the ops that this may add.
        return Proposal(builder, choices.using(*[EQUALIZATION.name] * request.per_tensor))

    def searched(self, start: Proposal) -> Proposal:
        """Choose with the blind statistics, build with all, and keep the best that results."""
        model, samples, request = self.model, self.samples, start.builder.request
        if not samples or request.effort == "fast":
            return start
        with self.trial(request.target.trial_runtime) as trial:
            blind = PlanBuilder(model, request, self.blind_stats, samples)
            unseen = samples.tune is not samples.fit
            search = MethodSearch(blind, trial, unseen, start.choices.tensor_ranges)
            search.run()
            plan, choices = search.finish(start.builder)
            notes = tuple(search.notes(choices))
            return Proposal(start.builder, choices, plan, notes, search.dropped(choices))


def _thinly_seen_outputs(model: Model, stats: Statistics) -> dict[str, str]:
    """Outputs with padded ranges, since about 2 in n fresh values fall outside the range of n.

    The few held-out samples often miss that, so it cannot be left to the verdict.
    """
    outputs = (tensor for signature in model.signatures for tensor in signature.graph.outputs)
    counts = {t.name: stats[t.name].count for t in outputs if t.name in stats}
    return {name: PADDED for name, count in counts.items() if 0 < count < _FEW_VALUES}
