"""The decisions from which a plan is built. With the same samples they give the same file."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from quantkit.mathematics.ranges import MIN_MAX
from quantkit.methods import methods_named
from quantkit.precision import Precision

# A layer's name and op. An op that smoothing adds may share the name; "" stands for any op.
LayerKey = tuple[str, str]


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
    precisions: Mapping[LayerKey, Precision] = field(default_factory=dict)
    reasons: Mapping[LayerKey, str] = field(default_factory=dict)
    # Those that the model went through first, which gave its layers their names.
    fusions: tuple[str, ...] = ()

    def __str__(self) -> str:
        counts = f"{len(self.tensor_ranges)} own ranges, {len(self.widened)} wide islands"
        return f"{', '.join([*sorted(self.methods), self.ranges])}; {counts}"

    def using(self, *methods: str) -> "Choices":
        return replace(self, methods=self.methods.union(methods))

    def setting(self, precisions: Mapping[LayerKey, Precision], reason: str) -> "Choices":
        reasons = {**self.reasons, **dict.fromkeys(precisions, reason)}
        return replace(self, precisions={**self.precisions, **precisions}, reasons=reasons)

    def without(self, *methods: str) -> "Choices":
        return replace(self, methods=self.methods.difference(methods))

    def without_widening(self) -> "Choices":
        return replace(self, widened=frozenset(), wide_layers=frozenset())

    @property
    def needs_samples(self) -> bool:
        return any(method.fit_weights for method in methods_named(self.methods))

    @property
    def needs_histograms(self) -> bool:
        return bool({self.ranges, *self.tensor_ranges.values()} - {MIN_MAX})
