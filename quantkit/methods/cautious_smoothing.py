"""Have smoothing expect a long tail in every channel of a layer's input.

Smoothing stretches each channel until its largest known value nears the end of the range. A channel
that fires for one rare class has shown no such value, and is then clipped just when it matters.
"""

from dataclasses import replace

from quantkit.methods.method import Method, Price, is_static
from quantkit.methods.smoothing import SMOOTHING
from quantkit.working.copy import WorkingCopy
from quantkit.working.weight_layers import WeightLayer


def _expect_tails(work: WorkingCopy) -> None:
    layers = filter(None, map(WeightLayer.multiplying, work.model.nodes()))
    done = set[str]()
    for layer in layers:
        name, channels = layer.source.name, work.channels(layer.source)
        if channels and name in work.wide and work.precision(layer.node) != work.request.wide:
            work.credit(layer.node, CAUTIOUS_SMOOTHING.name)
            if name not in done:
                work.observed[name] = replace(work.observed[name], channels=channels.cautious())
            done.add(name)


CAUTIOUS_SMOOTHING: Method = Method(
    "cautious-smoothing",
    Price.SMALL_OPS,
    applies=lambda work: is_static(work) and bool(work.wide),
    needs=(SMOOTHING.name,),
    rescale=_expect_tails,
)
