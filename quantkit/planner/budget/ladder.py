"""The precisions that a budget may give a layer."""

from quantkit.precision import DYNAMIC_INT8, FLOAT, FP16, INT8, INT16X8, WEIGHTS_INT8, Precision
from quantkit.working.copy import WorkingCopy
from quantkit.working.request import Budget


def ladder(work: WorkingCopy, budget: Budget) -> list[Precision]:
    """The precisions worth trying, from least to most accurate."""
    request = work.request
    size_matters = budget.max_size is not None or budget.optimize == "size"
    # Where int16 is slower than float, it is of use only when float is forbidden.
    own, known = request.precision, request.target.precisions
    rungs = [INT8, *[INT16X8] * (request.integer_only or request.target.slow_float)]
    rungs = rungs if own.static else [DYNAMIC_INT8]
    if size_matters or own.weights.narrow:
        narrow = [p for p in known if p.weights.narrow and p.without_narrow_weights == rungs[0]]
        # Tables need an op that the app must register, so the recipe must be one that has them.
        narrow = [p for p in narrow if own.weights.table or not p.weights.table]
        rungs = sorted(narrow, key=lambda precision: precision.weights.stored_bits) + rungs
    if not request.integer_only:
        rungs += [WEIGHTS_INT8] * size_matters + [FP16, FLOAT]
    return [precision for precision in rungs if precision in known]
