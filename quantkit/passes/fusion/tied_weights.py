"""Change a layer's weights only where the file then holds them no more often than before."""

from collections import defaultdict
from collections.abc import Callable, Hashable

import numpy as np

from quantkit.ir import Array, Model, Node, Tensor

# Weights may be mapped from a file, but each changed copy takes memory.
MAX_COPIED_BYTES = 1 << 30
_SAMPLED_VALUES = 256


class TiedWeights:
    """Finds equal weights by their values: each graph has tensors of its own."""

    def __init__(self, model: Model) -> None:
        self._model, self._room = model, MAX_COPIED_BYTES
        self._alike: defaultdict[Hashable, list[Tensor]] = defaultdict(list)
        self._decided: dict[Tensor, Array | None] = {}

    def clear(self) -> None:
        """Forget who holds what, as the model has changed."""
        self._alike.clear()
        self._decided.clear()

    def replacement(
        self, layer: Node, change_of: Callable[[Node], Hashable], compute: Callable[[], Array]
    ) -> Array | None:
        """One array for all holders of the layer's weights, if `change_of` each is the same."""
        weights = layer.input(1)
        if weights not in self._decided:
            equal, change = self._equal_to(weights), change_of(layer)
            agreed = all(
                isinstance(user, Node) and index == 1 and change_of(user) == change
                for tensor in equal
                for user, index in tensor.uses
            ) and all(tensor.shape == weights.shape for tensor in equal)
            size = np.asarray(weights.data).nbytes
            allowed = agreed and size <= self._room
            self._room -= size if allowed else 0
            self._decided |= dict.fromkeys(equal, compute() if allowed else None)
        return self._decided[weights]

    def _equal_to(self, weights: Tensor) -> list[Tensor]:
        if not self._alike:
            for tensor in self._model.tensors():
                if tensor.is_float and tensor.data is not None:
                    self._alike[_sample(tensor.data)].append(tensor)
        data = np.asarray(weights.data)
        return [t for t in self._alike[_sample(data)] if _same_bits(np.asarray(t.data), data)]


def _sample(data: Array) -> Hashable:
    return data.size, data.flat[:: data.size // _SAMPLED_VALUES + 1].tobytes()


def _same_bits(a: Array, b: Array) -> bool:
    return a is b or np.array_equal(a.reshape(-1).view(np.uint32), b.reshape(-1).view(np.uint32))
