"""Spread the outliers of a dynamic layer's input over its other channels.

The kernel gives each row of its input one scale, so a few large channels leave the rest no steps.
Gains cannot mend that where other channels are large in each row. A small Hadamard matrix can.
"""

import math

import numpy as np

from quantkit.ir import Array, Node, Tensor, schema
from quantkit.mathematics.rotation import hadamard_for, mixed
from quantkit.methods.method import Method, Price
from quantkit.plan import Layer
from quantkit.precision import FLOAT
from quantkit.working.copy import WorkingCopy
from quantkit.working.weight_layers import TiedLayers, WeightLayer, tied_layers

# A shorter run spreads too little, and beside fewer outputs the mixer costs more than the layer.
_SHORTEST_RUN, _FEWEST_OUTPUTS = 16, 64
# Before so many outputs, a run of this length costs under a tenth of what they do.
_LIGHT_RUN, _MANY_OUTPUTS = 32, 1024


def _rotate(work: WorkingCopy, light: bool = False) -> None:
    name = (LIGHT_ROTATION if light else ROTATION).name
    rotated: dict[Tensor, Tensor] = {}
    chosen: dict[Node, WeightLayer] = {}

    def mixer(channels: int) -> Array:
        return hadamard_for(math.gcd(channels, _LIGHT_RUN) if light else channels)

    for tied in tied_layers(work):
        if not any((_suits_lightly if light else _suits)(work, layer) for layer in tied.layers):
            continue
        if obstacle := _obstacle(work, tied):
            work.step_aside(name, tied.nodes, obstacle)
            continue
        matrix = tied.layers[0].matrix
        tied.set_matrix(work, mixed(matrix, mixer(matrix.shape[1])))
        chosen |= {layer.node: layer for layer in tied.layers}
    # In the order that they run, so that a shared input is mixed before its first reader.
    for layer in [chosen[node] for node in work.model.nodes() if node in chosen]:
        source = layer.source
        if source not in rotated:
            rotated[source] = _mixed(work, layer, mixer(layer.matrix.shape[1]), name)
        layer.node.set_input(0, rotated[source])
        work.credit(layer.node, name)
    if work.measure and rotated:
        work.observed |= work.measure(work, [tensor.name for tensor in rotated.values()])


def _suits(work: WorkingCopy, layer: WeightLayer) -> bool:
    rows, columns = layer.matrix.shape
    return (
        layer.spec.kind == "dense"
        and work.precision(layer.node).dynamic
        and (layer.source.shape or (0,))[-1] == columns
        and rows >= _FEWEST_OUTPUTS
        and columns % _SHORTEST_RUN == 0
    )


def _suits_lightly(work: WorkingCopy, layer: WeightLayer) -> bool:
    """A second Hadamard matrix would undo the first."""
    if not _suits(work, layer) or ROTATION.name in work.layers[layer.node].methods:
        return False
    readers = filter(None, map(WeightLayer.multiplying, layer.source.readers))
    narrow = [x for x in readers if work.precision(x.node).weights.narrow]
    return layer in narrow and sum(len(x.bias) for x in narrow) >= _MANY_OUTPUTS


def _obstacle(work: WorkingCopy, tied: TiedLayers) -> str:
    if tied.lookups:
        return "its weights are also a lookup table"
    if not all(_suits(work, layer) for layer in tied.layers):
        return "it shares its weights with a layer that is not dynamic"
    return tied.obstacle


def _mixed(work: WorkingCopy, layer: WeightLayer, mixer: Array, method: str) -> Tensor:
    """Add the ops that mix a layer's input, and return their result."""
    source, run = layer.source, len(mixer)
    shape = source.shape or ()
    rows = -1 if -1 in shape else int(np.prod(shape)) // run
    runs, products = (work.like(source, x, shape=(rows, run)) for x in ("runs", "mixed"))
    nodes = [
        Node("RESHAPE", [source, work.constant(runs, (-1, run), np.int32)], [runs]),
        Node("FULLY_CONNECTED", [runs, work.constant(products, mixer)], [products]),
    ]
    if shape.count(-1) > 1:
        sizes = work.like(source, "shape", dtype="int32", shape=(len(shape),))
        nodes.append(Node("SHAPE", [source], [sizes], {"out_type": schema.TYPE_CODES["int32"]}))
    else:
        sizes = work.constant(source, shape, np.int32)
    # Statistics are kept by name, so each method's result has its own.
    result = work.like(source, "rotated" if method == ROTATION.name else "lightly_rotated")
    nodes.append(Node("RESHAPE", [products, sizes], [result]))
    layer.node.graph.insert_before(layer.node, nodes)
    work.add_layers(nodes, Layer("", "", FLOAT, methods=[method]))
    return result


ROTATION: Method = Method(
    "rotation",
    Price.SLOWER_FILE,
    # The default wants the fastest good file, and not the most accurate.
    applies=lambda work: work.request.precision.dynamic and not work.request.chooses,
    rescale=_rotate,
)
LIGHT_ROTATION: Method = Method(
    "light-rotation",
    Price.SMALL_OPS,
    applies=lambda work: work.request.precision.dynamic and work.request.precision.weights.narrow,
    rescale=lambda work: _rotate(work, light=True),
)
