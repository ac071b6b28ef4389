"""Unique tensor names."""

from collections.abc import Iterable

from quantkit.ir.model import Model


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._suffixes = dict.fromkeys(taken, 0)

    @classmethod
    def of(cls, model: Model) -> "Names":
        return cls(tensor.name for tensor in model.tensors())

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._suffixes:
            self._suffixes[wanted] += 1
            name = f"{wanted}#{self._suffixes[wanted]}"
        self._suffixes[name] = 0
        return name


def make_names_unique(model: Model) -> None:
    """Rename repeats. The signatures' inputs and outputs get first pick, as apps look them up."""
    names = Names()
    edges = [t for s in model.signatures for t in (*s.graph.inputs, *s.graph.outputs)]
    for tensor in dict.fromkeys([*edges, *model.tensors()]):
        tensor.name = names.fresh(tensor.name or "tensor")


def joined_names(name: str) -> list[str]:
    """In a file, converters name a fused layer's tensor by all its layers, with ";" between."""
    return name.split(";")
