"""Make a graph leaner, and bring it to forms that quantize well."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from quantkit.ir import Model, Names, Node, check
from quantkit.passes.fusion import absorb, fold, merge, norms, recognise
from quantkit.passes.fusion.editor import Editor, Pass


@dataclass(frozen=True)
class Fusion:
    """Passes that are run or left out together. Saved plans record `name`."""

    name: str
    passes: tuple[Pass, ...]
    # It can make a float activation that the model lacked, for which statistics have no range.
    adds_tensors: bool = False


FUSIONS = (
    Fusion("curves", (recognise.curves,)),
    Fusion("reshapes", (merge.reshapes, merge.flattened_reductions)),
    Fusion(
        "norms",
        (
            norms.mean_from_sum,
            norms.centre_variance,
            norms.square_difference,
            norms.multiply_by_rsqrt,
            norms.centre_first,
            norms.gamma_last,
        ),
        adds_tensors=True,
    ),
    Fusion("softmax", (recognise.softmax, recognise.needless_nan_guards)),
    Fusion("activated-curves", (recognise.activated,), adds_tensors=True),
    Fusion("transposes", (fold.transposes,), adds_tensors=True),
    Fusion("attention", (absorb.factors_after_moves,), adds_tensors=True),
    Fusion("affine", (fold.scales_and_offsets, merge.constants)),
    Fusion("activations", (fold.activations,)),
    Fusion("pads", (absorb.pads,)),
    Fusion("input-affine", (absorb.steps_before_layers,)),
)


def fuse(model: Model, fusions: Iterable[Fusion], pinned: Collection[Node] = ()) -> list[str]:
    """Edit the model, but not the `pinned` nodes. Returns the fusions that changed it, by name."""
    editor, applied = Editor(model, Names.of(model), pinned), []
    for fusion in fusions:
        if editor.run(fusion.passes):
            check(model, after=f"fusing {fusion.name}")
            applied.append(fusion.name)
    return applied
