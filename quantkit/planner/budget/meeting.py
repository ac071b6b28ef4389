"""The searches that a budget makes, in order, until one finds a plan that meets it."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from quantkit.ir import Model
from quantkit.methods.equalization import EQUALIZATION
from quantkit.methods.smoothing import SMOOTHING
from quantkit.plan import FOR_THE_BUDGET
from quantkit.planner.budget.account import Attempt, distinct_plans, trade_offs, weigh_layers
from quantkit.planner.budget.judge import Judge
from quantkit.planner.budget.ladder import ladder
from quantkit.planner.budget.search import BudgetSearch
from quantkit.planner.budget.units import Units
from quantkit.planner.builder import encode
from quantkit.planner.proposal import Evidence, Proposal
from quantkit.planner.search.effort import Effort
from quantkit.precision import W4A8
from quantkit.rewriter import exported
from quantkit.working.request import Budget, Request

# Other methods may make a file a little smaller than the one that is probed.
_NEAR_ENOUGH = 1.03


def meet_budget(evidence: Evidence, request: Request, effort: Effort) -> Proposal:
    """With its plan built. Raises if no candidate meets the budget."""
    budget = request.budget
    assert budget is not None
    tried: list[Attempt] = []
    with ExitStack() as resources:
        judge = None
        for untried in _recipes(evidence, request, budget):
            proposal = evidence.searched(untried)
            judge = judge or Judge(proposal.builder, budget, resources)
            if found := _search_from(proposal, judge, effort, tried):
                return replace(found, notes=(*found.notes, *_given_up(found, request)))
    assert judge is not None
    raise judge.failure([attempt.measured for attempt in distinct_plans(tried)])


def _recipes(evidence: Evidence, request: Request, budget: Budget) -> Iterator[Proposal]:
    """The one that was asked for, then one that gives something up for a smaller file."""
    untried, smaller = evidence.untried(request), _smaller(evidence.model, request)
    if smaller and budget.optimize == "size" and smaller.precision == request.precision:
        yield evidence.untried(smaller)
    elif smaller and budget.max_size:
        if _smallest_size(untried, budget) <= _NEAR_ENOUGH * budget.max_size:
            yield untried
        yield evidence.untried(smaller)
    else:
        yield untried


def _smaller(model: Model, request: Request) -> Request | None:
    """With convolutions that stay so and are slow, or with tables, whose op the app must register.

    Methods are chosen again for it, since those that narrow weights need may do nothing for int8.
    """
    own, target = request.precision, request.target
    if not own.static or own.weights.table:
        return None
    if coded := [precision for precision in target.precisions if precision.weights.table]:
        return replace(request, precision=max(coded, key=lambda each: each.weights.bits))
    gathers = any(target.costs.bytes_of_patches(node, W4A8) for node in model.nodes())
    return replace(request, target=target.with_dense_form("1x1")) if gathers else None


def _given_up(found: Proposal, asked: Request) -> Iterator[str]:
    if found.builder.request.precision != asked.precision:
        yield "No plan of builtin ops met the budget, so the search went on to table-coded weights."
    plan, saved = found.built(), asked.target.costs.saved_as_dense
    if any(saved(n, x.precision) for n, x in plan.layers.items() if n not in plan.as_dense):
        yield "To save bytes, 4-bit convolutions over 1x1 keep their own op, which is slow."


def _smallest_size(untried: Proposal, budget: Budget) -> int:
    work = untried.builder.working_copy(untried.choices)
    units = Units(work, ladder(work, budget), len(work.layers) + 1)
    smallest = units.precisions([int(sizes.argmin()) for sizes in units.size])
    plan, _ = encode(work, untried.choices.setting(smallest, FOR_THE_BUDGET))
    return exported(plan).size


def _search_from(
    proposal: Proposal, judge: Judge, effort: Effort, tried: list[Attempt]
) -> Proposal | None:
    # Smoothing adds ops, wide islands take memory, and equalizing across RELU6 leaves a little
    # error even in float. So each is given up in turn.
    leaner = proposal.choices.without(SMOOTHING.name)
    narrow = leaner.without_widening()
    starts = [proposal.choices, leaner, narrow.without(EQUALIZATION.name)]
    for number, start in enumerate(starts):
        sizes = (attempt.measured.size for attempt in tried)
        fits = any(size <= (judge.budget.max_size or size) for size in sizes)
        # Only leaving ops out can make a file smaller.
        if start in starts[:number] or (number == 2 and not fits and narrow == leaner):
            continue
        search = BudgetSearch(proposal.builder, start, judge, effort, tried)
        if found := search.run(None if number else proposal.plan):
            found.plan.trade_offs = trade_offs(tried, found.measured, judge)
            if found.columns:
                weigh_layers(found.plan, search.units, found.columns, search.measured_noise)
            return replace(proposal, plan=found.plan, choices=found.choices)
    return None
