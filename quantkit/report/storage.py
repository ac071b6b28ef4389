"""Where a file's bytes are."""

from collections import Counter

from quantkit.ir import Model, Tensor
from quantkit.ir.packing import PACKED_BITS
from quantkit.ir.tables import DECODE, operands_for


def bytes_by_kind(model: Model, file_size: int) -> dict[str, int]:
    """Largest first. They add up to the file's size."""
    kinds: Counter[str] = Counter()
    for tensor in stored_constants(model):
        kinds[_kind(tensor)] += stored_bytes(tensor)
    kinds["scales"] = _parameter_bytes(model)
    kinds["graph and names"] = file_size - kinds.total()
    return {kind: size for kind, size in sorted(kinds.items(), key=_largest) if size > 0}


def stored_constants(model: Model) -> set[Tensor]:
    """For each buffer, the first tensor that holds it."""
    first: dict[tuple[object, ...], Tensor] = {}
    for tensor in model.tensors():
        if tensor.data is not None:
            first.setdefault(_buffer(tensor), tensor)
    return set(first.values())


def stored_bytes(tensor: Tensor) -> int:
    assert tensor.data is not None
    if tensor.index_bits and (operands := operands_for(tensor)):
        return sum(operand.nbytes for operand in operands)
    return -(-tensor.data.nbytes * PACKED_BITS.get(tensor.dtype, 8) // 8)


def _buffer(tensor: Tensor) -> tuple[object, ...]:
    assert tensor.data is not None
    if tensor.dtype in PACKED_BITS:
        # Unpacked when read, so each has an address of its own; a sample tells them apart.
        flat = tensor.data.reshape(-1)
        return flat.size, flat[:: 1 + flat.size // 4096].tobytes()
    return tensor.data.ctypes.data, tensor.data.nbytes


def _kind(tensor: Tensor) -> str:
    if decodes := [node for node in tensor.readers if node.custom_code == DECODE]:
        return "table indices" if tensor in decodes[0].inputs[::2] else "tables"
    if tensor.dtype in ("int32", "int64"):
        return "biases" if tensor.quantization else "shapes and indices"
    return f"{tensor.dtype} weights"


def _parameter_bytes(model: Model) -> int:
    """The arrays are views of the file, where a writer may have stored equal ones once."""
    parameters = [tensor.quantization for tensor in model.tensors() if tensor.quantization]
    arrays = [p.scale for p in parameters] + [p.zero_point for p in parameters if not p.block_size]
    # One zero point may stand for all.
    sizes = {a.ctypes.data: a.nbytes if any(a.strides) else a.itemsize for a in arrays}
    return sum(sizes.values())


def _largest(entry: tuple[str, int]) -> tuple[int, str]:
    return -entry[1], entry[0]
