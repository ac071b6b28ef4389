"""What a search tells the report: the plans that it tried, and what it knew of each layer."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from quantkit.ir import Array
from quantkit.plan import Plan, TradeOff, Weighing
from quantkit.planner.budget.judge import Judge, Measured
from quantkit.planner.budget.units import Units
from quantkit.precision import FLOAT
from quantkit.targets.target import Target


@dataclass(frozen=True)
class Attempt:
    # Equal for a plan's sketch and its full build.
    plan_key: Hashable
    measured: Measured
    cost: float
    built_in_full: bool


def relative_cost(target: Target, plan: Plan) -> float:
    """The target's estimate of latency, with the float model at 1."""
    plain = sum(target.cost(node, FLOAT) for node in plan.layers)
    return sum(target.cost(node, x.precision) for node, x in plan.layers.items()) / (plain or 1)


def distinct_plans(tried: Sequence[Attempt]) -> list[Attempt]:
    """Each plan once, in the order first tried. A full build takes the place of its sketch."""
    plans: dict[Hashable, Attempt] = {}
    for attempt in tried:
        if attempt.built_in_full or attempt.plan_key not in plans:
            plans[attempt.plan_key] = attempt
    return list(plans.values())


def trade_offs(tried: Sequence[Attempt], chosen: Measured, judge: Judge) -> list[TradeOff]:
    # Choices that differ may still give one file, as when a method finds nothing to do.
    files: dict[Hashable, Attempt] = {}
    for attempt in distinct_plans(tried):
        figures = attempt.measured.size, attempt.cost, attempt.measured.search
        if attempt.built_in_full or figures not in files:
            files[figures] = attempt
    return [
        TradeOff(m.size, cost, judge.meets(m), m.search, m.confirmation, m.arena, m is chosen)
        for m, cost in ((attempt.measured, attempt.cost) for attempt in files.values())
    ]


def weigh_layers(plan: Plan, units: Units, columns: Sequence[int], noise: Array) -> None:
    """`plan` gives each unit its column. `noise` is zero where it was not measured."""
    rungs, request = units.rungs, units.work.request
    latency = sum(units.latency[unit, column] for unit, column in enumerate(columns))
    latency += sum(request.target.cost(n, plan.layers[n].precision) for n in units.followers)
    own = rungs.index(request.precision) if request.precision in rungs else None
    totals = noise.sum(0)
    for unit, (nodes, column) in enumerate(zip(units.nodes, columns, strict=True)):
        beside = column - 1 if column else min(1, len(rungs) - 1)
        other = beside if own is None or own == column else own
        noisy = max((c for c in range(min(column, other) + 1) if totals[c]), default=None)
        for node in nodes:
            plan.layers[node].weighing = Weighing(
                len(nodes),
                None if noisy is None else float(noise[unit, noisy] / totals[noisy]),
                rungs[noisy or 0],
                units.settled(node, rungs[other]),
                other == own,
                float(units.size[unit, other] - units.size[unit, column]),
                float((units.latency[unit, other] - units.latency[unit, column]) / (latency or 1)),
            )
    for node in units.followers:
        plan.layers[node].follows_neighbours = True
