"""Calibrate the IF arms that no sample takes, by running samples again down those arms.

Each sample is tried on its own, from a copy of the real state, so a trial's outcome does not
depend on the other samples of its shard. Trials of an arm end once a sample really takes it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from quantkit.calibrator.gathering.recorder import Recorder
from quantkit.calibrator.statistics.model import ArmTrial, Route
from quantkit.data import Sample
from quantkit.execution.stepping.call import Arm, Detour, SteppedCall
from quantkit.execution.stepping.probe import Probe
from quantkit.execution.stepping.segment import ProbeError
from quantkit.execution.stepping.state import State
from quantkit.ir import Model, Node, Tensor
from quantkit.ir.flow import Dependencies, state_links, variables
from quantkit.ir.model import reached_graphs

# A trial's loops may run this much longer than the real ones before they count as endless.
_ITERATION_FACTOR, _EXTRA_ITERATIONS = 10, 10_000
# A trial stops at its first failure, so naming that one would depend on the order of samples.
_FAILED = "trying it gave an error, NaN, infinity or an endless loop"
_CUSTOM = "trying it would run a custom op again, whose effects are unknown"


@dataclass
class _OpenTrial:
    arms: tuple[Arm, ...]
    dependents: set[Tensor]
    recorder: Recorder
    obstacle: str


class UntakenArms:
    def __init__(self, model: Model, probe: Probe, masked: Callable[[], set[Tensor]]) -> None:
        self._model, self._probe, self._masked = model, probe, masked
        self._stateful = model.has_state()
        arms = [Arm(node, side) for node in model.nodes() if node.op == "IF" for side in (0, 1)]
        self._numbers = {arm: number for number, arm in enumerate(arms)}
        custom = any(node.op in ("CUSTOM", "STABLEHLO_CUSTOM_CALL") for node in model.nodes())
        self._obstacle = _CUSTOM if custom else ""
        self._taken: set[Arm] = set()
        self._trials: dict[tuple[Arm, ...], _OpenTrial] = {}
        # The states that the last sample's trials left, and the real state that they go with.
        self._aftermath: list[tuple[_OpenTrial, State]] = []
        self._real_state: State | None = None

    def explore(self, sample: Sample, before: State, real: SteppedCall) -> None:
        """Try what the `real` call, which started from the state `before`, left out."""
        self._taken |= real.taken
        aftermath = self._aftermath if real.state is self._real_state else []
        self._aftermath, self._real_state = [], real.state
        limit = real.iterations * _ITERATION_FACTOR + _EXTRA_ITERATIONS
        # What an arm stores is read by the next call, so that call must be seen as well.
        for trial, state in aftermath:
            self._attempt(trial, sample, state, {}, limit)
        self._branch(sample, before, real, (), limit)

    def take(self) -> tuple[frozenset[int], dict[Route, ArmTrial]]:
        """The arms really taken so far, and what the trials have seen since the last call."""
        trials = {
            tuple(self._numbers[arm] for arm in arms): ArmTrial(
                f"the {('then', 'else')[arms[-1].side]} arm of IF {arms[-1].node.name!r}",
                frozenset(t.name for t in trial.dependents if t.is_float and t.data is None),
                {} if trial.obstacle else trial.recorder.take(),
                trial.obstacle,
            )
            for arms, trial in self._trials.items()
        }
        return frozenset(self._numbers[arm] for arm in self._taken), trials

    def _branch(
        self, sample: Sample, before: State, parent: SteppedCall, route: tuple[Arm, ...], limit: int
    ) -> None:
        """Try each arm that `parent` passed by, of the IFs inside the last arm of its `route`."""
        nodes = list(parent.visits)
        if route:
            inside = {node for graph in reached_graphs([route[-1].graph]) for node in graph.nodes}
            nodes = [node for node in nodes if node in inside]
        for arm in (Arm(node, side) for node in nodes for side in (0, 1)):
            if arm in self._taken or arm in parent.taken:
                continue
            trial = self._trial((*route, arm))
            # In a loop, one detour at a time keeps the arm on operands that really occurred.
            last = parent.visits[arm.node] - 1
            for visit in sorted({0, last // 2, last}):
                detours = {**parent.detours, arm.node: Detour(arm.side, visit, visit == last)}
                if call := self._attempt(trial, sample, before.copy(), detours, limit):
                    if self._stateful:
                        self._aftermath.append((trial, call.state))
                    self._branch(sample, before, call, trial.arms, limit)

    def _trial(self, arms: tuple[Arm, ...]) -> _OpenTrial:
        if arms not in self._trials:
            reached = _dependents(self._model, arms[-1])
            self._trials[arms] = _OpenTrial(arms, reached, Recorder(self._masked), self._obstacle)
        return self._trials[arms]

    def _attempt(
        self,
        trial: _OpenTrial,
        sample: Sample,
        state: State,
        detours: Mapping[Node, Detour],
        limit: int,
    ) -> SteppedCall | None:
        if trial.obstacle or not self._taken.isdisjoint(trial.arms):
            return None
        call = self._probe.start(state)
        call.detours, call.max_iterations = detours, limit
        seen = (s for s in self._probe.observe(sample, call) if s.tensor in trial.dependents)
        try:
            trial.recorder.record(seen, sample.index)
        except ProbeError:
            trial.obstacle = _FAILED
            return None
        return call


def _dependents(model: Model, arm: Arm) -> set[Tensor]:
    """The tensors that may hold something else when the arm is taken."""
    dependencies, known = Dependencies(model.nodes(), state_links(model)), variables(model)

    def results(caller: Node) -> list[Tensor]:
        """Its outputs, and what is read from the variables that its graphs assign."""
        inside = reached_graphs(caller.subgraphs)
        assigned = (v for v in known if any(node.graph in inside for node in v.assignments))
        return [*caller.outputs, *(read.outputs[0] for v in assigned for read in v.reads)]

    for node in model.nodes():
        if node.op in ("IF", "WHILE"):
            condition = node.input(0) if node.op == "IF" else node.subgraphs[0].outputs[0]
            entered = [tensor for graph in node.subgraphs for tensor in graph.inputs]
            dependencies.add([condition], entered + results(node))
    computed = [tensor for graph in reached_graphs([arm.graph]) for tensor in graph.tensors()]
    # What the other arm would have written stays unwritten, which matters as much.
    return dependencies.after(computed + results(arm.node))
