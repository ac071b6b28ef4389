"""How the user asked for a model's inputs and outputs to differ from its source's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Edges:
    # The names of the tensors that the model ends at; empty for the source's own outputs.
    outputs: tuple[str, ...] = ()
    split_outputs: bool = False

    def flags(self) -> list[str]:
        words = [word for name in self.outputs for word in ("--outputs", name)]
        return words + ["--split-outputs"] * self.split_outputs

    def over(self, other: "Edges") -> "Edges":
        """`other`, with whatever is set here."""
        return Edges(**{name: value or vars(other)[name] for name, value in vars(self).items()})
