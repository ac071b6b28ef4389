"""How the user asked for a model's inputs and outputs to differ from its source's."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BRIGHTEST = 255.0


@dataclass(frozen=True)
class Normalization:
    """The source model takes (pixels - mean) / std, with red and blue first swapped if `bgr`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool

    def __str__(self) -> str:
        mean, std = (",".join(f"{x:.9g}" for x in values) for values in (self.mean, self.std))
        return f"--mean {mean} --std {std}{' --bgr' * self.bgr}"

    def order(self, channels: int) -> NDArray[np.intp]:
        """Which channel of a pixel each of the source's is, and the reverse."""
        return np.array([2, 1, 0, 3][:channels] if self.bgr and channels > 2 else range(channels))


@dataclass(frozen=True)
class Edges:
    # The names of the tensors that the model ends at; empty for the source's own outputs.
    outputs: tuple[str, ...] = ()
    split_outputs: bool = False
    folded: Normalization | None = None

    def __str__(self) -> str:
        return " ".join([*self.flags(), *([str(self.folded)] if self.folded else [])]) or "none"

    def flags(self) -> list[str]:
        """Not for the normalization's values, which are options of the data."""
        words = [word for name in self.outputs for word in ("--outputs", name)]
        words += ["--split-outputs"] if self.split_outputs else []
        return words + (["--fold-normalization"] if self.folded else [])

    def over(self, other: "Edges") -> "Edges":
        """`other`, with whatever is set here."""
        return Edges(**{name: value or vars(other)[name] for name, value in vars(self).items()})
