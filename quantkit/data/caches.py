"""Inputs that a model extends and returns, such as a decoder's KV cache. They start empty."""

from collections.abc import Iterable

import numpy as np

from quantkit.ir import Array, Model, Tensor

# Ops whose outputs hold values of one operand, by its position.
_MOVING_OPS = "CAST EXPAND_DIMS GATHER RESHAPE SLICE SQUEEZE STRIDED_SLICE TRANSPOSE UNPACK"
_CARRIED_OPERAND = dict.fromkeys(_MOVING_OPS.split(), 0) | {"SPLIT": 1}
_JOINING_OPS = ("CONCATENATION", "PACK")


def growing_axis(tensor: Tensor) -> int | None:
    """The axis of unknown size along which the model appends to this input, to return it."""
    shape = tensor.shape or ()
    unknown = [axis for axis, size in enumerate(shape) if size < 0]
    for carrier in _carriers([tensor]) if unknown else ():
        for node in carrier.readers:
            if node.op != "CONCATENATION" or not carrier.shape:
                continue
            joined = node.options.get("axis", 0) % len(carrier.shape)
            if carrier.shape[joined] < 0 and any(t.is_returned for t in _carriers(node.outputs)):
                # Keys and values may come stacked along a first axis, or be transposed.
                axis = joined - len(carrier.shape) + len(shape)
                return axis if axis in unknown else unknown[-1]
    return None


def empty_caches(model: Model) -> dict[str, dict[str, Array]]:
    """By signature and name, what the fed-back inputs that grow hold at the start of a stream."""
    fed = set(model.state_pairs.values())
    caches: dict[str, dict[str, Array]] = {}
    for signature in model.signatures:
        for name, tensor in signature.input_tensors().items():
            if name in fed and (axis := growing_axis(tensor)) is not None:
                shape = list(tensor.allocated_shape)
                shape[axis] = 0
                caches.setdefault(signature.key, {})[name] = np.zeros(shape, tensor.dtype)
    return caches


def _carriers(tensors: Iterable[Tensor]) -> list[Tensor]:
    """These tensors, and those that their values are only moved to."""
    found = list(tensors)
    for tensor in found:
        for node in tensor.readers:
            carried = node.optional_input(_CARRIED_OPERAND.get(node.op))
            if node.op in _JOINING_OPS or carried is tensor:
                found += [output for output in node.outputs if output not in found]
    return found
