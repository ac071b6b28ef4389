"""Between a plan that is good and one that is cheaper, find the cheapest blend that is still good.

Noise from different layers roughly adds up, so one run for each stretch of the model puts the
stretches in order. Each decision then rests on a real run.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from itertools import groupby

from quantkit import progress
from quantkit.ir import Node
from quantkit.ir.parameters import Parameter
from quantkit.ops import weight_tensor
from quantkit.planner.builder import encode
from quantkit.planner.choices import LayerKey
from quantkit.planner.mixture.assay import STAGE, Assayed, assay
from quantkit.planner.proposal import Proposal
from quantkit.planner.search.trial import Trial
from quantkit.precision import Precision
from quantkit.working.copy import WorkingCopy

FOR_A_GOOD_FILE = "the file would not be good with this part in the recipe's precision"


class Blender:
    """`cheap` is blended with the wider precisions that `safe` gives some of its layers."""

    def __init__(
        self, trial: Trial, cheap: Proposal, safe: Callable[[Node], Precision], most: int
    ) -> None:
        self._trial, self._cheap = trial, cheap
        self._work = work = cheap.builder.probed_copy(cheap.choices)
        changes = (
            {(x.name, x.op): safe(n) for n in nodes if (x := work.layers[n]).precision != safe(n)}
            for nodes in _stretches(work, most)
        )
        self._changes: list[Mapping[LayerKey, Precision]] = list(filter(None, changes))
        self._all = frozenset(range(len(self._changes)))
        self._steps = progress.Steps(STAGE)

    def fastest_good(self, most_bytes: float) -> Assayed | None:
        """None unless some of the model can stay cheap."""
        # All the stretches, each left out, a bisection, and a full build.
        self._steps.expect(1 + len(self._all) + (len(self._all) - 1).bit_length() + 1)
        safest = self._sketch(self._all) if self._changes else None
        if not safest or not safest.is_good:
            return None

        def noise_for_time(stretch: int) -> float:
            alone = self._sketch(self._all - {stretch})
            saved = safest.cost - alone.cost
            return (alone.noise - safest.noise) / saved if saved > 0 else math.inf

        order = sorted(self._all, key=noise_for_time, reverse=True)
        sketch = cache(lambda count: self._sketch(frozenset(order[:count])))
        count = bisect_left(range(len(order)), True, 1, key=lambda count: sketch(count).is_good)
        for widened in range(count, min(count + 2, len(order))):
            found = self._assay(self._widening(frozenset(order[:widened])))
            if found.is_good and found.size <= most_bytes:
                return found
        return None

    def most_accurate(self, most_bytes: float) -> Assayed | None:
        """Where the safe precisions take more room. None if there is room for none."""
        # No stretch, each alone, and a full build.
        self._steps.expect(1 + len(self._all) + 1)
        start, widened = self._sketch(frozenset()), frozenset[int]()
        alone = {stretch: self._sketch(frozenset({stretch})) for stretch in self._all}
        bytes_of = {stretch: max(found.size - start.size, 1) for stretch, found in alone.items()}
        room = most_bytes - start.size
        for stretch in sorted(alone, key=lambda s: (alone[s].noise - start.noise) / bytes_of[s]):
            if alone[stretch].noise < start.noise and bytes_of[stretch] <= room:
                widened, room = widened | {stretch}, room - bytes_of[stretch]
        return self._assay(self._widening(widened)) if widened else None

    def _assay(self, proposal: Proposal) -> Assayed:
        self._steps.begin()
        return assay(self._trial, proposal)

    def _widening(self, stretches: frozenset[int]) -> Proposal:
        changes = {key: p for at in sorted(stretches) for key, p in self._changes[at].items()}
        return replace(
            self._cheap, choices=self._cheap.choices.setting(changes, FOR_A_GOOD_FILE), plan=None
        )

    def _sketch(self, stretches: frozenset[int]) -> Assayed:
        """With weights rounded to nearest, which is quick and errs on the safe side."""
        proposal = self._widening(stretches)
        found = self._assay(replace(proposal, plan=encode(self._work, proposal.choices)[0]))
        # Many sketches are kept, and each plan holds all the weights.
        return replace(found, proposal=proposal)


def _stretches(work: WorkingCopy, most: int) -> list[list[Node]]:
    """Up to `most` runs of ops, each from a weight layer on. Tied layers are in the same one."""
    numbers: dict[Parameter, int] = {}
    latest, places = 0, dict[Node, int]()
    for node in filter(work.layers.__contains__, work.model.nodes()):
        if weights := weight_tensor(node):
            latest = numbers.setdefault(work.parameters.of(weights), len(numbers))
        places[node] = latest

    def stretch(node: Node) -> int:
        return places[node] * most // max(len(numbers), 1)

    return [list(nodes) for _, nodes in groupby(sorted(places, key=stretch), stretch)]
