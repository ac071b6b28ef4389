"""Pick the methods that help this model, by trying each on samples that it was not fitted to."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from quantkit import numerics, progress
from quantkit.data.splits import at_most
from quantkit.fidelity.grades import WARNING_DB
from quantkit.mathematics.ranges import LEAST_ERROR, MIN_MAX, PADDED, RANGE_METHODS
from quantkit.methods import METHODS
from quantkit.methods.equalization import EQUALIZATION
from quantkit.methods.method import Method, Price
from quantkit.ops import weight_tensor
from quantkit.plan import Plan
from quantkit.planner.assign.deciders import ENDS_A_LOOP, loop_deciders
from quantkit.planner.builder import PlanBuilder, encode
from quantkit.planner.choices import Choices
from quantkit.planner.notes import aside_notes
from quantkit.planner.ranges import Ranges
from quantkit.planner.search.effort import MANY_REFINEMENTS
from quantkit.planner.search.int16_layers import int16_candidates
from quantkit.planner.search.trial import Trial
from quantkit.planner.widths import choose_widths
from quantkit.precision import FLOAT, INT8
from quantkit.working.copy import WorkingCopy

log = logging.getLogger(__name__)

# Above this score, nothing that costs speed is worth trying.
_GOOD_ENOUGH_DB = 30.0
_NEEDLESS_DB = {Price.SLOWER_FILE: _GOOD_ENOUGH_DB, Price.SMALL_OPS: _GOOD_ENOUGH_DB + 5}
# Below this one, a smaller gain justifies it.
_POOR_DB = 18.0
# Below this one, even a weight layer may leave int8.
_RUINED_DB = 15.0
_WORTH_SLOWING_DB, _WORTH_SLOWING_WHEN_POOR_DB = 6.0, 4.0
# What may be given back of that gain to keep more of the model in 8 bits.
_NARROWING_LOSS_DB = 1.0
# int16 takes an NPU only twice int8's time. So below this score a small gain justifies it, and none
# is given back.
_WORTH_INT16_BELOW_DB, _WORTH_INT16_DB = 24.0, 1.5
# Weight layers must gain this much, times their share of the model's arithmetic.
_WORTH_ALL_IN_INT16_DB = 8.0
# After its first lap, and after its second, a candidate this far behind has clearly lost.
_BEHIND_DB = 1.5, 0.75
# If widening everything gains less than this, nothing else will make a usable model's worth it.
_PROMISING_DB = 2.0
# One tensor's range is a fine choice, which noise in the score must not decide.
_TENSOR_GAIN_DB = 0.3
# Clipping errors are rare and large, so a few samples make a percentile look better than it is.
_CLIPPING_GAIN_DB = {"percentile-99.99": 0.5, "percentile-99.9": 1.5}
# A method that is sound in principle is kept even if it scores this much lower: scores are noisy.
_BENEFIT_OF_DOUBT_DB = 0.3
# A smaller gain or loss is doubted, and so many more samples then judge it.
_CLEAR_GAIN_DB, _SECOND_LOOK = 1.0, 256
_MARGINS_DB = {Price.FREE: -_BENEFIT_OF_DOUBT_DB, Price.SMALL_OPS: 0.5, Price.CLIPS: 1.0}
# On the samples that set the extremes, a loss of less than this may be chance.
_WORSE_DB = 3.0
# No rounding makes up for this much, in a recipe whose weights are as fine as its activations.
_BEYOND_ROUNDING_DB = 12.0


def _slowing_margin(score: float) -> float:
    return _WORTH_SLOWING_WHEN_POOR_DB if score < _POOR_DB else _WORTH_SLOWING_DB


def _is_chancy(method: Method) -> bool:
    """Whether it gives the weights other errors, whose effect a few samples judge by chance."""
    rescales = method.rescale and not method.with_wide_types
    changes = rescales or method.round_weights or method.correct_bias
    return method.price == Price.FREE and bool(changes)


def _has_effect(method: Method, work: WorkingCopy) -> bool:
    return not method.only_rescales or any(method.name in x.methods for x in work.layers.values())


def _bars(leader: list[float], least: float) -> list[float]:
    """Where a candidate must be after each lap, to have a chance of ending at `least`.

    The leader may have lost all that it loses on later samples, so no bar is above `least`.
    """
    laps = zip(leader[:-1], _BEHIND_DB, strict=False)
    return [least - max(leader[-1] - so_far, 0.0) - behind for so_far, behind in laps]


class _Finalist(NamedTuple):
    pace: list[float]
    plan: Plan
    choices: Choices

    @property
    def score(self) -> float:
        return self.pace[-1]


class MethodSearch:
    """Greedy: each step starts from the best candidate so far."""

    def __init__(
        self, builder: PlanBuilder, trial: Trial, unseen: bool, pinned: Mapping[str, str]
    ) -> None:
        """Unless the trial's samples are `unseen` by calibration, it cannot show a range too tight.

        Nor can so few show it for the tensors that are `pinned` to a range method.
        """
        self._builder, self._trial = builder, trial
        # It bounds the candidates of each step that looks at parts of the model.
        self._refinements = builder.effort.refinements(len(trial.samples))
        # Without fixed ranges there are few trials, and little to save.
        self._hurried = trial.has_laps and builder.request.precision.static
        self._patience = 1 if self._hurried else self._refinements // 4
        self._unseen, self._pinned = unseen, pinned
        self.best = Choices(ranges=MIN_MAX if unseen else PADDED, tensor_ranges=pinned)
        # The best before widening, if it may yet win once its weights are fitted.
        self._narrow: Choices | None = None
        self._tried: set[str] = set()
        # To be judged again in the finished plan, on more samples.
        self._doubted: list[Method] = []
        # While set, trials hold narrow weights in 8 bits.
        self._steadied = False
        self._asides: dict[str, list[str]] = {}
        self._plain = self.best
        self._work = builder.working_copy(self.best)
        self._expected_runs = self._runs_to_expect()
        if not (self._hurried and self._trusts_sound_methods()):
            self._pace = self._measure(self.best, self._work)
            self._plain_standouts_db = trial.standouts_db()
        if self.score == -math.inf and not builder.request.integer_only:
            # A loop that runs to a tolerance may circle for ever on rounded values.
            names = {
                (node.name, "") for node in loop_deciders(builder.model) if weight_tensor(node)
            }
            in_float = dict.fromkeys(names, FLOAT), ENDS_A_LOOP
            if self._try(self.best.setting(*in_float), self._work, self.score):
                self._plain = self._plain.setting(*in_float)

    @property
    def score(self) -> float:
        return self._pace[-1]

    def run(self) -> None:
        self._try_methods([m for m in METHODS.values() if m.name not in self.best.methods])
        if self._builder.request.precision.static and not self._builder.ranges_are_pinned:
            self._choose_ranges()
            if self.score < _GOOD_ENOUGH_DB and self._widen():
                # The host's int16 kernels are slow, and clipping gains little beside them.
                slow = self._builder.request.wide.static and self._refinements < MANY_REFINEMENTS
                self._choose_ranges(may_clip=not slow)

    def notes(self, final: Choices) -> list[str]:
        """Why the methods that are not in the final choices stepped aside."""
        return [
            x for name, found in self._asides.items() if name not in final.methods for x in found
        ]

    def dropped(self, final: Choices) -> frozenset[str]:
        return frozenset(self._tried - final.methods)

    def finish(self, builder: PlanBuilder) -> tuple[Plan, Choices]:
        """Build the finalists in full, with each method that is slow to plan, and keep the best."""
        slow = [
            m for m in METHODS.values() if m.price == Price.SLOW_TO_PLAN and m.applies(self._work)
        ]
        self._tried.update(method.name for method in slow)

        def build(choices: Choices, rival: _Finalist | None = None) -> _Finalist:
            plan = builder.plan(choices)
            pace = self._trial.pace(plan, self._bars(rival.pace, rival.score) if rival else ())
            log.debug("%.2f dB in full with %s", pace[-1], choices)
            usable = pace[-1] > -math.inf and not self._ruins_extremes()
            return _Finalist(pace if usable else [-math.inf], plan, choices)

        def improved(best: _Finalist, methods: Iterable[Method]) -> _Finalist:
            for method in methods:
                other = build(best.choices.using(method.name, *method.needs))
                if method.refine:
                    notes = other.plan.notes
                    self._asides[method.name] = [x for x in notes if x.startswith(method.name)]
                best = max(best, other, key=attrgetter("score"))
            return best

        def fitted(choices: Choices) -> _Finalist:
            """The likely winner goes first, so that the other can be stopped early."""
            choices = choose_widths(self._builder, choices, self._trial, self._refinements)
            found = build(choices.using(*(method.name for method in slow if not method.needs)))
            if self._hurried and choices == self.best and found.score > self.score + _CLEAR_GAIN_DB:
                return found
            return max(build(choices, found), found, key=attrgetter("score"))

        plain = builder.plan(self._plain)
        self._plain_standouts_db = self._trial.standouts_db(plain)
        best = fitted(self.best)
        if self._narrow:
            # What widening seemed to gain may have been weight error, which rounding removes too.
            narrow = fitted(self._narrow)
            needed = narrow.score + self._widening_margin(narrow.score)
            if narrow.score >= _GOOD_ENOUGH_DB or best.score < needed:
                best = narrow
        best = self._reconsidered(best, build, builder)
        best = improved(best, (method for method in slow if method.needs))
        plain_score = self._trial.pace(plain, self._bars(best.pace, best.score))[-1]
        return best[1:] if best.score >= plain_score else (plain, self._plain)

    def _reconsidered(
        self, best: _Finalist, build: Callable[[Choices], _Finalist], builder: PlanBuilder
    ) -> _Finalist:
        """With each doubted method on or off, as the fitted samples and the others say together."""
        # Fitting picks scales and corrects biases by itself.
        doubted = [m for m in self._doubted if m.rescale or not best.choices.needs_samples]
        if doubted and builder.fit_to:
            self._trial.recheck(builder.model, at_most(builder.fit_to, _SECOND_LOOK))
        for method in doubted:
            other = build(replace(best.choices, methods=best.choices.methods ^ {method.name}))
            if other.score > -math.inf:
                best = max(best, other, key=lambda x: self._trial.score(x.plan, with_fitted=True))
        return best

    def _trusts_sound_methods(self) -> bool:
        """Where trials are slow, what `fast` takes untried gets none, but for equalization."""
        precision = self._builder.request.precision
        sound = [m for m in METHODS.values() if m.safe_untried(precision) and m is not EQUALIZATION]
        sound = [method for method in sound if method.applies(self._work)]
        work = self._builder.working_copy(self.best.using(*(m.name for m in sound)))
        choices = self.best.using(*(m.name for m in sound if _has_effect(m, work)))
        self._plain_standouts_db = self._trial.standouts_db(encode(self._work, self.best)[0])
        return self._keep(choices, work, self._measure(choices, work), -math.inf)

    def _bars(self, leader: list[float], least: float) -> list[float]:
        return _bars(leader, least) if self._hurried else []

    def _runs_to_expect(self) -> int:
        """A guess, since each result decides what is tried next."""
        methods = (m for m in METHODS.values() if m.price != Price.SLOW_TO_PLAN)
        ranges = len(RANGE_METHODS) + self._patience + 3
        static = self._builder.request.precision.static
        return 1 + sum(method.applies(self._work) for method in methods) + static * ranges

    def _measure(
        self, choices: Choices, work: WorkingCopy, least: float | None = None
    ) -> list[float]:
        """Its pace. It is stopped once it clearly will not score `least`."""
        if self._trial.runs >= self._expected_runs:
            self._expected_runs += self._refinements
        progress.report("Trying methods", self._trial.runs, self._expected_runs)
        if self._steadied:
            wider = {
                (x.name, x.op): x.precision.without_narrow_weights for x in work.layers.values()
            }
            choices = choices.setting({**wider, **choices.precisions}, "")
        bars = () if least is None else self._bars(self._pace, least)
        pace = self._trial.pace(encode(work, choices)[0], bars)
        log.debug("%s dB with %s", " ".join(f"{score:.2f}" for score in pace), choices)
        return pace

    def _try(self, choices: Choices, work: WorkingCopy, least: float) -> bool:
        return self._keep(choices, work, self._measure(choices, work, least), least)

    def _keep(self, choices: Choices, work: WorkingCopy, pace: list[float], least: float) -> bool:
        if accepted := pace[-1] > least and not self._ruins_extremes():
            self.best, self._work, self._pace = choices, work, pace
        return accepted

    def _ruins_extremes(self) -> bool:
        """Whether the candidate that was scored last loses rare samples that min/max keeps."""
        return self._trial.standouts_db() < min(WARNING_DB, self._plain_standouts_db - _WORSE_DB)

    def _try_methods(self, methods: Iterable[Method]) -> None:
        for method in sorted(methods, key=attrgetter("price")):
            if method.price != Price.SLOW_TO_PLAN and method.applies(self._work):
                self._try_method(method)

    def _try_method(self, method: Method) -> None:
        if self.score >= _NEEDLESS_DB.get(method.price, math.inf):
            return
        choices = self.best.using(method.name, *method.needs)
        work = self._builder.working_copy(choices)
        self._asides[method.name] = aside_notes(work, only=method.name)
        if _has_effect(method, work):
            self._tried.add(method.name)
            before, margin = self.score, _MARGINS_DB.get(method.price, _slowing_margin(self.score))
            chancy = _is_chancy(method)
            second_look = self._builder.effort.affords_second_look(len(self._trial.samples))
            if chancy and method.rescale and not second_look:
                margin = max(margin, 0.0)
            pace = self._measure(choices, work, before + margin)
            self._keep(choices, work, pace, before + margin)
            if chancy and second_look and 0 < abs(pace[-1] - before) < _CLEAR_GAIN_DB:
                self._doubted.append(method)

    def _choose_ranges(self, may_clip: bool = True) -> None:
        """Narrow weights that are not yet fitted would drown out what a range gains."""
        if not self._unseen:
            return
        self._builder.probe_again(self._work)
        if not self._builder.request.precision.weights.narrow:
            self._try_ranges(may_clip)
            return
        self._steadied = True
        self._pace = self._measure(self.best, self._work)
        self._try_ranges(may_clip)
        self._steadied = False
        self._pace = self._measure(self.best, self._work)

    def _try_ranges(self, may_clip: bool) -> None:
        start = replace(self.best, tensor_ranges=self._pinned)
        methods, margins = [MIN_MAX, *RANGE_METHODS] if may_clip else [PADDED], _CLIPPING_GAIN_DB
        if self._hurried and may_clip:
            # A large model has few small tensors to pad, so padding must clearly do better.
            methods.sort(key=lambda method: method not in (MIN_MAX, LEAST_ERROR))
            margins = {**margins, PADDED: _TENSOR_GAIN_DB}
        for method in methods:
            if (choices := replace(start, ranges=method)) != self.best:
                kept = self._try(choices, self._work, self.score + margins.get(method, 0.0))
                if self._hurried and method in _CLIPPING_GAIN_DB and not kept:
                    # Those that follow clip more.
                    break
        # One tensor's range matters where it spoils the whole.
        if not may_clip or (self._hurried and self.score >= _POOR_DB):
            return
        misses = 0
        for name, method in self._disputed_ranges()[: self._refinements]:
            choices = replace(self.best, tensor_ranges={**self.best.tensor_ranges, name: method})
            margin = _CLIPPING_GAIN_DB.get(method, _TENSOR_GAIN_DB)
            gained = self._try(choices, self._work, self.score + margin)
            misses = 0 if gained else misses + 1
            if misses > self._patience:
                break

    def _disputed_ranges(self) -> list[tuple[str, str]]:
        """The tensors whose range another method would change most, each with that method."""
        work, disputes = self._work, []
        plan = encode(work, self.best)[0]
        quantized = {
            *plan.written,
            *(user.inputs[i] for user, i in plan.read if user in plan.layers),
        }
        tensors = [t for t in work.model.tensors() if t in quantized and t.data is None]
        tensors = [tensor for tensor in tensors if tensor.name not in self._pinned]
        ranges = {
            method: Ranges(work, replace(self.best, ranges=method, tensor_ranges={}))
            for method in (MIN_MAX, *RANGE_METHODS)
        }
        dtype = work.request.precision.activations
        for tensor in tensors:
            widths = {
                method: numerics.activation_parameters(need.interval(tensor, dtype), dtype)[0]
                for method, need in ranges.items()
            }
            tried = [widths[self.best.ranges]]
            for method, width in widths.items():
                change = min(abs(math.log2(width / other)) for other in tried)
                if change > 0.6:
                    tried.append(width)
                    disputes.append((-change, tensor.name, method))
        return [(name, method) for _, name, method in sorted(disputes)]

    def _wants_int16(self, score: float) -> bool:
        static = self._builder.request.wide.static
        return static and score - self._trial.flattery_db < _WORTH_INT16_BELOW_DB

    def _widening_margin(self, score: float) -> float:
        return _WORTH_INT16_DB if self._wants_int16(score) else _slowing_margin(score)

    def _widen(self) -> bool:
        """Widen everything between the weight layers, then narrow again all that can be."""
        builder = self._builder
        if not builder.can_widen:
            return False
        narrow, before = (self.best, self._work, self._pace), self.score
        needed = self.score + self._widening_margin(self.score)
        # Scores from before say little about methods whose effect a larger error drowned out.
        start = replace(self.best, ranges=self._plain.ranges, tensor_ranges={})
        start = start.using(*(name for name, method in METHODS.items() if method.with_wide_types))
        choices = replace(start, widened=frozenset(builder.islands))
        usable = self._hurried and before >= _POOR_DB and not self._wants_int16(before)
        least = before + _PROMISING_DB if usable else -math.inf
        if not self._try(choices, builder.working_copy(choices), least) and usable:
            return False
        later = [m for m in METHODS.values() if not (m.with_wide_types or m.applies(narrow[1]))]
        self._try_methods(later)
        if not builder.request.precision.weights.narrow:
            if self._wants_int16(self.score) and self._widen_cheap_layers():
                self._try_methods(m for m in later if m.name not in self.best.methods)
            if max(self.score, before) < _RUINED_DB:
                self._widen_weight_layers()
        if not self.score > needed:
            self.best, self._work, self._pace = narrow
            return False
        if builder.request.precision != INT8 or self.score < before + _BEYOND_ROUNDING_DB:
            self._narrow = narrow[0]
        if self._wants_int16(self.score):
            return True
        least = max(min(self.score - _NARROWING_LOSS_DB, _GOOD_ENOUGH_DB + 5), needed)
        for names in self._island_batches():
            choices = replace(self.best, widened=self.best.widened.difference(names))
            if choices.widened or choices.wide_layers:
                self._try(choices, builder.working_copy(choices), least)
        return True

    def _widen_cheap_layers(self) -> bool:
        plain = self._builder.working_copy(self._plain)
        for names, share in int16_candidates(self._work, plain):
            if self._wants_int16(self.score):
                choices = replace(self.best, wide_layers=self.best.wide_layers | names)
                least = self.score + _WORTH_ALL_IN_INT16_DB * share
                self._try(choices, self._builder.working_copy(choices), least)
        return bool(self.best.wide_layers)

    def _widen_weight_layers(self) -> None:
        """The last resort, for a layer such as a filter bank whose outputs span many decades."""
        for name in self._builder.layers_by_crest()[: self._refinements]:
            if self.score < _POOR_DB:
                choices = replace(self.best, wide_layers=self.best.wide_layers | {name})
                least = self.score + _WORTH_SLOWING_WHEN_POOR_DB
                self._try(choices, self._builder.working_copy(choices), least)

    def _island_batches(self) -> list[list[str]]:
        """Each island alone if that is affordable, or else those with the same ops together."""
        islands = sorted(self._builder.islands.values(), key=lambda island: len(island.nodes))
        if len(islands) <= self._refinements:
            return [[island.name] for island in islands]
        ops = {node.name: node.op for node in self._builder.model.nodes()}
        alike: dict[frozenset[str], list[str]] = {}
        for island in islands:
            alike.setdefault(frozenset(ops[name] for name in island.nodes), []).append(island.name)
        return list(alike.values())[: self._refinements]
