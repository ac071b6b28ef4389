"""Change a layer's weights only where the file then holds them no more often than before."""

from collections.abc import Callable, Hashable

from quantkit.ir import Array, Model, Node
from quantkit.ir.parameters import Parameter, Parameters

# Weights may be mapped from a file, but each changed copy takes memory.
MAX_COPIED_BYTES = 1 << 30


class TiedWeights:
    def __init__(self, model: Model) -> None:
        self._model, self._room = model, MAX_COPIED_BYTES
        self._parameters: Parameters | None = None
        self._decided: dict[Parameter, Array | None] = {}

    def clear(self) -> None:
        """Forget who holds what, as the model has changed."""
        self._parameters, self._decided = None, {}

    def replacement(
        self, layer: Node, change_of: Callable[[Node], Hashable], compute: Callable[[], Array]
    ) -> Array | None:
        """One array for all holders of the layer's weights, if `change_of` each is the same."""
        self._parameters = self._parameters or Parameters(self._model)
        weights = self._parameters.of(layer.input(1))
        if weights not in self._decided:
            change, size = change_of(layer), weights.data.nbytes
            allowed = size <= self._room and all(
                isinstance(user, Node) and index == 1 and change_of(user) == change
                for user, index in weights.uses
            )
            self._room -= size if allowed else 0
            self._decided[weights] = compute() if allowed else None
        return self._decided[weights]
