"""The accuracy methods: one file for each, and their table."""

from collections.abc import Collection

from quantkit.methods.bias_correction import BIAS_CORRECTION
from quantkit.methods.cautious_smoothing import CAUTIOUS_SMOOTHING
from quantkit.methods.compensated_rounding import COMPENSATED_ROUNDING
from quantkit.methods.consumer_limits import CONSUMER_LIMITS
from quantkit.methods.equalization import EQUALIZATION
from quantkit.methods.gate_splitting import GATE_SPLITTING
from quantkit.methods.gradient_refinement import GRADIENT_REFINEMENT
from quantkit.methods.int16_norms import INT16_NORMS
from quantkit.methods.method import Method
from quantkit.methods.pool_as_mean import POOL_AS_MEAN
from quantkit.methods.rotation import LIGHT_ROTATION, ROTATION
from quantkit.methods.row_scales import ROW_SCALES
from quantkit.methods.scale_search import SCALE_SEARCH
from quantkit.methods.score_headroom import SCORE_HEADROOM
from quantkit.methods.smoothing import SMOOTHING
from quantkit.methods.state_limits import STATE_LIMITS
from quantkit.methods.varied_samples import VARIED_SAMPLES

# They are applied in this order, and those of one price are tried in it.
METHODS = {
    method.name: method
    for method in (
        CONSUMER_LIMITS,
        STATE_LIMITS,
        SCORE_HEADROOM,
        INT16_NORMS,
        ROW_SCALES,
        POOL_AS_MEAN,
        BIAS_CORRECTION,
        SCALE_SEARCH,
        GATE_SPLITTING,
        EQUALIZATION,
        CAUTIOUS_SMOOTHING,
        SMOOTHING,
        ROTATION,
        LIGHT_ROTATION,
        COMPENSATED_ROUNDING,
        VARIED_SAMPLES,
        GRADIENT_REFINEMENT,
    )
}


def methods_named(names: Collection[str]) -> list[Method]:
    return [method for method in METHODS.values() if method.name in names]
