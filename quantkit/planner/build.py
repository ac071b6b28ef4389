"""Build the plan that a set of choices stands for."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from quantkit import numerics, progress
from quantkit.calibrator import Statistics, calibrate
from quantkit.data import Dataset, Splits
from quantkit.data.splits import at_most
from quantkit.errors import QuantkitError
from quantkit.ir import Model, Node, check
from quantkit.methods.ranges import MIN_MAX
from quantkit.plan import Plan
from quantkit.planner import choices as named
from quantkit.planner import recurrent
from quantkit.planner.activations import encode_activations
from quantkit.planner.choices import Choices
from quantkit.planner.constants import encode_float_constants
from quantkit.planner.draft import Draft
from quantkit.planner.effort import Effort
from quantkit.planner.fitting import fit_weights
from quantkit.planner.islands import find_islands
from quantkit.planner.kernel import Kernel
from quantkit.planner.needs import Needs
from quantkit.planner.observed import Observed
from quantkit.planner.precisions import assign_precisions, override_precisions, wider
from quantkit.planner.request import Request
from quantkit.planner.transforms.equalize import equalize
from quantkit.planner.transforms.gates import split_gates
from quantkit.planner.transforms.lookups import gathers_to_lookups
from quantkit.planner.transforms.masks import soften_masks
from quantkit.planner.transforms.pools import pools_to_means
from quantkit.planner.transforms.respell import respell
from quantkit.planner.transforms.smooth import smooth, split_common_rows
from quantkit.planner.weights import Fitted, WeightEncoder


class Builder:
    """`model` is canonical, and `stats` describe it. With no samples, nothing is probed again."""

    def __init__(
        self, model: Model, request: Request, stats: Statistics | None, samples: Splits | None
    ) -> None:
        self.model, self.request, self.samples = model, request, samples
        self._latest: tuple[Choices, Draft] | None = None
        self.islands = {island.name: island for island in find_islands(model)}
        self._observed = {name: Observed.of(seen) for name, seen in (stats or {}).items()}
        self._split_rows: dict[str, Observed] = {}
        for node in model.nodes():
            # Calibration sees few of a table's rows.
            table = node.input(0).data if node.op in ("GATHER", "GATHER_ND") else None
            if table is not None and node.name in self._observed:
                interval = Observed.of_constant(table).interval
                self._observed[node.name] = Observed(interval, self._observed[node.name].channels)

    @property
    def fit_to(self) -> Dataset | None:
        return self.samples.fit if self.samples else None

    @property
    def can_widen(self) -> bool:
        return bool(self.islands) and wider(self.request) != self.request.precision

    def layers_by_crest(self) -> list[str]:
        """The weight layers, from the one whose input or output peaks highest above its median."""
        crests = {
            kernel.node.name: max(self._observed[t.name].crest() for t in edges)
            for kernel in filter(None, map(Kernel.multiplying, self.model.nodes()))
            if (edges := [t for t in (kernel.source, kernel.output) if t.name in self._observed])
        }
        return sorted(crests, key=crests.__getitem__, reverse=True)

    def plan(self, choices: Choices) -> Plan:
        return encode(self.probed_draft(choices), choices, self.fit_to)[0]

    def probed_draft(self, choices: Choices) -> Draft:
        """With the histograms that the choices need. Probing is slow, so the latest is kept."""
        key = choices.without(named.COMPENSATED_ROUNDING)
        if self._latest is None or self._latest[0] != key:
            self._latest = key, self.draft(choices)
            if choices.needs_histograms:
                self.probe_again(self._latest[1])
        return self._latest[1]

    def draft(self, choices: Choices) -> Draft:
        """The rescaled float model, with a precision for each layer."""
        draft = Draft(self.model.copy(), self.request, dict(self._observed))
        if unknown := choices.widened - self.islands.keys():
            raise QuantkitError(
                f"The plan widens {min(unknown)!r}, which starts no island of this model. "
                "Remove that entry, or make a new plan."
            )
        islands = [self.islands[name] for name in sorted(choices.widened)]
        wide = {name for island in islands for name in island.tensors}
        respell(draft)
        assign_precisions(draft, choices.wide_layers.union(*(island.nodes for island in islands)))
        gathers_to_lookups(draft)
        for method, transform in (
            (named.CONSUMER_LIMITS, soften_masks),
            (named.POOL_AS_MEAN, pools_to_means),
            (named.GATE_SPLITTING, split_gates),
            (named.EQUALIZATION, equalize),
        ):
            if method in choices.methods:
                transform(draft)
                check(draft.model, after=method)
        if named.SMOOTHING in choices.methods:
            wide |= self._split_common_rows(draft, wide)
            smooth(draft, Needs(draft, choices), wide)
            check(draft.model, after=named.SMOOTHING)
        _add_operands(draft, with_statistics=bool(self._observed))
        return draft

    def probe_again(self, draft: Draft) -> None:
        """Give histograms back to the tensors that rescaling left without."""
        stale = [name for name, seen in draft.observed.items() if seen.histogram is None]
        stale = [name for name in stale if draft.observed[name] is not self._observed.get(name)]
        if stale and self.samples:
            for name, seen in self._measure(draft, stale).items():
                draft.observed[name] = replace(draft.observed[name], histogram=seen.histogram)

    def _split_common_rows(self, draft: Draft, wide: set[str]) -> set[str]:
        names = split_common_rows(draft, wide) if self.samples else []
        if unknown := [name for name in names if name not in self._split_rows]:
            self._split_rows |= self._measure(draft, unknown)
        draft.observed |= {name: self._split_rows[name] for name in names}
        return set(names)

    def _measure(self, draft: Draft, names: Collection[str]) -> dict[str, Observed]:
        if not self.samples:
            return {}
        with progress.listen(None):
            data = at_most(self.samples.fit, Effort(self.model, self.request).probing)
            stats = calibrate(draft.model, data, storable=False)
        return {name: Observed.of(stats[name]) for name in names if name in stats}


def encode(
    draft: Draft,
    choices: Choices,
    fit_to: Dataset | None = None,
    independently: bool = False,
    known: Mapping[tuple[Node, str], Fitted] | None = None,
) -> tuple[Plan, dict[Node, Fitted]]:
    """The plan, and the weights that were fitted. The draft is left as it is.

    Weights are fitted to the samples given, or else taken from `known`, by node and precision, or
    rounded to nearest. Fitted `independently`, a layer does not make up for those before it.
    """
    draft = draft.with_layers(override_precisions(draft, choices))
    plan, needs = Plan(draft.model, draft.layers), Needs(draft, choices)
    encode_activations(plan, draft, needs)
    for node, layer in plan.layers.items():
        if layer.precision.static and node.op in recurrent.RECURRENT_OPS:
            recurrent.encode_recurrent(plan, draft, node)
        _credit_ranges(draft, needs, node)
    encoder = WeightEncoder(plan, draft, choices)
    fitted: dict[Node, Fitted] = {}
    if fit_to and named.COMPENSATED_ROUNDING in choices.methods:
        fitted = fit_weights(plan, encoder, draft.request, fit_to, independently)
    for node, kernel in encoder.kernels.items():
        if node not in fitted:
            earlier = (known or {}).get((node, draft.precision(node).name))
            usable = earlier and encoder.can_reuse(kernel, earlier)
            encoder.store(kernel, earlier if earlier and usable else encoder.nearest(kernel))
    encode_float_constants(plan)
    return plan, fitted


def _add_operands(draft: Draft, with_statistics: bool) -> None:
    """Add what the quantized kernels need, whichever precision a layer ends up with."""
    for node, layer in draft.layers.items():
        if node.op in recurrent.LSTMS and with_statistics:
            recurrent.add_intermediates(draft, node)
        if node.op == "FULLY_CONNECTED" and layer.precision.dynamic:
            node.options["asymmetric_quantize_inputs"] = True
        kernel = Kernel.multiplying(node)
        # Corrections need a bias, and without one the int16 kernels add up in 32 bits.
        if kernel and with_statistics and node.optional_input(kernel.spec.bias) is None:
            kernel.set(draft, bias=np.zeros(len(kernel.bias)))


def _credit_ranges(draft: Draft, needs: Needs, node: Node) -> None:
    if not draft.precision(node).static:
        return
    for tensor in node.outputs:
        if (observed := draft.observed.get(tensor.name)) is None:
            continue
        if observed.histogram and needs.method(tensor) != MIN_MAX:
            draft.credit(node, needs.method(tensor))
        if numerics.clamp(observed.interval, needs.limit(tensor)) != observed.interval:
            draft.credit(node, named.CONSUMER_LIMITS)
