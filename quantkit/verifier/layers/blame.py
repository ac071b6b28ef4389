"""What is known of one layer's error, and which layer is to blame for it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from quantkit.fidelity import LIMIT_DB, decibels
from quantkit.ir import Tensor
from quantkit.verifier.layers.diagnosis import Cause, Distribution
from quantkit.verifier.layers.effects import Effect
from quantkit.verifier.layers.matching import activations

# A tensor that reaches no further than this into its range did not choose it.
_UNUSED_RANGE = 1 / 8


@dataclass(frozen=True)
class LayerError:
    """Errors in one tensor as SQNR, so that lower is worse."""

    sqnr_db: float
    inherited_db: float
    added_db: float
    cause: Cause
    distribution: Distribution | None = field(repr=False)
    # What the worst part of the outputs would read if only this layer added error.
    effect_db: float = LIMIT_DB
    effect_estimated: bool = False
    # The part of all layers' effects that it is to blame for.
    share: float = 0.0
    # The neighbour that is to blame for its error.
    harmed_by: str | None = None
    # The other way round: tensors lost in its range, and layers whose weights its channels strain.
    imposes_on: tuple[str, ...] = ()
    strains: tuple[str, ...] = ()


def with_blame(
    errors: Mapping[str, LayerError], effects: Mapping[str, Effect], tensors: Mapping[str, Tensor]
) -> dict[str, LayerError]:
    """Error may show in one layer and come from its neighbour, which is then the one to fix."""
    result = dict(errors)
    total = sum(effect.ratio for effect in effects.values()) or 1.0
    shares: dict[str, float] = defaultdict(float)
    imposed: dict[str | None, list[str]] = defaultdict(list)
    strained: dict[str | None, list[str]] = defaultdict(list)
    for name in filter(effects.__contains__, errors):
        setter = _range_setter(tensors[name], errors)
        uneven = _uneven_input(tensors[name], errors)
        imposed[setter].append(name)
        strained[uneven].append(name)
        shares[setter or uneven or name] += effects[name].ratio / total
        result[name] = replace(
            errors[name],
            effect_db=decibels(1, effects[name].ratio),
            effect_estimated=effects[name].estimated,
            harmed_by=setter or uneven,
        )
    return {
        name: replace(
            error, share=shares[name], imposes_on=(*imposed[name],), strains=(*strained[name],)
        )
        for name, error in result.items()
    }


def _range_setter(tensor: Tensor, errors: Mapping[str, LayerError]) -> str | None:
    """For a tensor lost in its range, the nearest one downstream that shares it and needs it."""
    own = errors[tensor.name].distribution
    if own is None or own.grid is None or errors[tensor.name].cause != "rounding":
        return None
    small = _UNUSED_RANGE * max(-own.grid.low, own.grid.high)
    sharing = [tensor] if own.peak < small else []
    for carrier in sharing:
        for output in (t for node in carrier.readers for t in node.outputs):
            values = errors[output.name].distribution if output.name in errors else None
            if values and values.grid == own.grid and output not in sharing:
                if values.peak >= small:
                    return output.name
                sharing.append(output)
    return None


def _uneven_input(tensor: Tensor, errors: Mapping[str, LayerError]) -> str | None:
    """Weights that undo a spread of channels are too small to round well: the spread's fault."""
    if errors[tensor.name].cause != "uneven input" or not tensor.producer:
        return None
    source = activations(tensor.producer)[-1].name
    values = errors[source].distribution if source in errors else None
    return source if values and values.grid else None
