"""The candidates for the default file, in the order that spares most work."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from operator import attrgetter

from quantkit import progress
from quantkit.data.splits import at_most
from quantkit.exporter import export
from quantkit.ir import Node
from quantkit.methods import METHODS
from quantkit.methods.method import Price
from quantkit.ops import MULTIPLYING
from quantkit.planner.builder import encode
from quantkit.planner.choices import Choices
from quantkit.planner.mixture.assay import STAGE, Assayed, assay
from quantkit.planner.mixture.blend import Blender
from quantkit.planner.mixture.wording import KEPT_INT8, choice_note
from quantkit.planner.proposal import Evidence, Proposal
from quantkit.planner.search.effort import Effort
from quantkit.planner.search.trial import Trial
from quantkit.planner.speed import estimated_cost, precisions_of
from quantkit.precision import DYNAMIC_INT8, FLOAT, FP16, WEIGHTS_INT8, Precision
from quantkit.rewriter import rewrite
from quantkit.targets.costs import NOTICEABLE
from quantkit.verifier.verification import fitted_to_check
from quantkit.working.request import Request

# Over the size of the dynamic-int8 file.
_LARGEST = 1.05
# Costs are rough, and fixed ranges can clip a rare input, so they must save this share of the time.
_WORTH_RANGES = 0.1
# Integer arithmetic of any kind must save this share of a small model's time.
_WORTH_INTEGERS = 0.1


def choose_default(evidence: Evidence, request: Request) -> Proposal:
    model, samples = evidence.model, evidence.samples
    assert samples is not None
    with evidence.trial(request.target.runtime, as_delivered=True) as trial:
        more = fitted_to_check(model, len(trial.samples), request.target.runtime)
        if more and samples.fit is not samples.tune:
            trial.recheck(model, at_most(samples.fit, more))
        return _Chooser(evidence, request, trial).choose()


class _Chooser:
    def __init__(self, evidence: Evidence, request: Request, trial: Trial) -> None:
        self._evidence, self._request, self._trial = evidence, request, trial
        self._stretches = Effort(evidence.model, request).refinements(len(trial.samples))
        self._blends = request.effort != "fast"

    def choose(self) -> Proposal:
        start = self._evidence.untried(self._request)
        splits = bool(start.builder.request.for_speed)
        int8 = None
        if not splits or _cost(start) < (1 - _WORTH_RANGES) * self._cost_without_ranges:
            int8 = self._searched(start)
            if int8.is_good and not self._is_slowed(int8) and not self._is_swollen(int8):
                return _explained(int8, KEPT_INT8)
        dynamic = self._searched(self._untried(DYNAMIC_INT8))
        most_bytes = _LARGEST * dynamic.size
        tried = [dynamic, *([] if dynamic.is_good else self._wider(dynamic, most_bytes))]
        tried = [found for found in (*tried, int8) if found and found.size <= most_bytes]
        best = min((x for x in tried if x.is_good), key=attrgetter("cost"), default=None)
        if best and self._gains_little_on_float(best):
            plain = self._weights_only
            best = plain if plain.is_good and plain.size <= most_bytes else best
        if int8 and int8.is_good and (best is None or best is int8):
            return _explained(int8, KEPT_INT8)
        if best and int8:
            best = self._partly_int8(int8, best, most_bytes) or best
        best = best or min(tried, key=attrgetter("noise"))
        return _explained(best, choice_note(best, int8))

    def _untried(self, precision: Precision) -> Proposal:
        return self._evidence.untried(replace(self._request, precision=precision))

    def _searched(self, start: Proposal) -> Assayed:
        proposal = self._evidence.searched(start)
        # One trial, whose result decides whether any follow, so there is nothing to count.
        progress.report(STAGE)
        return assay(self._trial, proposal)

    @cached_property
    def _weights_only(self) -> Assayed:
        return self._searched(self._untried(WEIGHTS_INT8))

    @cached_property
    def _cost_without_ranges(self) -> float:
        return min(_cost(self._untried(precision)) for precision in (DYNAMIC_INT8, WEIGHTS_INT8))

    def _gains_little_on_float(self, found: Assayed) -> bool:
        """Then weights-int8 is the safer choice, since it is as fast as float on every CPU."""
        in_float = _cost(self._untried(WEIGHTS_INT8))
        return in_float - found.cost < min(NOTICEABLE, _WORTH_INTEGERS * in_float)

    def _is_slowed(self, int8: Assayed) -> bool:
        """Whether so much of it was widened that a file with no fixed ranges is clearly faster."""
        if all(layer.precision.static for layer in int8.proposal.built().layers.values()):
            return False
        return int8.cost > self._cost_without_ranges + NOTICEABLE

    def _is_swollen(self, int8: Assayed) -> bool:
        """Whether it is a mixture by choice, and larger than a mixture may be."""
        choices, request = int8.proposal.choices, int8.proposal.builder.request
        if not (choices.widened or choices.wide_layers or request.for_speed):
            return False
        dynamic = self._untried(DYNAMIC_INT8).builder.working_copy(Choices())
        return int8.size > _LARGEST * export(rewrite(encode(dynamic, Choices())[0])).size

    def _wider(self, dynamic: Assayed, most_bytes: float) -> list[Assayed]:
        """Float arithmetic in some layers, else in all, and last of all wider weights in a few."""
        cheap = dynamic.proposal
        work = cheap.builder.probed_copy(cheap.choices)

        def weights_only(node: Node) -> Precision:
            multiplies = node.op in MULTIPLYING and work.precision(node).dynamic
            return WEIGHTS_INT8 if multiplies else work.precision(node)

        if self._blends and (blend := self._blender(cheap, weights_only).fastest_good(most_bytes)):
            return [blend]
        plain = self._weights_only
        if plain.is_good or not self._blends:
            return [plain]
        stored = plain.proposal.builder.probed_copy(plain.proposal.choices)

        def half(node: Node) -> Precision:
            return FP16 if node.op in MULTIPLYING else stored.precision(node)

        wider = self._blender(plain.proposal, half).most_accurate(most_bytes)
        return [plain, *filter(None, [wider])]

    def _partly_int8(self, int8: Assayed, good: Assayed, most_bytes: float) -> Assayed | None:
        """The stretches that do without fixed ranges take the place of int8's wide islands."""
        if not self._blends:
            return None
        choices = int8.proposal.choices
        adding_ops = (
            m.name for m in METHODS.values() if m.price in (Price.SMALL_OPS, Price.SLOWER_FILE)
        )
        narrow = choices.without(*adding_ops).without_widening()
        cheap = replace(int8.proposal, choices=narrow, plan=None)
        most_cost = min((1 - _WORTH_RANGES) * good.cost, good.cost - NOTICEABLE)
        if _cost(cheap) > most_cost:
            return None
        layers = good.proposal.built().layers.values()
        safe = {(layer.name, layer.op): layer.precision for layer in layers}
        blender = self._blender(cheap, lambda node: safe.get((node.name, node.op), FLOAT))
        blend = blender.fastest_good(most_bytes)
        return blend if blend and blend.cost <= most_cost else None

    def _blender(self, cheap: Proposal, safe: Callable[[Node], Precision]) -> Blender:
        return Blender(self._trial, cheap, safe, self._stretches)


def _explained(chosen: Assayed, note: str) -> Proposal:
    return replace(chosen.proposal, notes=(note, *chosen.proposal.notes))


def _cost(proposal: Proposal) -> float:
    work = proposal.builder.working_copy(Choices())
    return estimated_cost(work.request.target, work.model, precisions_of(work))
