"""What a model holds, as plain data."""

import math
from collections import Counter
from contextlib import suppress
from typing import Any

from quantkit.api.decoders.description import describe_checkpoint
from quantkit.api.decoders.routing import holds_checkpoint
from quantkit.api.source import ModelSource
from quantkit.errors import QuantkitError
from quantkit.importer.layer_names import name_sources
from quantkit.importer.tflite import read_tflite
from quantkit.ir import Model, Node, Tensor
from quantkit.ir.pins import only_rounds
from quantkit.ir.tables import with_tables_looked_up
from quantkit.planner.pinned import description_notes


def describe(source: ModelSource) -> dict[str, Any]:
    """A float model as quantkit imports it, so with the names that rules match."""
    if holds_checkpoint(source.path):
        if flag := next(source.flags(), None):
            raise QuantkitError(f"A language model does not take {flag}. Leave it out.")
        return describe_checkpoint(source.path)
    as_written, imported = _open(source)
    model = with_tables_looked_up(as_written)
    names = {node.name: node.sources for node in (imported or model).nodes()}
    constants = {t.data.ctypes.data: t for t in model.tensors() if t.data is not None}
    weights: Counter[str] = Counter()
    for tensor in filter(_is_weight, constants.values()):
        weights[_stored_type(tensor)] += math.prod(tensor.shape or ())
    return {
        "model": str(source.path),
        "size": source.path.stat().st_size if source.path.is_file() else None,
        "quantized": _is_quantized(model),
        "has_state": model.has_state(),
        "parameters": dict(weights.most_common()),
        "ops": dict(Counter(n.custom_code or n.op for n in as_written.nodes()).most_common()),
        "metadata": list(model.metadata),
        "signatures": [
            {
                "key": signature.key,
                "inputs": [_port(*item) for item in signature.input_tensors().items()],
                "outputs": [_port(*item) for item in signature.output_tensors().items()],
            }
            for signature in model.signatures
        ],
        "layers": [
            _layer(node, node.sources if imported in (model, None) else names.get(node.name, []))
            for node in model.nodes()
        ],
        "takes_rules": imported is not None,
        "notes": model.notes + (description_notes(imported) if imported else []),
    }


def _open(source: ModelSource) -> tuple[Model, Model | None]:
    """The model to show, and the one that rules would apply to.

    A .tflite that is quantized, or that cannot be imported, is shown as it is. So is one with
    float16 weights, though import folds their DEQUANTIZE ops away.
    """
    as_written = None
    if source.path.is_file():
        with suppress(QuantkitError):
            as_written = read_tflite(source.path)
    if as_written is None or any(source.flags()):
        imported = source.load(static=False)
        return imported, imported
    if not any(t.quantization and not only_rounds(t) for t in as_written.tensors()):
        try:
            imported = source.load(static=False)
            return as_written if _is_quantized(as_written) else imported, imported
        except QuantkitError as refusal:
            as_written.notes.append(f"It cannot be quantized: {refusal}")
    name_sources(as_written)
    return as_written, None


def _is_quantized(model: Model) -> bool:
    stored = (tensor for tensor in model.tensors() if not only_rounds(tensor))
    return any(tensor.quantization or tensor.dtype == "float16" for tensor in stored)


def _is_weight(tensor: Tensor) -> bool:
    real = tensor.quantization is not None or tensor.dtype.startswith("float")
    return real and tensor.data is not None


def _stored_type(tensor: Tensor) -> str:
    return f"{tensor.index_bits}-bit table-coded" if tensor.index_bits else tensor.dtype


def _port(name: str, tensor: Tensor) -> dict[str, Any]:
    return {"name": name, **_tensor(tensor)}


def _tensor(tensor: Tensor) -> dict[str, Any]:
    parameters = tensor.quantization
    one = parameters if parameters and parameters.scale.size == 1 else None
    scale = one.scale.item() if one else math.nan
    return {
        "dtype": tensor.dtype,
        "shape": None if tensor.shape is None else [int(size) for size in tensor.shape],
        "scale": scale if math.isfinite(scale) else None,
        "zero_point": one.zero_point.item(0) if one and one.zero_point.size else None,
    }


def _weights(tensor: Tensor) -> dict[str, Any]:
    return _tensor(tensor) | {"dtype": _stored_type(tensor)}


def _layer(node: Node, names: list[str]) -> dict[str, Any]:
    weights = [tensor for tensor in node.operands if _is_weight(tensor)]
    largest = max(weights, key=lambda tensor: math.prod(tensor.shape or ()), default=None)
    return {
        "name": node.name,
        "names": names,
        "op": node.custom_code or node.op,
        "graph": node.graph.name,
        "output": _tensor(node.outputs[0]) if node.outputs else None,
        "weights": _weights(largest) if largest else None,
    }
