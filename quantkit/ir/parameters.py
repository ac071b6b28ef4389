"""Weights as things of their own, apart from the tensors that hold them in each graph."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.ir.graph import Node, Use
from quantkit.ir.model import Model
from quantkit.ir.names import Names
from quantkit.ir.tensor import Array, Tensor

_PEEK = 64


@dataclass(eq=False)
class Parameter:
    """One float constant with all its uses, in any signature. A file stores it once."""

    data: Array
    tensors: list[Tensor]

    @property
    def uses(self) -> list[Use]:
        return [use for tensor in self.tensors for use in tensor.uses]


class Parameters:
    """Those of one model. Files do not say which weights are tied, so equal values are."""

    def __init__(self, model: Model) -> None:
        """Also makes the tensors of a parameter share one array."""
        self._of: dict[Tensor, Parameter] = {}
        seen: dict[Hashable, list[Parameter]] = {}
        for tensor in model.tensors():
            if tensor.is_float and (data := tensor.data) is not None:
                alike = seen.setdefault((data.shape, data.flat[:_PEEK].tobytes()), [])
                parameter = next((known for known in alike if _equal(known.data, data)), None)
                if parameter is None:
                    alike.append(parameter := Parameter(data, []))
                parameter.tensors.append(tensor)
                tensor.data, self._of[tensor] = parameter.data, parameter

    def of(self, tensor: Tensor) -> Parameter:
        """A constant that was made later is a parameter of its own."""
        if tensor not in self._of:
            assert tensor.data is not None
            self._of[tensor] = Parameter(tensor.data, [tensor])
        return self._of[tensor]

    def assign(self, inputs: Sequence[tuple[Node, int]], value: Array, names: Names) -> None:
        """Make these inputs read one new parameter. Other readers keep the old one."""
        parameter = Parameter(np.ascontiguousarray(value, np.float32), [])
        holders: dict[Tensor, list[tuple[Node, int]]] = {}
        for node, index in inputs:
            holders.setdefault(node.input(index), []).append((node, index))
        for old, uses in holders.items():
            dropped = len(uses) == len(old.uses)
            tensor = Tensor.constant(old.name if dropped else names.fresh(old.name), parameter.data)
            for node, index in uses:
                node.set_input(index, tensor)
            parameter.tensors.append(tensor)
            self._of[tensor] = parameter
            if dropped and old in self._of:
                # Its values are freed, if it was their last holder.
                self._of.pop(old).tensors.remove(old)


def _equal(first: Array, second: Array) -> bool:
    same_memory = first is second or first.__array_interface__ == second.__array_interface__
    return same_memory or np.array_equal(first.view(np.uint32), second.view(np.uint32))
