"""Separate the error that each layer adds from the error that it inherits.

What the float layer makes of the quantized model's inputs differs from the float model's value by
the inherited error. The quantized layer differs from that by the error it adds, through its
weights, its range or its kernel.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from quantkit.data import Dataset
from quantkit.execution import LITERT, Program
from quantkit.execution.lanes import on_all_cores
from quantkit.fidelity import decibels, energy
from quantkit.ir import Array, Model
from quantkit.ir.model import reached_graphs
from quantkit.ir.pins import as_read
from quantkit.verifier.layers import twins
from quantkit.verifier.layers.blame import LayerError, with_blame
from quantkit.verifier.layers.diagnosis import (
    UNEVEN,
    QuantizedRange,
    cause,
    channel_spread,
    distribution,
)
from quantkit.verifier.layers.effects import Disturbance, Effect, search_effects, share_out
from quantkit.verifier.layers.matching import activations
from quantkit.verifier.layers.recordings import Recordings
from quantkit.verifier.layers.rescaling import weight_sqnr

# Noise over signal that float arithmetic alone can cause.
_ROUND_OFF = 1e-10
# On even inputs, a layer's output is about as accurate as its weights. This far below, it is not.
_MAGNIFIED_DB = 15


@dataclass(frozen=True)
class Analysis:
    sample_count: int
    # By the float model's tensor names. A tensor that the file lacks counts toward its readers.
    errors: dict[str, LayerError]
    # The quantized model seems to hold rescaled tensors, which were fitted to the float ones.
    rescaled: bool


def analyze_layers(
    float_model: Model, quantized_model: Model, samples: Dataset, same_scales: bool = False
) -> Analysis:
    """The models have the same signatures. Verify first: they are probed in this process.

    `same_scales` vouches that no tensor was rescaled between the two.
    """
    with on_all_cores(float_model, LITERT) as program:
        recordings = Recordings(float_model, quantized_model, samples, program, same_scales)
        errors = {
            name: error for name in recordings.tensors if (error := _local_error(recordings, name))
        }
        noise = {name: 10 ** (-error.added_db / 10) for name, error in errors.items()}
        effects = _effects(recordings, program, noise)
    errors = with_blame(errors, effects, recordings.tensors)
    return Analysis(len(recordings.samples), errors, bool(recordings.rescalings))


def _local_error(recordings: Recordings, name: str) -> LayerError | None:
    tensor = recordings.tensors[name]
    expected, exact, actual = ([as_read(tensor, x) for x in run] for run in recordings.runs(name))
    if not expected:
        return None
    signal, grid = sum(map(energy, expected)), QuantizedRange.of(recordings.counterparts[name])
    total_db, inherited_db, added_db = (
        decibels(signal, _distance(*pair))
        for pair in ((actual, expected), (exact, expected), (actual, exact))
    )
    if rescaling := recordings.rescalings.get(name):
        # The range was chosen for the values as the file holds them.
        expected, exact, actual = map(rescaling.apply, (expected, exact, actual))
    weights = recordings.weights(name)
    source = cause(exact, actual, grid, weights is not None)
    if source == "weights" and weights and added_db < weight_sqnr(*weights) - _MAGNIFIED_DB:
        source = "uneven input" if _input_spread(recordings, name) >= UNEVEN else source
    return LayerError(total_db, inherited_db, added_db, source, distribution(expected, grid))


def _input_spread(recordings: Recordings, name: str) -> float:
    layer = recordings.tensors[name].producer
    inputs = activations(layer)[-1:] if layer else []
    names = [tensor.name for tensor in inputs if tensor.name not in recordings.rescalings]
    runs = [run for name in names for values in recordings.expected for run in values.get(name, ())]
    return channel_spread(runs) if runs else 1.0


def _effects(
    recordings: Recordings, program: Program, noise: Mapping[str, float]
) -> dict[str, Effect]:
    """`noise` is what each layer adds, over its own signal."""
    added = [recordings.take_added_errors(index) for index in range(len(recordings.samples))]
    noisy = {name for errors in added for name, error in errors.items() if error.any()}
    if not noisy:
        return {}
    added = [{name: e for name, e in errors.items() if name in noisy} for errors in added]
    program.load(twins.disturbed(recordings.model, noisy))
    trials = Disturbance(recordings.model, program, recordings.samples, added)
    effects = search_effects(trials, trials.affordable, {n: noise[n] for n in noise if n in noisy})
    # A loop or branch was tried as one layer. Its effect belongs to the layers within.
    for node in (n for signature in recordings.model.signatures for n in signature.graph.nodes):
        inner = (n for graph in reached_graphs(node.subgraphs) for n in graph.nodes)
        inside = {t.name: noise[t.name] for n in inner for t in n.outputs if t.name in noise}
        if any(own > _ROUND_OFF for own in inside.values()):
            outer = [effects.pop(t.name) for t in node.outputs if t.name in effects]
            effects |= share_out(sum(effect.ratio for effect in outer), inside)
    return effects


def _distance(a: list[Array], b: list[Array]) -> float:
    return sum(energy(x - y) for x, y in zip(a, b, strict=True))
