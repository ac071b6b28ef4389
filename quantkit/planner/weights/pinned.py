"""Store the weights that a source brought, with the integers and the scales that it gave them."""

import numpy as np

from quantkit import numerics
from quantkit.ir import Array, Node
from quantkit.ir.pins import ConstantPin
from quantkit.lists import first_names
from quantkit.mathematics.rounding import Grid, Rounded
from quantkit.planner.weights.encoder import Fitted, WeightEncoder

_UNHELD = (
    "are asymmetric, wider than 8 bits or scaled along another axis, which TFLite cannot hold. "
    "They were rounded again"
)
_OTHER_FORMAT = "have blocks, bits or scales that this recipe lacks. They were rounded again"
_RAISED = (
    "have channels whose scale is too small beside the bias or the output for the kernels. Those "
    "channels alone were rounded again"
)
_SHORTENED = "keep their integers, with scales rounded up to the bfloat16 that block kernels use"
_CLIPPED = "reach -128, on which int8 kernels may overflow. Those became -127"


def store_pinned_weights(encoder: WeightEncoder) -> None:
    """Takes them from the encoder, so that no method sees them. Notes say what had to change."""
    plan, pins = encoder.plan, encoder.work.model.constant_pins
    if not pins:
        return
    plain, changed = WeightEncoder(plan, encoder.work, ()), dict[str, list[Node]]()
    for stored, layers in list(encoder.readers.items()):
        if (pin := pins.of(layers[0].weights)) is None:
            continue
        rounded, change = _as_brought(layers[0].matrix, pin, encoder.grid(stored))
        changed.setdefault(change, []).append(layers[0].node)
        if rounded:
            del encoder.readers[stored]
            if pin.scale.size == 1 and not (stored.format.block or np.ptp(rounded.scale)):
                stored = stored._replace(format=stored.format.with_one_scale())
            plain.readers[stored] = layers
            plain.store(stored, Fitted(rounded))
    if kept := changed.pop("", None):
        plan.notes.append(f"The source's integers were kept for the weights of {_named(kept)}.")
    plan.notes += [f"The source's weights of {_named(n)} {how}." for how, n in changed.items()]


def _as_brought(matrix: Array, pin: ConstantPin, grid: Grid) -> tuple[Rounded | None, str]:
    """With what had to change, if anything."""
    if (steps := pin.steps(matrix)) is None:
        return None, _UNHELD
    (rows, columns), form = matrix.shape, grid.format
    repeats, rest = divmod(columns // pin.scale.shape[1], form.block or columns)
    fits = not form.narrow or fits_limits(steps, grid.limits)
    if rest or not fits or (form.per_tensor and np.ptp(pin.scale)):
        return None, _OTHER_FORMAT
    brought = np.broadcast_to(pin.scale, (rows, pin.scale.shape[1])).repeat(repeats, 1)
    scale = grid.legal(brought)
    blocks = steps.reshape(*scale.shape, -1)
    integers = numerics.to_integers(blocks, (scale / brought)[..., None], 0, grid.limits)
    change = "" if fits_limits(steps, grid.limits) else _CLIPPED
    if (scale != brought).any():
        change = _SHORTENED if form.block else _RAISED
    return Rounded(integers.reshape(matrix.shape).astype(np.int8), scale), change


def fits_limits(steps: Array, limits: tuple[int, int]) -> bool:
    return bool(limits[0] <= steps.min() and steps.max() <= limits[1])


def _named(nodes: list[Node]) -> str:
    return first_names((node.source_name for node in nodes), 1)
