"""Build the plan that a set of choices stands for: assign, rescale, ranges, scales, weights."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from quantkit import progress
from quantkit.calibrator import Statistics, calibrate
from quantkit.data import Dataset, Splits
from quantkit.data.splits import at_most
from quantkit.errors import QuantkitError
from quantkit.ir import Model, check
from quantkit.methods import METHODS, methods_named
from quantkit.methods.method import Price
from quantkit.plan import Plan
from quantkit.planner.assign.for_speed import assign_for_speed
from quantkit.planner.assign.islands import find_islands
from quantkit.planner.assign.lookups import gathers_to_lookups
from quantkit.planner.assign.pointwise import dense_to_pointwise
from quantkit.planner.assign.precisions import assign_precisions, override_precisions
from quantkit.planner.assign.respell import respell
from quantkit.planner.choices import Choices
from quantkit.planner.notes import aside_notes
from quantkit.planner.ranges import Ranges
from quantkit.planner.scales.solver import encode_activations
from quantkit.planner.search.effort import Effort
from quantkit.planner.weights import recurrent
from quantkit.planner.weights.constants import encode_float_constants
from quantkit.planner.weights.encoder import Fitted, Stored, WeightEncoder
from quantkit.planner.weights.fitting import WeightFitter
from quantkit.planner.weights.half_biases import halve_convolution_biases
from quantkit.planner.weights.pinned import store_pinned_weights
from quantkit.planner.weights.refinement import refined
from quantkit.working.copy import WorkingCopy
from quantkit.working.moved_ranges import fill_moved_ranges
from quantkit.working.observed import Observed
from quantkit.working.pinned_ranges import has_all_ranges, known_ranges, pinned_ranges
from quantkit.working.request import Request
from quantkit.working.weight_layers import WeightLayer


class _Built(NamedTuple):
    choices: Choices
    work: WorkingCopy
    plan: Plan
    fitted: dict[Stored, Fitted]


class PlanBuilder:
    """`model` is prepared, and `stats` describe it. With no samples, nothing is probed again."""

    def __init__(
        self, model: Model, request: Request, stats: Statistics | None, samples: Splits | None
    ) -> None:
        self.model, self.request, self.samples = model, request, samples
        self._latest: tuple[Choices, WorkingCopy] | None = None
        # What a refinement may yet start from.
        self._fits: list[_Built] = []
        self.islands = {island.name: island for island in find_islands(model)}
        self._observed = {name: Observed.of(seen) for name, seen in (stats or {}).items()}
        for name, known in known_ranges(model).items():
            self._observed.setdefault(name, Observed(known.interval))
        for name, pinned in pinned_ranges(model).items():
            # With no histogram, no range method can move it.
            self._observed[name] = Observed(pinned.interval, self._observed[name].channels)
        # Whether the source gives every activation its range.
        self.ranges_are_pinned = has_all_ranges(model)
        # Of the tensors that methods add.
        self._added: dict[str, Observed] = {}
        for node in model.nodes():
            # Calibration sees few of a table's rows.
            table = node.input(0).data if node.op in ("GATHER", "GATHER_ND") else None
            if table is not None and node.name in self._observed:
                interval = Observed.of_constant(table).interval
                self._observed[node.name] = Observed(interval, self._observed[node.name].channels)
        fill_moved_ranges(model, self._observed)

    @cached_property
    def effort(self) -> Effort:
        return Effort(self.model, self.request)

    @property
    def fit_to(self) -> Dataset | None:
        return self.samples.fit if self.samples else None

    @property
    def can_widen(self) -> bool:
        return bool(self.islands) and self.request.wide != self.request.precision

    def layers_by_crest(self) -> list[str]:
        """The weight layers, from the one whose input or output peaks highest above its median."""
        crests = {
            layer.node.name: max(self._observed[t.name].crest() for t in edges)
            for layer in filter(None, map(WeightLayer.multiplying, self.model.nodes()))
            if (edges := [t for t in (layer.source, layer.output) if t.name in self._observed])
        }
        return sorted(crests, key=crests.__getitem__, reverse=True)

    def plan(self, choices: Choices) -> Plan:
        refiners = [method for method in METHODS.values() if method.refine]
        start = choices.without(*(method.name for method in refiners))
        built = next((built for built in self._fits if built.choices == start), None)
        if built is None:
            work = self.probed_copy(start)
            built = _Built(start, work, *encode(work, start, self.fit_to))
            if built.fitted and any(method.applies(work) for method in refiners):
                self._fits.append(built)
        _, work, plan, fitted = built
        for method in refiners:
            if method.name in choices.methods and self.samples:
                plan = refined(plan, work, fitted, method, self.samples)
        return plan

    def probed_copy(self, choices: Choices) -> WorkingCopy:
        """With the histograms that the choices need. Probing is slow, so the latest is kept."""
        key = choices.without(
            *(name for name in METHODS if METHODS[name].price == Price.SLOW_TO_PLAN)
        )
        if self._latest is None or self._latest[0] != key:
            self._latest = key, self.working_copy(choices)
            if choices.needs_histograms:
                self.probe_again(self._latest[1])
        return self._latest[1]

    def working_copy(self, choices: Choices) -> WorkingCopy:
        """Steps 1 and 2: a precision for each layer, and the float model rescaled."""
        if unknown := choices.widened - self.islands.keys():
            raise QuantkitError(
                f"The plan widens {min(unknown)!r}, which starts no island of this model. "
                "Remove that entry, or make a new plan."
            )
        islands = [self.islands[name] for name in sorted(choices.widened)]
        methods = methods_named(choices.methods)
        work = WorkingCopy(
            self.model.copy(),
            self.request,
            dict(self._observed),
            wide={name for island in islands for name in island.tensors},
            measure=self._measure_new if self.samples else None,
            limiters=[method.limit_ranges for method in methods if method.limit_ranges],
        )
        respell(work)
        assign_precisions(work, choices.wide_layers.union(*(island.nodes for island in islands)))
        gathers_to_lookups(work)
        slow = [node for node, layer in work.layers.items() if layer.name in self.request.for_speed]
        assign_for_speed(work, slow, static=False)
        for method in methods:
            if method.rescale:
                method.rescale(work)
                check(work.model, after=method.name)
        # Until now these counted as int8, since the layers around them still round their values.
        assign_for_speed(work, slow, static=True)
        dense_to_pointwise(work)
        # It refers to this builder, which keeps its latest copy: a cycle would hold the weights.
        work.measure = None
        _add_operands(work, with_statistics=bool(self._observed))
        return work

    def probe_again(self, work: WorkingCopy) -> None:
        """Give histograms back to the tensors that rescaling left without."""
        stale = [name for name, seen in work.observed.items() if seen.histogram is None]
        stale = [name for name in stale if work.observed[name] is not self._observed.get(name)]
        if stale and self.samples:
            most, fit = self.effort.for_histograms, self.samples.fit
            weight = len(fit) / len(at_most(fit, most))
            for name, seen in self._measure(work, stale, most).items():
                work.observed[name] = work.observed[name].spread_as(seen, weight)

    def _measure_new(self, work: WorkingCopy, names: Collection[str]) -> dict[str, Observed]:
        if unknown := [name for name in names if name not in self._added]:
            self._added |= self._measure(work, unknown, self.effort.probing)
        return {name: self._added[name] for name in names if name in self._added}

    def _measure(self, work: WorkingCopy, names: Collection[str], most: int) -> dict[str, Observed]:
        if not self.samples:
            return {}
        with progress.listen(None):
            stats = calibrate(work.model, at_most(self.samples.fit, most), storable=False)
        return {name: Observed.of(stats[name]) for name in names if name in stats}


def encode(
    work: WorkingCopy,
    choices: Choices,
    fit_to: Dataset | None = None,
    independently: bool = False,
    known: Mapping[Stored, Fitted] | None = None,
) -> tuple[Plan, dict[Stored, Fitted]]:
    """Steps 3 to 5: the plan, and the weights that were fitted. The copy is left as it is.

    Weights are fitted to the samples given, or else taken from `known`, or rounded without samples.
    With `independently`, only narrow layers are fitted, and none makes up for those before it.
    """
    work = work.with_layers(override_precisions(work, choices))
    plan, ranges = Plan(work.model, work.layers), Ranges(work, choices)
    encode_activations(plan, work, ranges)
    for node in (node for node in work.layers if work.precision(node).static):
        if node.op in recurrent.RECURRENT_OPS:
            recurrent.encode_recurrent(plan, work, node)
        ranges.credit(node)
    methods = methods_named(choices.methods)
    encoder, fitted = WeightEncoder(plan, work, methods), {}
    store_pinned_weights(encoder)
    varier = next((method for method in methods if method.vary), None)
    if fit_to and (method := next((m for m in methods if m.fit_weights), None)):
        fitted = WeightFitter(encoder, method, fit_to, independently, varier).run()
    for stored in (stored for stored in encoder.readers if stored not in fitted):
        earlier = (known or {}).get(stored)
        usable = earlier and encoder.can_reuse(stored, earlier)
        encoder.store(stored, earlier if earlier and usable else encoder.without_samples(stored))
    encode_float_constants(plan, work.parameters)
    halve_convolution_biases(plan, work.request.target)
    costs = work.request.target.costs
    plan.as_dense = {n for n in work.layers if costs.saved_as_dense(n, work.precision(n))}
    plan.notes += work.notes + aside_notes(work)
    plan.warnings += work.warnings
    return plan, fitted


def _add_operands(work: WorkingCopy, with_statistics: bool) -> None:
    """Add what the quantized kernels need, whichever precision a layer ends up with."""
    for node, layer in work.layers.items():
        if node.op in recurrent.LSTMS and with_statistics:
            recurrent.add_intermediates(work, node)
        if node.op == "FULLY_CONNECTED" and work.request.target.is_hybrid(layer.precision):
            node.options["asymmetric_quantize_inputs"] = True
        weighted = WeightLayer.multiplying(node)
        # Corrections need a bias, and without one the int16 kernels add up in 32 bits.
        if weighted and with_statistics and node.optional_input(weighted.spec.bias) is None:
            weighted.set_bias(work, np.zeros(len(weighted.bias)))
