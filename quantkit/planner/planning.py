"""From a model and a request to a plan: calibrate, choose methods, build."""

from dataclasses import replace

from quantkit import progress
from quantkit.calibrator import Statistics, calibrate
from quantkit.data import Splits
from quantkit.errors import QuantkitError
from quantkit.ir import Model
from quantkit.methods.ranges import PADDED
from quantkit.plan import Plan
from quantkit.planner import choices as named
from quantkit.planner.budget import meet_budget
from quantkit.planner.build import Builder
from quantkit.planner.choices import Choices
from quantkit.planner.effort import Effort
from quantkit.planner.notes import add_notes
from quantkit.planner.plan_file import SavedPlan, describe
from quantkit.planner.precisions import check_integer_only
from quantkit.planner.request import Request
from quantkit.planner.search import Search
from quantkit.planner.transforms.canonical import canonical_copy
from quantkit.planner.trial import open_trial
from quantkit.precision import FLOAT, FP16

# Fewer than this leave the extremes of a small tensor well short of what the app will meet.
_FEW_SAMPLES = 20


def make_plan(
    model: Model,
    request: Request,
    data: Splits | None,
    stats: Statistics | None,
    saved: SavedPlan | None = None,
) -> Plan:
    """Calibrates on `data` unless `stats` are given. A `saved` plan takes the search's place."""
    if stats is not None:
        stats.check_matches(model)
    if saved:
        request = saved.applied_to(model, request)
    precisions = {request.precision, *(r.precision for r in request.rules.values() if r.precision)}
    precisions |= set(saved.choices.precisions.values()) if saved else set()
    needs_ranges = any(precision.static for precision in precisions)
    if needs_ranges and not data and stats is None:
        raise QuantkitError("Quantized activations need samples. Give --data or --stats.")
    rounds = bool(request.budget) or not precisions <= {FLOAT, FP16}
    searches = rounds and request.effort != "fast" and not saved

    canonical = canonical_copy(model)
    effort = Effort(canonical, request)
    samples = data.tuning_on(effort.tuning) if data and rounds else None
    for_search = stats
    if samples and stats is None:
        for_search, stats = _calibrate(model, request, samples, apart=searches)
    builder = Builder(canonical, request, stats, samples)
    if request.integer_only:
        check_integer_only(builder.draft(Choices()).layers.values())

    progress.report("Planning")
    plan, choices = None, saved.choices if saved else _untried_choices(request, rounds, stats)
    if samples and searches:
        plan, choices = _search(builder, for_search, samples, effort)
    if request.budget:
        plan, choices = meet_budget(builder, choices, plan, effort)
    plan = plan or builder.plan(choices)
    if request.integer_only:
        check_integer_only(plan.layers.values())
    plan.warnings += stats.warnings if stats else []
    add_notes(plan, request, choices, data)
    from_budget = saved.from_budget if saved else bool(request.budget)
    plan.saved = lambda: describe(model, request, choices, plan, from_budget)
    return plan


def _calibrate(
    model: Model, request: Request, samples: Splits, apart: bool
) -> tuple[Statistics, Statistics]:
    """Statistics without the tuning samples if those are kept `apart`, and with them."""
    stateful = model.has_state()
    apart = apart and samples.tune is not samples.fit
    first = samples.fit if apart and not stateful else samples.seen
    stats = calibrate(model, first, request.workers, request.scheduler, storable=False)
    if first is samples.seen:
        # A stream cut in two would start its second half from a state that it never had.
        return stats, stats
    with progress.listen(None):
        return stats, stats.merge(calibrate(model, samples.tune, storable=False))


def _untried_choices(request: Request, rounds: bool, stats: Statistics | None) -> Choices:
    """The methods that are safe with no trial."""
    if not rounds:
        return Choices()
    choices = Choices().using(named.SCALE_SEARCH, named.BIAS_CORRECTION)
    if request.precision.static:
        if stats and stats.sample_count < _FEW_SAMPLES:
            choices = replace(choices, ranges=PADDED)
        return choices.using(named.CONSUMER_LIMITS, named.POOL_AS_MEAN)
    return choices.using(named.EQUALIZATION)


def _search(
    builder: Builder, stats: Statistics | None, samples: Splits, effort: Effort
) -> tuple[Plan, Choices]:
    """Choose with `stats`, then build with all that is known, and keep the best that results."""
    with open_trial(builder.model, builder.request.target.runtime, samples.tune) as trial:
        blind = Builder(builder.model, builder.request, stats, samples)
        unseen = samples.tune is not samples.fit
        search = Search(blind, trial, effort.refinements(len(trial.samples)), unseen)
        search.run()
        return search.finish(builder)
