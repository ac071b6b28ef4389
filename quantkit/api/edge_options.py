"""The options that change a model's inputs and outputs."""

from collections.abc import Mapping, Sequence

from quantkit.data import DataOptions
from quantkit.data.options import checked_options
from quantkit.data.pixels import image_inputs
from quantkit.errors import QuantkitError
from quantkit.ir import Model, Quantization, check
from quantkit.ir.edges import Edges
from quantkit.ir.running import named_pairs
from quantkit.numerics import LIMITS
from quantkit.passes.normalization import fold_normalization
from quantkit.passes.signatures import separate_signatures
from quantkit.passes.splitting import split_outputs
from quantkit.plan import Encoding, Plan


def edges_of(outputs: Sequence[str], split: bool, fold: bool, options: DataOptions | None) -> Edges:
    names = [outputs] if isinstance(outputs, str) else outputs or ()
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise QuantkitError("outputs is a list of names, as in ['boxes', 'scores'].")
    options = checked_options(options)
    if fold and not (options.normalizes or options.bgr):
        raise QuantkitError(
            "--fold-normalization has nothing to fold. Say how the model's pixels are normalized, "
            "with --preset, or --mean and --std."
        )
    return Edges(tuple(dict.fromkeys(names)), bool(split), options.normalization if fold else None)


def apply_edges(model: Model, edges: Edges, state_pairs: Mapping[str, str]) -> None:
    """To a model that was imported with `edges.outputs`. State keeps its form."""
    if edges == Edges():
        return
    model.edges = edges
    separate_signatures(model)
    state_pairs = named_pairs(model, state_pairs)
    if edges.split_outputs:
        split_outputs(model, whole=state_pairs)
    if edges.folded:
        model.pixel_inputs = image_inputs(model, edges.folded, fed=state_pairs.values())
        model.notes += dict.fromkeys(
            f"Input {name!r} takes pixels from 0 to 255{', red first' * edges.folded.bgr}, "
            f"with {edges.folded} folded in."
            for signature in model.signatures
            for name, tensor in signature.input_tensors().items()
            if tensor.name in model.pixel_inputs
        )
        fold_normalization(model, edges.folded, model.pixel_inputs)
    check(model, after="changing the inputs and outputs")


def take_bytes_as_pixels(plan: Plan) -> None:
    """Whatever range was chosen for the first op, a step of an 8-bit input is one of a pixel."""
    for tensor, encoding in plan.written.items():
        if tensor.name in plan.model.pixel_inputs and encoding.dtype in ("int8", "uint8"):
            black = LIMITS[encoding.dtype][0]
            plan.written[tensor] = Encoding(encoding.dtype, Quantization.per_tensor(1, black))
