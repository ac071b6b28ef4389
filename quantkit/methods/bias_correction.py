"""Take the mean effect of the weights' error out through the bias (Nagel et al., 2019)."""

from quantkit.ir import Array
from quantkit.mathematics.rounding import Rounded
from quantkit.methods.method import Method
from quantkit.working.copy import WorkingCopy
from quantkit.working.weight_layers import WeightLayer


def _mean_error(work: WorkingCopy, layer: WeightLayer, rounded: Rounded) -> Array | None:
    if layer.spec.kind == "transposed":
        work.step_aside(BIAS_CORRECTION.name, [layer.node], "it is a transposed convolution")
        return None
    channels = work.channels(layer.source) if layer.sums_rows else None
    if channels is None or len(channels.mean) != layer.input_channels:
        return None
    grouped = layer.grouped
    return layer.response(grouped - rounded.real().reshape(grouped.shape), channels.mean)


BIAS_CORRECTION: Method = Method(
    "bias-correction",
    safe_untried=lambda precision: True,
    with_wide_types=True,
    correct_bias=_mean_error,
)
