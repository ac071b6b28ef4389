"""Give a recipe with narrow weights more bits where they do the outputs most good."""

from quantkit.planner.builder import PlanBuilder
from quantkit.planner.choices import Choices
from quantkit.planner.search.trial import Trial
from quantkit.planner.widths import dynamic, static
from quantkit.precision import DYNAMIC_INT4

# One trial for each matrix costs less than a refinement, which rounds every weight again.
_TRIALS_OF_A_REFINEMENT = 6


def choose_widths(
    builder: PlanBuilder, choices: Choices, trial: Trial, refinements: int
) -> Choices:
    """A budget makes its own choice."""
    precision, trials = builder.request.precision, refinements * _TRIALS_OF_A_REFINEMENT
    if builder.request.budget or not precision.weights.narrow:
        return choices
    if precision.static:
        return static.spare_harmful_layers(builder, choices, trial, trials)
    return (
        dynamic.mix_formats(builder, choices, trial, trials)
        if precision == DYNAMIC_INT4
        else choices
    )
