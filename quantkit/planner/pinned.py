"""What is left to decide in a model that brings its own scales."""

from quantkit.errors import QuantkitError
from quantkit.ir import Model
from quantkit.ir.pins import pins_among
from quantkit.lists import first_names
from quantkit.planner.prepare import fully_fused
from quantkit.precision import DYNAMIC_INT8, INT8, INT16X8, Precision
from quantkit.targets.target import Target
from quantkit.working.pinned_ranges import has_all_ranges, lacking_ranges
from quantkit.working.request import Request
from quantkit.working.weight_layers import WeightLayer

_MOST_NAMED = 5


def own_precision(model: Model) -> Precision | None:
    """The recipe for an imported model whose source gives every activation a range."""
    dtypes = {pin.integers.dtype for pin in pins_among(model.nodes())}
    if not dtypes or lacking_ranges(fully_fused(model)):
        return None
    return INT16X8 if dtypes == {"int16"} else INT8


def check_pins(model: Model, target: Target) -> None:
    """A pin is written in every recipe, so the target must run its integers."""
    wide = [pin.result.name for pin in pins_among(model.nodes()) if pin.integers.dtype == "int16"]
    if wide and INT16X8 not in target.precisions:
        raise QuantkitError(
            f"The {target.name} target cannot run int16x8, and the source has 16-bit ranges, at "
            f"{first_names(wide, 1)}. Give it the float model or one with 8-bit ranges, or "
            f"use {target.way_out}."
        )


def brings_everything(model: Model) -> bool:
    """Whether an imported model has a range for each activation, and integers for each layer."""
    return bool(pins_among(model.nodes())) and leaves_nothing_free(fully_fused(model), static=True)


def lacking_notice(model: Model, prepared: bool = False) -> str:
    """Names the tensors that lack a range, in a model where others have one. Else it is empty."""
    if not pins_among(model.nodes()):
        return ""
    names = [tensor.name for tensor in lacking_ranges(model if prepared else fully_fused(model))]
    shown = first_names(names, _MOST_NAMED)
    return f"The source brings ranges, but none for {shown}." if names else ""


def leaves_nothing_free(model: Model, static: bool) -> bool:
    """Whether a prepared model brings all that a search would choose."""
    if static and not has_all_ranges(model):
        return False
    layers = list(filter(None, map(WeightLayer.of, model.nodes())))
    return bool(static or layers) and all(x.pinned_steps(model) is not None for x in layers)


def pin_notes(model: Model, request: Request, calibrated: bool) -> list[str]:
    """For a prepared model."""
    if not (pins := pins_among(model.nodes())):
        return []
    notes = [
        f"The source's scales were kept for {len(pins)} of its activations. Fidelity is measured "
        "against the source as it computes, with its own rounding."
    ]
    lack = lacking_notice(model, prepared=True)
    if lack and calibrated and request.precision.static:
        notes.append(f"{lack} Calibration gave those.")
    elif lack and not calibrated and request.precision == DYNAMIC_INT8:
        notes.append(f"{lack} Give --data for an int8 file.")
    return notes


def description_notes(model: Model) -> list[str]:
    """For `inspect`."""
    if own := own_precision(model):
        return [f"The source gives every activation a range, so {own.name} needs no samples."]
    return [lack] if (lack := lacking_notice(model)) else []
