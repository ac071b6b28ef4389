"""What narrow weights in some layers do to the outputs, with the rest of the model in 8 bits."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from quantkit.ir import Node
from quantkit.methods.compensated_rounding import COMPENSATED_ROUNDING
from quantkit.plan import Plan
from quantkit.planner.builder import PlanBuilder, encode
from quantkit.planner.choices import Choices
from quantkit.planner.search.trial import Trial
from quantkit.precision import Precision
from quantkit.working.copy import WorkingCopy

TOO_HARMFUL = "fewer bits would harm the outputs more here than elsewhere"


class Harm:
    """`narrow` and `wide` differ only in the precisions of the layers that are to be measured."""

    def __init__(
        self, builder: PlanBuilder, work: WorkingCopy, narrow: Choices, wide: Choices, trial: Trial
    ) -> None:
        # Compensation mends far more of some layers' error than of others', so it is used.
        rounding = narrow.using(COMPENSATED_ROUNDING.name)
        self._narrow = encode(work, rounding, builder.fit_to, independently=True)[0]
        self._wide, self._trial = encode(work, wide)[0], trial
        self._floor = self._noise(())

    def of(self, nodes: Collection[Node]) -> float:
        """As a share of the outputs' energy. It is not finite if a plan does not run."""
        return max(self._noise(nodes) - self._floor, 0.0)

    def plan(self, nodes: Collection[Node]) -> Plan:
        """With only these layers narrow."""
        narrowed = {use: how for use, how in self._narrow.read.items() if use[0] in nodes}
        as_dense = self._wide.as_dense | self._narrow.as_dense.intersection(nodes)
        return replace(self._wide, read=self._wide.read | narrowed, as_dense=as_dense)

    def _noise(self, nodes: Collection[Node]) -> float:
        return float(10 ** (-self._trial.score(self.plan(nodes)) / 10))


def with_precision(
    choices: Choices, work: WorkingCopy, nodes: Iterable[Node], precision: Precision, why: str = ""
) -> Choices:
    keys = ((work.layers[node].name, work.layers[node].op) for node in nodes)
    return choices.setting(dict.fromkeys(keys, precision), why)
