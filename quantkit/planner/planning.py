"""From a model and a request to a plan: calibrate, choose methods, build."""

import math
from collections import Counter
from dataclasses import replace

from quantkit import progress
from quantkit.calibrator import Statistics, calibrate
from quantkit.data import Dataset
from quantkit.errors import QuantkitError
from quantkit.ir import Model
from quantkit.ops import weight_tensor
from quantkit.plan import Plan
from quantkit.planner import choices as named
from quantkit.planner.build import Builder, encode
from quantkit.planner.choices import Choices
from quantkit.planner.notes import add_notes
from quantkit.planner.precisions import check_integer_only
from quantkit.planner.request import Request
from quantkit.planner.search import Search
from quantkit.planner.transforms.canonical import canonical_copy
from quantkit.planner.trial import open_trial
from quantkit.precision import FLOAT, FP16

# Sizes of the search, in multiply-accumulates: for one candidate, and for one step's candidates.
_WORK_OF_A_TRIAL, _WORK_OF_A_STEP = 6e10, 1e12
# Encoding, writing and loading a weight takes about as long as this many.
_WORK_OF_A_WEIGHT = 1500


def make_plan(
    model: Model, request: Request, data: Dataset | None, stats: Statistics | None
) -> Plan:
    """Calibrates on `data` unless `stats` are given."""
    precisions = {request.precision, *(r.precision for r in request.rules.values() if r.precision)}
    edges_quantized = {request.input_type, request.output_type} != {"float32"}
    needs_ranges = edges_quantized or any(precision.static for precision in precisions)
    rounds = not precisions <= {FLOAT, FP16}
    if needs_ranges and not data and stats is None:
        raise QuantkitError(
            "Quantized activations need samples to find their ranges. Pass --data or --stats, or "
            "use a recipe that needs neither, such as dynamic-int8, with float inputs and outputs."
        )
    if stats is not None:
        stats.check_matches(model)
    model = canonical_copy(model)

    if data and rounds and request.effort != "fast":
        plan = _searched_plan(model, request, data, stats)
    else:
        if data and stats is None and (rounds or needs_ranges):
            stats = calibrate(model, data, request.state_pairs, request.custom_op_libraries)
        progress.report("Planning")
        plan = Builder(model, request, stats, None).plan(_untried_choices(request, rounds, stats))
        plan.warnings += stats.warnings if stats else []
    if request.integer_only:
        check_integer_only(plan.layers.values())
    add_notes(plan, request, has_samples=bool(data))
    return plan


def _untried_choices(request: Request, rounds: bool, stats: Statistics | None) -> Choices:
    """The methods that are safe with no trial."""
    if not rounds:
        return Choices()
    choices = Choices().using(
        named.CONSUMER_LIMITS, named.POOL_AS_MEAN, named.SCALE_SEARCH, named.BIAS_CORRECTION
    )
    return choices if request.precision.static else choices.using(named.EQUALIZATION)


def _searched_plan(model: Model, request: Request, data: Dataset, stats: Statistics | None) -> Plan:
    scale = 4 if request.effort == "max" else 1
    work, weights = _work(model)
    most = int(min(max(scale * _WORK_OF_A_TRIAL / work, 8), 512))
    fit, tuning = data.split(0.2, most, model.has_state() or bool(request.state_pairs))
    tuning = tuning or fit
    searched = stats
    if stats is None:
        searched = stats = calibrate(model, fit, request.state_pairs, request.custom_op_libraries)
        if tuning is not fit:
            with progress.listen(None):
                rest = calibrate(model, tuning, request.state_pairs, request.custom_op_libraries)
            stats = stats.merge(rest)
    assert stats is not None

    with open_trial(model, request, tuning) as trial:
        each = work * len(trial.samples) + weights * _WORK_OF_A_WEIGHT
        refinements = int(min(max(_WORK_OF_A_STEP / each, 4), 24)) * scale
        choices = Search(Builder(model, request, searched, fit), trial, refinements).run()

        builder = Builder(model, request, stats, data)
        draft = builder.draft(choices)
        if choices.needs_histograms:
            builder.probe_again(draft)
        candidates = [
            encode(draft, choices.using(named.COMPENSATED_ROUNDING), fit)[0],
            encode(draft, choices)[0],
            builder.plan(Choices()),
        ]
        scores = [trial.score(plan) for plan in candidates]
        import logging

        logging.getLogger(__name__).debug("final %s", scores)
        plan = candidates[scores.index(max(scores))]
    plan.warnings += stats.warnings
    return plan


def _work(model: Model) -> tuple[float, int]:
    """The multiply-accumulates of one call, and the number of weights."""
    work, weights = 1.0, 0
    for node in model.nodes():
        if node.outputs:
            shape = node.outputs[0].shape or ()
            values = math.prod(s if s >= 0 else 64 if axis else 1 for axis, s in enumerate(shape))
            tensor = weight_tensor(node)
            size = math.prod(tensor.allocated_shape) if tensor else 0
            weights += size
            multiplies = node.op != "EMBEDDING_LOOKUP" and shape and shape[-1] > 0
            work += values * (20 + (size / shape[-1] if multiplies else 0))
    return work, weights
