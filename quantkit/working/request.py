"""What the user asks of the planner."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from quantkit.precision import INT16X8, Precision
from quantkit.targets.target import Target


@dataclass(frozen=True)
class LayerRule:
    """What a recipe's rules set for one layer. The planner does not overrule it."""

    # Says which rule this is, such as 'rule 2 ("head/*")'.
    origin: str
    precision: Precision | None = None
    output_range: tuple[float, float] | None = None
    per_tensor_weights: bool = False
    symmetric_activations: bool = False


@dataclass(frozen=True)
class Budget:
    min_sqnr: float | None = None
    # In the metric's units, where higher is better.
    max_drop: float | None = None
    # Scores a .tflite file on a part of the evaluation data: "search" or "confirm".
    metric: Callable[[Path, str], float] | None = None
    max_size: int | None = None
    max_arena: int | None = None
    # The arena that a .tflite file needs on the target.
    arena: Callable[[Path], int] | None = None
    optimize: str = "latency"


@dataclass(frozen=True)
class Request:
    precision: Precision
    target: Target
    # By node name.
    rules: Mapping[str, LayerRule] = field(default_factory=dict)
    effort: str = "standard"
    # "float32", "int8", "uint8" or "int16".
    input_type: str = "float32"
    output_type: str = "float32"
    integer_only: bool = False
    # Each weight tensor gets one scale.
    per_tensor: bool = False
    budget: Budget | None = None
    # No recipe was named, and a mixture of precisions may take the place of `precision`.
    chooses: bool = False
    # It replays the plan that a budget found.
    from_budget: bool = False
    # By node name, the layers that run faster in another precision than the recipe's.
    for_speed: Mapping[str, Precision] = field(default_factory=dict)

    @property
    def wide(self) -> Precision:
        """What an op falls back to when the recipe's activations are too coarse for it."""
        return INT16X8 if self.integer_only else self.target.wide
