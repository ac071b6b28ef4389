"""What a worker needs to refine a plan's weights, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantkit.ir import Array, Graph, Node, Tensor
from quantkit.mathematics.rounding import Rounded
from quantkit.numerics import Interval
from quantkit.precision import WeightFormat


@dataclass(frozen=True)
class Trainable:
    """One rounded matrix, with the layers that read it and the bias that each now has."""

    rounded: Rounded
    format: WeightFormat
    biases: dict[Node, Array]
    # For each layer, the mean input that each weight meets, of shape (groups, 1, columns).
    means: dict[Node, Array]


class Refined(NamedTuple):
    rounded: Rounded
    # In the order of the layers.
    biases: list[Array]


@dataclass(frozen=True)
class Lesson:
    """Some nodes of a graph. The float ones teach, and those with rounded weights learn."""

    # Keeps its nodes and tensors linked on the way to the worker.
    graph: Graph
    nodes: list[Node]
    trainables: list[Trainable]
    # Where quantizing clips a tensor.
    intervals: dict[Tensor, Interval]
    # The tensors that leave the nodes, each with whether only a softmax reads it.
    ends: dict[Tensor, bool]
    block_ends: list[Tensor]
    # The values of what enters the nodes, with a row for each call.
    fit: dict[Tensor, Array]
    tune: dict[Tensor, Array]
    # Makes another input out of one of the graph's own.
    vary: Callable[[Array, np.random.Generator], Array]
    steps: int
    batch: int
