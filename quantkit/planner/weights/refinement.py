"""Set a built plan up as a lesson for a method that refines it, and store what that gives."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from quantkit import journal, numerics
from quantkit.calibrator.fingerprint import fingerprint
from quantkit.data import Dataset, Splits
from quantkit.execution.failure import HostFailure, RuntimeFailure
from quantkit.gradients.lesson import Lesson, Refined, Trainable
from quantkit.ir import Array, Graph, Node, Tensor
from quantkit.mathematics.rounding import Rounded
from quantkit.mathematics.variation import varied
from quantkit.methods.compensated_rounding import COMPENSATED_ROUNDING
from quantkit.methods.method import Method
from quantkit.ops import SHAPE_READERS, multiply_accumulates, real_activations
from quantkit.plan import Plan
from quantkit.planner.notes import aside_notes
from quantkit.planner.weights.encoder import Fitted, Stored, WeightEncoder
from quantkit.planner.weights.replay import record
from quantkit.rewriter import exported
from quantkit.working.copy import WorkingCopy
from quantkit.working.weight_layers import WeightLayer

# In multiply-accumulates of the model: all the steps together, and one value of an activation.
_WORK, _WORK_OF_A_VALUE = 3e12, 100
_MOST_STEPS, _FEWEST_STEPS, _LARGEST_BATCH = 1200, 48, 16
# Of the recorded calls, and of the activations of one batch, which gradients about treble.
_RECORDED_BYTES, _BATCH_BYTES = 1 << 30, 512 << 20
_MOST_CALLS, _MOST_WEIGHTS = 2048, 100_000_000
_JOINS = frozenset({"CONCATENATION", "EXPAND_DIMS", "RESHAPE", "SQUEEZE", "TRANSPOSE"})


class _Unsuited(Exception):
    """Why no lesson can be made."""


def refined(
    plan: Plan, work: WorkingCopy, fitted: Mapping[Stored, Fitted], method: Method, samples: Splits
) -> Plan:
    """A copy of the plan, whose `fitted` weights the method has refined, or a note on why not."""
    assert method.refine is not None
    layers = {node: replace(x, methods=list(x.methods)) for node, x in plan.layers.items()}
    plan = replace(plan, layers=layers, read=dict(plan.read), notes=list(plan.notes))
    work = work.with_layers(layers)
    encoder = WeightEncoder(plan, work, ())
    chosen = _in_one_graph(encoder, fitted, method)
    refine = partial(method.refine, partial(_lesson, encoder, chosen, samples))

    def causes() -> object:
        data = samples.fit.fingerprint(), samples.tune.fingerprint()
        return method.name, fingerprint(plan.model), exported(plan).digest(), data

    try:
        results = journal.step(causes, refine, _encoded, _decoded) if chosen else None
    except HostFailure:
        raise
    except (_Unsuited, RuntimeFailure) as reason:
        nodes = (layer.node for stored in chosen for layer in encoder.readers[stored])
        work.step_aside(method.name, nodes, str(reason))
        results = None
    for stored, (rounded, biases) in zip(chosen, results or (), strict=False):
        rounded = Rounded(rounded.integers, encoder.grid(stored).legal(rounded.scale))
        pairs = zip(encoder.readers[stored], biases, strict=True)
        corrections = {layer.node: bias - layer.bias for layer, bias in pairs}
        encoder.store(stored, Fitted(rounded, method.name, corrections))
    plan.notes += aside_notes(work, only=method.name)
    return plan


def _encoded(results: list[Refined] | None) -> list[Any]:
    return [[rounded.integers, rounded.scale, biases] for rounded, biases in results or ()]


def _decoded(entries: list[Any]) -> list[Refined] | None:
    return [Refined(Rounded(integers, scale), biases) for integers, scale, biases in entries]


def _in_one_graph(
    encoder: WeightEncoder, fitted: Mapping[Stored, Fitted], method: Method
) -> dict[Stored, Fitted]:
    """The bent weights that only the graph with the most narrow ones reads."""
    bent = {s: x for s, x in fitted.items() if x.method == COMPENSATED_ROUNDING.name}
    graphs = {stored: {x.node.graph for x in encoder.readers[stored]} for stored in bent}
    sizes = Counter[Graph]()
    for stored, (graph, *others) in graphs.items():
        sizes[graph] += stored.parameter.data.size * (stored.format.narrow and not others)
    largest = {graph for graph, _ in sizes.most_common(1)}
    for stored in [stored for stored in bent if graphs[stored] != largest]:
        nodes = (layer.node for layer in encoder.readers[stored])
        encoder.work.step_aside(method.name, nodes, "it refines one signature or loop body")
        del bent[stored]
    # Other ops may share the DEQUANTIZE of a weight, and would keep the old one.
    dequantized = {user for user, _ in encoder.plan.dequantized}
    return {s: x for s, x in bent.items() if encoder.readers[s][0].node not in dequantized}


def _lesson(
    encoder: WeightEncoder, chosen: Mapping[Stored, Fitted], samples: Splits, ops: Collection[str]
) -> Lesson:
    plan, trainables = encoder.plan, list[Trainable]()
    for stored, fitted in chosen.items():
        layers = encoder.readers[stored]
        biases = {x.node: (x.bias + fitted.corrections[x.node]).astype(np.float32) for x in layers}
        means = {layer.node: _mean_inputs(encoder.work, layer) for layer in layers}
        trainables.append(Trainable(fitted.rounded, stored.format, biases, means))
    if sum(trainable.rounded.integers.size for trainable in trainables) > _MOST_WEIGHTS:
        raise _Unsuited(f"there are over {_MOST_WEIGHTS:,} weights")
    if samples.tune is samples.fit:
        raise _Unsuited("there are too few samples to tell when to stop")
    graph = next(iter(trainables[0].biases)).graph
    nodes = [n for n in graph.nodes if n.op in ops and all(t.is_float for t in n.outputs)]
    written = dict.fromkeys(tensor for node in nodes for tensor in node.outputs)
    operands = dict.fromkeys(tensor for node in nodes for tensor in node.operands)
    sources = [tensor for tensor in operands if tensor.data is None and tensor not in written]
    fit, tune = _alike_calls(plan, sources, samples.fit, samples.tune)
    values = sum(math.prod(tensor.typical_shape) for tensor in written)
    batch = int(np.clip(_BATCH_BYTES // (4 * values), 1, _LARGEST_BATCH))
    each = sum(map(multiply_accumulates, nodes)) + _WORK_OF_A_VALUE * values
    if (steps := min(int(_WORK / each / batch), _MOST_STEPS)) < _FEWEST_STEPS:
        raise _Unsuited("the model is too slow to take enough steps")
    intervals = {
        tensor: numerics.covered_interval(encoding.scale, encoding.zero_point, encoding.dtype)
        for tensor, encoding in plan.written.items()
        if tensor in written and encoding.quantization
    }
    ends = _ends(nodes)
    blocks = [tensor for tensor in _block_ends(nodes) if tensor not in ends]
    return Lesson(
        graph, nodes, trainables, intervals, ends, blocks, fit, tune, varied, steps, batch
    )


def _mean_inputs(work: WorkingCopy, layer: WeightLayer) -> Array:
    groups, _, taps, inputs = layer.grouped.shape
    seen = work.channels(layer.source)
    if seen is None or len(seen.mean) != groups * inputs or layer.spec.kind == "transposed":
        return np.zeros((groups, 1, taps * inputs), np.float32)
    return np.tile(seen.mean.reshape(groups, 1, inputs), taps).astype(np.float32)


def _alike_calls(plan: Plan, sources: list[Tensor], *splits: Dataset) -> list[dict[Tensor, Array]]:
    """For each split, what enters the nodes in the calls that have the commonest shapes."""
    most = _RECORDED_BYTES // (4 * sum(math.prod(tensor.typical_shape) for tensor in sources))
    recorded = (record(plan, sources, min(max(most, 1), _MOST_CALLS), data) for data in splits)
    calls = [list(zip(*values.values(), strict=False)) for values in recorded]
    shapes = Counter(tuple(x.shape for x in call) for call in calls[0])
    usual = max(shapes, key=shapes.__getitem__, default=None)
    alike = [[call for call in each if tuple(x.shape for x in call) == usual] for each in calls]
    if any(2 * len(some) <= len(each) for some, each in zip(alike, calls, strict=True)):
        raise _Unsuited("its samples differ in shape")
    return [dict(zip(sources, map(np.stack, zip(*x, strict=True)), strict=True)) for x in alike]


def _ends(nodes: Sequence[Node]) -> dict[Tensor, bool]:
    """What leaves the nodes, taken before it is joined to values of other sizes."""
    inside, ends = set(nodes), dict[Tensor, bool]()
    leaving = [
        tensor
        for node in nodes
        for tensor in node.outputs
        if tensor.is_returned
        or any(user not in inside and user.op not in SHAPE_READERS for user in tensor.readers)
    ]
    for tensor in leaving:
        if (node := tensor.producer) and node in inside:
            if node.op in _JOINS:
                leaving += real_activations(node.operands)
            else:
                is_softmax = node.op == "SOFTMAX"
                ends[node.input(0) if is_softmax else tensor] = is_softmax
    return ends


def _block_ends(nodes: Sequence[Node]) -> list[Tensor]:
    """The results of the sums that close residual blocks, or with none, of every layer."""
    sums = [n for n in nodes if n.op == "ADD" and len(real_activations(n.operands)) == 2]
    return [node.outputs[0] for node in sums or nodes if sums or multiply_accumulates(node)]
