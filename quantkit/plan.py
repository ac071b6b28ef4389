"""What the planner decided. The rewriter applies it and makes no choices."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from quantkit.ir import Array, Model, Node, Quantization, Tensor, Use
from quantkit.precision import Precision

FOR_THE_BUDGET = "chosen to meet the budget"
FOR_SPEED = "that is faster on a CPU"


@dataclass(frozen=True, eq=False)
class Encoding:
    """How a float tensor is held: a type, its parameters and, for a constant, the stored values."""

    dtype: str
    quantization: Quantization | None = None
    values: Array | None = field(default=None, repr=False)
    # The file holds the values as indices of so many bits into tables.
    index_bits: int = 0

    @property
    def scale(self) -> float:
        """Of an encoding with one scale."""
        assert self.quantization is not None
        return float(self.quantization.scale.item())

    @property
    def zero_point(self) -> int:
        assert self.quantization is not None
        return int(self.quantization.zero_point.item())


@dataclass(frozen=True)
class Weighing:
    """What a budget search knew of a layer when it chose the precision."""

    # The layers that were measured and moved as one. The figures are theirs together.
    layer_count: int
    # Its part of the noise when every layer is in `noisy`. None if that was not measured.
    noise_share: float | None
    noisy: Precision
    # The recipe's precision if the layer left it, or else the next one that it could have taken.
    alternative: Precision
    moved: bool
    # What the alternative would add: bytes of weights, and a share of the estimated latency.
    extra_bytes: float
    extra_latency: float


@dataclass
class Layer:
    """The account of one op that computes on real numbers."""

    # Its node's name when it got a precision. An op added after it may since have taken that name.
    name: str
    op: str
    precision: Precision
    # Why the precision is not the recipe's own.
    reason: str = ""
    methods: list[str] = field(default_factory=list)
    # After a budget search, a layer was either weighed or left to follow its neighbours.
    weighing: Weighing | None = None
    follows_neighbours: bool = False


@dataclass(frozen=True)
class Scores:
    """A plan on one set of samples. None where the budget does not ask, or there are no samples."""

    sqnr_db: float | None
    drop: float | None = None


def worse(search: Scores, confirmation: Scores | None) -> Scores:
    """The figures that are held against the budget."""
    both = [search, confirmation or search]
    return Scores(
        min((scores.sqnr_db for scores in both if scores.sqnr_db is not None), default=None),
        max((scores.drop for scores in both if scores.drop is not None), default=None),
    )


@dataclass(frozen=True)
class TradeOff:
    """One plan that a budget search tried."""

    size: int
    # The target's estimate of latency, with the float model at 1.
    cost: float
    meets_budget: bool
    # On the samples that every plan was tried on, and on those that nothing was fitted to.
    search: Scores
    confirmation: Scores | None = None
    arena_bytes: int | None = None
    chosen: bool = False


@dataclass
class Plan:
    """Encodings for `model`, the float model after rescaling. Whatever has none stays as it is."""

    model: Model
    layers: dict[Node, Layer] = field(default_factory=dict)
    # The one that was asked for, or that the default chose.
    recipe: Precision | None = None
    # How a tensor is written: by its op, or by the caller for a graph's input.
    written: dict[Tensor, Encoding] = field(default_factory=dict)
    # How a node reads each input, and how a graph returns each output.
    read: dict[Use, Encoding] = field(default_factory=dict)
    # The reads of an encoded constant that go through a DEQUANTIZE.
    dequantized: set[Use] = field(default_factory=set)
    # The convolutions that are written as a FULLY_CONNECTED over their input's patches.
    as_dense: set[Node] = field(default_factory=set)
    # Sentences for the summary: the methods kept and skipped, and what deserves attention.
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    trade_offs: list[TradeOff] = field(default_factory=list)
    # The indices of the samples that set the extremes of the ranges.
    extreme_samples: list[int] = field(default_factory=list)
    # The decisions as a plan file holds them. That digests the model, so it waits to be asked.
    saved: Callable[[], dict[str, Any]] = dict
