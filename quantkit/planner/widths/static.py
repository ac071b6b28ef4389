"""Keep 8 bits in the layers whose narrow weights harm the outputs most for the bytes they save."""

import logging

import numpy as np

from quantkit import progress
from quantkit.ir.flow import Dependencies
from quantkit.planner.builder import PlanBuilder, encode
from quantkit.planner.choices import Choices
from quantkit.planner.packing import cheapest_exactly
from quantkit.planner.search.trial import Trial
from quantkit.planner.widths.harm import TOO_HARMFUL, Harm, with_precision
from quantkit.rewriter import exported
from quantkit.working.weight_layers import TiedLayers, tied_layers

log = logging.getLogger(__name__)

# How much larger the file may become.
_GROWTH = 0.045
# The ops that come with a narrow layer can outweigh this many of its weights' bytes.
_MOST_BYTES_OF_OPS = 2000
# Harm is measured on a layer alone. In the file, the rounding of later layers undoes about half.
_LEFT_BY_LATER_LAYERS = 0.5


def spare_harmful_layers(
    builder: PlanBuilder, choices: Choices, trial: Trial, trials: int
) -> Choices:
    work = builder.probed_copy(choices)
    eight_bits = builder.request.precision.without_narrow_weights
    room = _GROWTH * exported(encode(work, choices)[0]).size

    def saving(tied: TiedLayers) -> float:
        bits = eight_bits.weights.bits - work.precision(tied.nodes[0]).weights.stored_bits
        return tied.layers[0].weights.size * bits / 8

    everything = tied_layers(work)
    narrow = [
        tied
        for tied in everything
        if all(work.precision(n).weights.narrow and not work.rule(n).precision for n in tied.nodes)
        and tied.layers[0].pinned_steps(work.model) is None
    ]
    # The largest stays narrow in any case, since the recipe asked for that.
    smaller = sorted(narrow, key=saving)[:-1]
    candidates = [x for x in smaller if saving(x) <= room + _MOST_BYTES_OF_OPS][:trials]
    if not candidates:
        return choices
    measured = {node for tied in candidates for node in tied.nodes}
    others = [n for n in work.layers if work.precision(n).weights.narrow and n not in measured]
    few = with_precision(choices, work, others, eight_bits)
    harm = Harm(builder, work, few, with_precision(few, work, measured, eight_bits), trial)
    least, (noise, size) = exported(harm.plan(measured)).size, np.zeros((2, len(candidates), 2))
    sources = (layer.source for tied in everything for layer in tied.layers)
    followed = Dependencies(work.model.nodes()).before(sources)
    for row, tied in enumerate(progress.track(candidates, "Measuring each layer", len(candidates))):
        is_followed = all(layer.output in followed for layer in tied.layers)
        noise[row, 0] = harm.of(tied.nodes) * (_LEFT_BY_LATER_LAYERS if is_followed else 1)
        size[row, 1] = max(exported(harm.plan(measured - {*tied.nodes})).size - least, 0)
    log.debug("Noise %s, and bytes %s of %d", noise[:, 0], size[:, 1], room)
    if not np.isfinite(noise).all():
        return choices
    columns = zip(candidates, cheapest_exactly(noise, size, room), strict=True)
    spared = (node for tied, column in columns if column for node in tied.nodes)
    return with_precision(choices, work, spared, eight_bits, TOO_HARMFUL)
