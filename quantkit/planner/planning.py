"""From a model and a request to a plan: calibrate, choose methods, build."""

from dataclasses import replace

from quantkit import progress
from quantkit.calibrator import Statistics
from quantkit.data import Splits
from quantkit.errors import QuantkitError
from quantkit.ir import Model
from quantkit.plan import Plan
from quantkit.planner.assign.precisions import check_integer_only
from quantkit.planner.budget import meet_budget
from quantkit.planner.calibration import Calibration
from quantkit.planner.choices import Choices
from quantkit.planner.mixture import choose_default
from quantkit.planner.notes import add_notes, dropped_notes, untried_note
from quantkit.planner.pinned import lacking_notice, leaves_nothing_free, pin_notes
from quantkit.planner.prepare import ADDING_TENSORS, FUSION_NAMES, prepare
from quantkit.planner.proposal import Evidence, Proposal
from quantkit.planner.search.effort import Effort
from quantkit.planner.search.extremes import extreme_samples
from quantkit.planner.stored.plan_file import SavedPlan, describe
from quantkit.precision import FLOAT, INT8
from quantkit.working.pinned_ranges import has_all_ranges
from quantkit.working.request import Request


def make_plan(
    model: Model,
    request: Request,
    data: Splits | None,
    stats: Statistics | None,
    saved: SavedPlan | None = None,
    calibration: Calibration | None = None,
) -> Plan:
    """Calibrates on `data` unless `stats` are given. A `saved` plan takes the search's place.

    Both must be those of this model, and `request` must have the saved plan applied.
    """
    precisions = {request.precision, *(r.precision for r in request.rules.values() if r.precision)}
    precisions |= set(saved.choices.precisions.values()) if saved else set()
    needs_ranges = any(precision.static for precision in precisions)
    rounds = bool(request.budget) or any(precision.weights.integer for precision in precisions)
    searches = rounds and request.effort != "fast" and not saved

    half = request.target.computes_in_float16
    # The float recipe only converts, so that its file can serve as a yardstick.
    fusions = FUSION_NAMES if request.budget or half or precisions != {FLOAT} else ()
    fusions = saved.choices.fusions if saved else fusions
    notes: list[str] = []
    if saved and stats is not None and (adding := ADDING_TENSORS.intersection(fusions)):
        lack = f"the fusion of {min(adding)} adds tensors that the statistics have no range for"
        if not data:
            raise QuantkitError(f"In the plan {saved.path}, {lack}. Give --data.")
        notes.append(f"The samples were calibrated again, since in this plan {lack}.")
        stats = None
    # The default chooses on a model that was prepared for int8, and its plans name those layers.
    prepared_for = replace(request, precision=INT8) if request.chooses else request
    prepared = prepare(model, prepared_for, fusions, stats_given=stats is not None)
    if needs_ranges and not data and stats is None and not has_all_ranges(prepared.model):
        lack = lacking_notice(prepared.model, prepared=True)
        raise QuantkitError(
            f"Quantized activations need samples. Give --data or --stats. {lack}".strip()
        )
    may_change = request.budget or request.chooses or request.per_tensor or saved
    settled = not may_change and leaves_nothing_free(prepared.model, needs_ranges)
    effort = Effort(prepared.model, request)
    samples = data.tuning_on(effort.tuning) if data and (half or (rounds and not settled)) else None
    for_search, given = stats, stats is not None
    if samples and stats is None:
        for_search, stats = (calibration or Calibration()).run(prepared, samples, apart=searches)
    extremes = extreme_samples(samples.seen, None if given else stats) if samples else []
    evidence = Evidence(prepared.model, samples, stats, for_search, extremes)
    if request.integer_only:
        check_integer_only(evidence.builder(request).working_copy(Choices()).layers.values())
    progress.report("Planning")
    if saved or not rounds:
        proposal = Proposal(evidence.builder(request), saved.choices if saved else Choices())
    elif settled:
        proposal = replace(evidence.untried(request), choices=Choices())
    elif request.chooses:
        proposal = choose_default(evidence, request)
    elif request.budget:
        proposal = meet_budget(evidence, request, effort)
    else:
        proposal = evidence.searched(evidence.untried(request))
    plan, choices = proposal.built(), proposal.choices
    builder, request = proposal.builder, proposal.builder.request
    notes += [*proposal.notes, *dropped_notes(proposal.dropped, plan)]
    if request.integer_only:
        check_integer_only(plan.layers.values())
    plan.recipe, plan.extreme_samples = request.precision, extremes
    plan.warnings += stats.warnings if stats else []
    if rounds and not settled and (not data or request.effort == "fast"):
        notes.append(untried_note(builder.probed_copy(choices), choices, has_samples=bool(data)))
    plan.notes += (
        prepared.notes + notes + pin_notes(prepared.model, request, bool(samples or stats))
    )
    add_notes(plan, request, data)
    from_budget = saved.from_budget if saved else bool(request.budget)
    choices = replace(choices, fusions=prepared.fusions)
    plan.saved = lambda: describe(model, request, choices, plan, from_budget)
    return plan
