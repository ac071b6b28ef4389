"""Run a model and see its tensors, wherever they are."""

from collections.abc import Iterable, Iterator

from quantkit.cores import usable_cores
from quantkit.data import Sample
from quantkit.execution.ports import decode, encode
from quantkit.execution.stepping.call import SteppedCall
from quantkit.execution.stepping.segment import Observation, ProbeError, Segment
from quantkit.execution.stepping.state import State, initial_value
from quantkit.execution.stepping.steps import cut, decoders
from quantkit.execution.threads import is_heavy
from quantkit.ir import Array, Model, Node, Tensor
from quantkit.ir.schema import OPAQUE_TYPES, numpy_type


class Probe:
    """Exposes `tensors`: by default every activation that is float or quantized.

    Names that the model lacks, and constants, are passed over. `reduces` adds reductions to
    observations.
    """

    def __init__(
        self,
        model: Model,
        tensors: Iterable[str] | None = None,
        threads: int | None = None,
        reduces: bool = False,
    ) -> None:
        self._model, self._pairs = model, model.state_pairs
        self._wanted = _select(model, tensors)

        def make(nodes: list[Node], kept: list[Tensor], watched: list[Tensor]) -> Segment:
            count = (threads or usable_cores()) if is_heavy(nodes) else 1
            return Segment(nodes, kept, watched, count, model.custom_op_libraries, reduces)

        results = {graph: graph.outputs for node in model.nodes() for graph in node.subgraphs}
        for signature in model.signatures:
            paired = [t for name, t in signature.output_tensors().items() if name in self._pairs]
            results[signature.graph] = (*results.get(signature.graph, ()), *paired)
        self._steps = {graph: cut(graph, self._wanted, results[graph], make) for graph in results}
        self._stream: int | None = None
        self._state = State()

    def run(self, sample: Sample) -> Iterator[tuple[str, Array]]:
        """Each wanted tensor's name and real values, every time that its graph computes it.

        The state of a fused LSTM comes once for each time step. A model with state must be run to
        the end of each sample.
        """
        call = self.start(self.state_for(sample))
        for tensor, read, _ in self.observe(sample, call):
            yield tensor.name, decode(read().copy(), tensor.quantization)

    def state_for(self, sample: Sample) -> State:
        """The state that the sample's stream has reached: a fresh one if the stream is new."""
        if sample.stream != self._stream:
            self._stream, self._state = sample.stream, State()
            for steps in self._steps.values():
                for step in steps:
                    if isinstance(step, Segment):
                        step.forget()
        return self._state

    def end_stream(self) -> None:
        """Make the next sample start afresh, whichever stream it is from."""
        self._stream = None

    def start(self, state: State) -> SteppedCall:
        return SteppedCall(self._steps, self._wanted, state)

    def observe(self, sample: Sample, call: SteppedCall) -> Iterator[Observation]:
        """Like `run`, without copying or converting the values, and from any state."""
        signature = self._model.signature(sample.signature)
        feed = {**sample.feed, **call.state.fed_back}
        inputs = {
            tensor: encode(feed[name], numpy_type(tensor.dtype), tensor.quantization)
            for name, tensor in signature.input_tensors().items()
            if name in feed
        }
        operands = [inputs[t] if t in inputs else initial_value(t) for t in signature.graph.inputs]
        paired = {k: t for k, t in signature.output_tensors().items() if k in self._pairs}
        try:
            results = yield from call.run(signature.graph, operands, paired.values())
        except ProbeError as error:
            raise ProbeError(f"On sample {sample.index}: {error}") from None
        for (name, tensor), value in zip(paired.items(), results, strict=True):
            call.state.fed_back[self._pairs[name]] = decode(value.copy(), tensor.quantization)


def _select(model: Model, names: Iterable[str] | None) -> set[Tensor]:
    decoded = {tensor for graph in model.graphs for tensor in decoders(graph)}
    varying = [t for t in model.tensors() if t.data is None and t not in decoded]
    if names is None:
        return {t for t in varying if t.is_float or (t.quantization and "int" in t.dtype)}
    names = set(names)
    return {t for t in varying if t.name in names and t.dtype not in OPAQUE_TYPES}
