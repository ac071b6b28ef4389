"""One tiny model of the sweep, and the samples that it takes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Input:
    """Values drawn evenly from `low` to `high`, in a `shape` that leaves out the batch."""

    shape: tuple[int, ...]
    low: float = -3
    high: float = 3
    dtype: str = "float32"

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        values = rng.uniform(self.low, self.high, (count, *self.shape))
        if self.dtype == "string":
            return values.astype(int).astype(str)
        return values.astype(self.dtype)


class Case:
    """`call` gives the model's outputs. A Keras case makes its layers there."""

    def __init__(self, call: Callable[..., Any], *inputs: Input) -> None:
        self.call, self.inputs = call, inputs


def check_complete(module: ModuleType, cases: Iterable[str], left_out: Mapping[str, str]) -> None:
    """Everything in `module` has a case, under one of its aliases, or a reason to have none."""
    names = [name.partition("-")[0] for name in cases] + " ".join(left_out.values()).split()
    covered = [getattr(module, name, None) for name in names]
    public = (name for name in dir(module) if not name.startswith("_"))
    if missing := [name for name in public if getattr(module, name) not in covered]:
        raise SystemExit(f"The sweep has no case for {', '.join(missing)} of {module.__name__}.")
