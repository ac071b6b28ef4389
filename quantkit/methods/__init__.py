"""The accuracy methods: one file for each, and their table."""

from collections.abc import Collection

from quantkit.methods.bias_correction import BIAS_CORRECTION
from quantkit.methods.compensated_rounding import COMPENSATED_ROUNDING
from quantkit.methods.consumer_limits import CONSUMER_LIMITS
from quantkit.methods.equalization import EQUALIZATION
from quantkit.methods.gate_splitting import GATE_SPLITTING
from quantkit.methods.method import Method
from quantkit.methods.pool_as_mean import POOL_AS_MEAN
from quantkit.methods.scale_search import SCALE_SEARCH
from quantkit.methods.smoothing import SMOOTHING

# They are applied in this order, and those of one price are tried in it.
METHODS = {
    method.name: method
    for method in (
        CONSUMER_LIMITS,
        POOL_AS_MEAN,
        BIAS_CORRECTION,
        SCALE_SEARCH,
        GATE_SPLITTING,
        EQUALIZATION,
        SMOOTHING,
        COMPENSATED_ROUNDING,
    )
}


def methods_named(names: Collection[str]) -> list[Method]:
    return [method for method in METHODS.values() if method.name in names]
