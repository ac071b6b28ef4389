"""What the search and the planner know of a method."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import IntEnum

from numpy.random import Generator

from quantkit.gradients.lesson import Lesson, Refined
from quantkit.ir import Array
from quantkit.mathematics.moments import Moments
from quantkit.mathematics.rounding import Grid, Rounded
from quantkit.precision import Precision
from quantkit.working.copy import TensorLimits, WorkingCopy
from quantkit.working.weight_layers import WeightLayer


class Price(IntEnum):
    """The search tries the cheapest first, and asks more of the dearer."""

    FREE = 0
    # It may add a few elementwise ops.
    SMALL_OPS = 1
    # It cuts off values that the model may need.
    CLIPS = 2
    # It makes the file slower.
    SLOWER_FILE = 3
    # It costs the file nothing, but takes long, so only the finalists get it.
    SLOW_TO_PLAN = 4


@dataclass(frozen=True)
class Method:
    # Saved plans hold it, so it is never removed or given another meaning.
    name: str
    price: Price = Price.FREE
    # Whether it is worth a trial on this model.
    applies: Callable[[WorkingCopy], bool] = lambda work: True
    # The recipes in which it is safe with no trial: with --effort fast, or with no samples.
    safe_untried: Callable[[Precision], bool] = lambda precision: False
    # The methods that it is of no use without.
    needs: tuple[str, ...] = ()
    # It is always on beside wider types, where the larger error had hidden its effect.
    with_wide_types: bool = False

    # What it does at each step of the planner, if anything.
    # Edits the float model, keeps its outputs and statistics true, and credits the layers changed.
    rescale: Callable[[WorkingCopy], None] | None = None
    limit_ranges: Callable[[WorkingCopy, TensorLimits], None] | None = None
    # Rounds a matrix without samples, or gives None to leave it.
    round_weights: Callable[[Array, Grid], Rounded | None] | None = None
    # Rounds it from the moments of its inputs, so it needs samples. The flag asks for more effort.
    fit_weights: Callable[[Moments, Grid, bool], Rounded] | None = None
    # Makes another sample's input out of one, for those moments.
    vary: Callable[[Array, Generator], Array] | None = None
    # Improves what was fitted, or gives None. It asks for a lesson with the ops that it knows.
    refine: Callable[[Callable[[Collection[str]], Lesson]], list[Refined] | None] | None = None
    # What to add to a layer's bias, given how its weights were rounded.
    correct_bias: Callable[[WorkingCopy, WeightLayer, Rounded], Array | None] | None = None

    @property
    def only_rescales(self) -> bool:
        return not (
            self.limit_ranges or self.round_weights or self.fit_weights or self.correct_bias
        )


def has_narrow_weights(work: WorkingCopy) -> bool:
    return any(layer.precision.weights.narrow for layer in work.layers.values())


def is_static(work: WorkingCopy) -> bool:
    return work.request.precision.static
