"""Order candidates from cheap to accurate by each layer's measured noise, and bisect.

Noise from different layers roughly adds up, so one run for each layer and precision predicts every
mixture. The prediction only orders the candidates: each decision rests on a real run.
"""

import logging
import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from quantkit import progress
from quantkit.execution import LITERT
from quantkit.ir import Array
from quantkit.plan import FOR_THE_BUDGET, Plan
from quantkit.planner.budget.account import Attempt, relative_cost
from quantkit.planner.budget.judge import Judge, Measured
from quantkit.planner.budget.ladder import ladder
from quantkit.planner.budget.units import Units
from quantkit.planner.builder import PlanBuilder, encode
from quantkit.planner.choices import Choices
from quantkit.planner.packing import cheapest, cheapest_exactly
from quantkit.planner.search.effort import Effort
from quantkit.planner.search.trial import Trial, open_trial
from quantkit.planner.weights.encoder import Fitted, Stored
from quantkit.rewriter import exported

log = logging.getLogger(__name__)

# The estimate of size leaves out conversions and scales, and each try corrects it for them.
_SIZE_TRIES = 4
# A mixture that is delivered is judged as a sketch, and then in full.
_STEPS_TO_DELIVER = 2
# As a share of the size limit.
_OVERHEAD_STEP = 0.001
# With no limit on accuracy, this weighs a share of noise against the same share of latency.
_NOISE_AGAINST_COST = 0.1
# With tables accuracy is what is scarce, so twice the latency is worth 0.2 dB.
_NOISE_AGAINST_COST_WITH_TABLES = 20.0

_Columns = tuple[int, ...]


@dataclass(frozen=True)
class _Candidate:
    plan: Plan
    choices: Choices
    measured: Measured
    # None for a plan that the search took as it found it.
    columns: _Columns | None = None


class BudgetSearch:
    def __init__(
        self,
        builder: PlanBuilder,
        choices: Choices,
        judge: Judge,
        effort: Effort,
        tried: list[Attempt],
    ) -> None:
        self.builder, self.choices, self.judge, self.tried = builder, choices, judge, tried
        self.budget, self.work = judge.budget, builder.probed_copy(choices)
        trial = judge.trials.get("search")
        most = 3 * effort.refinements(len(trial.samples) if trial else 0)
        self.units = Units(self.work, ladder(self.work, self.budget), most)
        self.fitted: dict[Stored, Fitted] = {}
        self.measured_noise = np.zeros_like(self.units.size)
        self.noise = self.measured_noise
        # Infinite where a unit may not go, as when the arena would not hold it.
        self.barred = np.zeros_like(self.noise)
        self.overhead = 0.0
        self.steps = progress.Steps("Searching for the budget")
        self.file_sizes: dict[_Columns, int] = {}
        # Below 4 bits each byte buys much accuracy, so the search takes more pains.
        self.has_tables = any(precision.weights.table for precision in self.units.rungs)

    def run(self, built: Plan | None) -> _Candidate | None:
        units = self.units
        if not units.nodes:
            return self.accepted(self.deliver(self.choices, built))
        own, cost = self.builder.request.precision, self.cost
        cheapest_already = own in units.rungs and all(
            cost[:, units.rungs.index(own)] <= cost.min(1)
        )
        if cheapest_already and (found := self.accepted(self.deliver(self.choices, built))):
            return found
        asks_accuracy = self.budget.min_sqnr is not None or self.budget.max_drop is not None
        if self.has_tables and not asks_accuracy:
            self.bar_widening()
        self.fit_each_width()
        with self.noise_trial() as trial:
            self.measure_noise(trial)
        if self.has_tables and self.budget.max_size:
            self.measure_sizes(units.rungs.index(own))
        self.steps.expect(_STEPS_TO_DELIVER)
        if not asks_accuracy:
            return self.accepted(self.fitting(self.balance(), deliver=True))
        rates = self.rates()
        low, high = 0, len(rates) - 1
        self.steps.expect(high.bit_length())
        while low < high:
            middle = (low + high) // 2
            accurate = self.judge.is_accurate(self.fitting(rates[middle], deliver=False).measured)
            low, high = (low, middle) if accurate else (middle + 1, high)
        # Samples that the search never saw have the last word. Each miss doubles the stride.
        stride = max(1, len(rates) // 24)
        while not (found := self.accepted(self.fitting(rates[low], deliver=True))):
            if low == len(rates) - 1:
                break
            low, stride = min(low + stride, len(rates) - 1), 2 * stride
            self.steps.expect(_STEPS_TO_DELIVER)
        return found

    @property
    def cost(self) -> Array:
        """What is minimised, as a share of its least. The other measure breaks ties."""
        latency, size = (t / max(t.min(1).sum(), 1) for t in (self.units.latency, self.units.size))
        return size + 0.01 * latency if self.budget.optimize == "size" else latency + 0.01 * size

    def accepted(self, candidate: _Candidate) -> _Candidate | None:
        return candidate if self.judge.meets(candidate.measured) else None

    def bar_widening(self) -> None:
        """Beside the error of such narrow weights, wider activations gain next to nothing."""
        for unit, nodes in enumerate(self.units.nodes):
            if all(self.work.precision(node).activations == "int8" for node in nodes):
                self.barred[unit, self.units.wide] = np.inf

    def fit_each_width(self) -> None:
        """Fit every layer by itself at each width, so that candidates can mix the results."""
        samples = self.builder.samples
        if not samples or not self.choices.needs_samples:
            return
        for column, precision in enumerate(self.units.rungs):
            if precision.weights.narrow:
                choices = self.choosing((column,) * len(self.units.nodes))
                self.fitted |= encode(self.work, choices, samples.fit, independently=True)[1]

    def open_cells(self) -> list[tuple[int, int]]:
        return [(unit, column) for unit, column in np.argwhere(self.barred == 0).tolist()]

    def noise_trial(self) -> AbstractContextManager[Trial | None]:
        samples = self.builder.samples
        if self.has_tables and samples:
            # Errors this large flip a softmax on a few samples, which would then decide the order.
            return open_trial(self.builder.model, LITERT, samples.tune)
        return nullcontext(self.judge.trials.get("search"))

    def measure_noise(self, trial: Trial | None) -> None:
        """Each unit's noise at each precision, with the rest of the model at the most accurate."""
        units = self.units
        top = len(units.rungs) - 1

        def noise(columns: _Columns) -> float:
            assert trial is not None
            return float(min(10 ** (-trial.score(self.sketch(self.choosing(columns))) / 10), 1e3))

        measured = [c for c, p in enumerate(units.rungs[:top]) if p.weights.integer]
        cells = [(unit, column) for unit, column in self.open_cells() if column in measured]
        if trial:
            exact = (top,) * len(units.nodes)
            floor = noise(exact)
            for unit, column in progress.track(cells, "Measuring each layer", len(cells)):
                found = noise((*exact[:unit], column, *exact[unit + 1 :]))
                self.measured_noise[unit, column] = max(found - floor, 0.0)
        # Each step down the ladder counts for something, also where it was not measured.
        self.noise = self.measured_noise + 1e-9 * np.arange(top, -1, -1)
        if self.has_tables and not trial:
            # Every layer is then taken to lose 6 dB with each bit.
            self.noise += [4.0**-precision.weights.bits for precision in units.rungs]

    def measure_sizes(self, usual: int) -> None:
        """What each move adds to the file, with its tables, scales and conversions."""
        size, base, cells = self.units.size, (usual,) * len(self.units.nodes), self.open_cells()
        for unit, column in progress.track(cells, "Sizing each layer", len(cells)):
            moved = self.file_size((*base[:unit], column, *base[unit + 1 :]))
            size[unit, column] = size[unit, usual] + moved - self.file_size(base)

    def file_size(self, columns: _Columns) -> int:
        if columns not in self.file_sizes:
            self.file_sizes[columns] = exported(self.sketch(self.choosing(columns))).size
        return self.file_sizes[columns]

    def balance(self) -> float:
        usual, weight = self.cost.argmin(1), _NOISE_AGAINST_COST
        if self.has_tables and self.budget.max_size:
            usual[:] = self.units.rungs.index(self.builder.request.precision)
            weight = _NOISE_AGAINST_COST_WITH_TABLES
        typical = np.sum(self.noise[np.arange(len(self.noise)), usual])
        return weight / max(float(typical), 1e-6) * (self.budget.optimize != "size")

    def rates(self) -> list[float]:
        """The prices of noise at which the cheapest mixture changes, in rising order."""
        rates = np.geomspace(1e14, 1e-3, 600).tolist()
        return sorted({self.mixture(rate, exactly=False): rate for rate in rates}.values())

    def mixture(self, rate: float, exactly: bool) -> _Columns:
        room = (self.budget.max_size or math.inf) - self.overhead
        choose = cheapest_exactly if exactly else cheapest
        return choose(self.cost + rate * self.noise + self.barred, self.units.size, room)

    def fitting(self, rate: float, deliver: bool) -> _Candidate:
        """The mixture for this price of noise, tightened until its real file and arena fit."""
        if self.has_tables and self.budget.max_size:
            self.find_overhead(rate, self.budget.max_size)
        columns = self.mixture(rate, self.has_tables)
        for _ in range(_SIZE_TRIES + 3 * len(self.units.nodes)):
            choices = self.choosing(columns)
            candidate = self.judged(self.sketch(choices), choices, confirm=False)
            if deliver and self.judge.fits(candidate.measured):
                # Fitted in full, its tables may be of other sizes than the sketch's.
                candidate = self.deliver(choices, None)
            candidate = replace(candidate, columns=columns)
            if self.judge.fits(candidate.measured):
                break
            self.tighten(columns, candidate.measured)
            if columns == (columns := self.mixture(rate, self.has_tables)):
                break
            self.steps.expect(1)
        return candidate

    def find_overhead(self, rate: float, max_size: int) -> None:
        """The least with which the file fits. It differs between mixtures, so their files tell."""
        low, high = 0.0, float(max_size)
        while high - low > _OVERHEAD_STEP * max_size:
            self.overhead = (low + high) / 2
            fits = self.file_size(self.mixture(rate, exactly=True)) <= max_size
            low, high = (low, self.overhead) if fits else (self.overhead, high)
        self.overhead = high

    def tighten(self, columns: _Columns, measured: Measured) -> None:
        if measured.size > (self.budget.max_size or math.inf):
            estimate = self.units.size[np.arange(len(columns)), columns].sum()
            self.overhead = max(self.overhead, measured.size - estimate) + 64
        elif found := self.units.to_bar_for_arena(columns):
            self.barred[found] = np.inf

    def choosing(self, columns: _Columns) -> Choices:
        return self.choices.setting(self.units.precisions(columns), FOR_THE_BUDGET)

    def sketch(self, choices: Choices) -> Plan:
        return encode(self.work, choices, known=self.fitted)[0]

    def deliver(self, choices: Choices, built: Plan | None) -> _Candidate:
        plan = built or encode(self.work, choices, self.builder.fit_to)[0]
        return self.judged(plan, choices, confirm=True)

    def judged(self, plan: Plan, choices: Choices, confirm: bool) -> _Candidate:
        self.steps.begin()
        measured = self.judge.measure(plan, confirm)
        cost = relative_cost(self.work.request.target, plan)
        log.debug("%s at a cost of %.2f", measured, cost)
        precisions = tuple(layer.precision for layer in plan.layers.values())
        self.tried.append(Attempt((self, precisions), measured, cost, confirm))
        return _Candidate(plan, choices, measured)
