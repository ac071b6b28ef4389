"""The decisions from which a plan is built. With the same samples they give the same file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from quantkit.methods.ranges import MIN_MAX
from quantkit.precision import Precision

CONSUMER_LIMITS = "consumer-limits"
POOL_AS_MEAN = "pool-as-mean"
EQUALIZATION = "equalization"
GATE_SPLITTING = "gate-splitting"
SMOOTHING = "smoothing"
BIAS_CORRECTION = "bias-correction"
SCALE_SEARCH = "scale-search"
COMPENSATED_ROUNDING = "compensated-rounding"

METHODS = (
    CONSUMER_LIMITS,
    POOL_AS_MEAN,
    EQUALIZATION,
    GATE_SPLITTING,
    SMOOTHING,
    BIAS_CORRECTION,
    SCALE_SEARCH,
    COMPENSATED_ROUNDING,
)


@dataclass(frozen=True)
class Choices:
    """With every field at its default: min/max ranges and rounding to nearest."""

    methods: frozenset[str] = frozenset()
    ranges: str = MIN_MAX
    # Tensors whose range comes from another method than `ranges`.
    tensor_ranges: Mapping[str, str] = field(default_factory=dict)
    # The islands that are computed in a wider type.
    widened: frozenset[str] = frozenset()
    # The weight layers that are, which is a last resort.
    wide_layers: frozenset[str] = frozenset()
    # Layers whose precision is changed last, after the transforms, and why.
    precisions: Mapping[str, Precision] = field(default_factory=dict)
    reasons: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        counts = f"{len(self.tensor_ranges)} own ranges, {len(self.widened)} wide islands"
        return f"{', '.join([*sorted(self.methods), self.ranges])}; {counts}"

    def using(self, *methods: str) -> "Choices":
        return replace(self, methods=self.methods.union(methods))

    def setting(self, precisions: Mapping[str, Precision], reason: str) -> "Choices":
        reasons = {**self.reasons, **dict.fromkeys(precisions, reason)}
        return replace(self, precisions={**self.precisions, **precisions}, reasons=reasons)

    def without(self, *methods: str) -> "Choices":
        return replace(self, methods=self.methods.difference(methods))

    @property
    def needs_histograms(self) -> bool:
        return bool({self.ranges, *self.tensor_ranges.values()} - {MIN_MAX})
