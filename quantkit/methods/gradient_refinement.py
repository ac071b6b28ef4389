"""Go on from compensated rounding by gradient, for as long as the tuning samples gain."""

import logging
import math
from collections.abc import Callable, Collection
from typing import Any

from quantkit import progress
from quantkit.execution.failure import HostFailure, RuntimeFailure, one_line
from quantkit.execution.worker import Worker
from quantkit.gradients.lesson import Lesson, Refined
from quantkit.methods.compensated_rounding import COMPENSATED_ROUNDING
from quantkit.methods.method import Method, Price, has_narrow_weights

log = logging.getLogger(__name__)

# The tuning samples are run so many times. The rate falls throughout, so gains come late.
_CHECKS, _PATIENCE = 12, 9
_TIMEOUT_S = 3600


def _refine(lesson_for: Callable[[Collection[str]], Lesson]) -> list[Refined] | None:
    worker = Worker()

    def call(method: str, *arguments: object) -> Any:
        outcome, value = worker.call(method, arguments, _TIMEOUT_S)
        if outcome in ("hung", "killed"):
            raise HostFailure(
                f"TensorFlow stopped while refining weights: {value} Try again when the machine "
                "has more to spare, or use --effort standard."
            )
        if outcome != "result":
            raise RuntimeFailure(f"TensorFlow failed ({one_line(value)[-200:]})")
        return value

    try:
        call("host", "quantkit.gradients.training")
        lesson = lesson_for(call("ops"))
        least, best, last_gain = call("begin", lesson), None, 0
        log.debug("An error of %.5f before %d steps", least, lesson.steps)
        for check in progress.track(range(1, _CHECKS + 1), "Refining weights", _CHECKS):
            steps = check * lesson.steps // _CHECKS - (check - 1) * lesson.steps // _CHECKS
            error = call("advance", steps)
            log.debug("An error of %.5f", error)
            if not math.isfinite(error) and not best:
                raise RuntimeFailure("the model's gradients are not finite")
            if error < least:
                least, best, last_gain = error, call("result"), check
            elif check - last_gain >= _PATIENCE:
                break
        return best
    finally:
        worker.stop()


GRADIENT_REFINEMENT = Method(
    "gradient-refinement",
    Price.SLOW_TO_PLAN,
    lambda work: (
        work.request.effort == "max" and has_narrow_weights(work) and not work.request.budget
    ),
    needs=(COMPENSATED_ROUNDING.name,),
    refine=_refine,
)
