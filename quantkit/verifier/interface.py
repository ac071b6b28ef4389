"""Pair a quantized file's signatures, inputs and outputs with the float model's."""

from collections.abc import Mapping
from dataclasses import replace

from quantkit.errors import QuantkitError
from quantkit.ir import Model, Signature, Tensor
from quantkit.ir.tensor import same_shape


def with_names_of(float_model: Model, quantized: Model) -> Model:
    """`quantized` under the float model's names; the same object if it has them already."""
    available = {signature.key: signature for signature in quantized.signatures}
    renamed: dict[Signature, Signature] = {}
    for wanted in float_model.signatures:
        alone = len(float_model.signatures) == len(available) == 1
        found = quantized.signatures[0] if alone else available.get(wanted.key)
        if found is None:
            raise QuantkitError(
                f"The quantized file has no signature {wanted.key!r}; it has {list(available)}. "
                "Pick those that both models have with --signature."
            )
        inputs = _pair("input", wanted.input_tensors(), found.input_tensors())
        outputs = _pair("output", wanted.output_tensors(), found.output_tensors())
        if wanted.key != found.key or any(a != b for a, b in (*inputs.items(), *outputs.items())):
            renamed[found] = Signature(
                wanted.key,
                found.graph,
                {name: found.inputs[other] for name, other in inputs.items()},
                {name: found.outputs[other] for name, other in outputs.items()},
            )
    if not renamed:
        return quantized
    return replace(quantized, signatures=[renamed.get(s, s) for s in quantized.signatures])


def _pair(role: str, wanted: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> dict[str, str]:
    """By name, then by the tensor's name, then by a shape that leaves no doubt."""
    pairs = {name: name for name in wanted if name in found}
    for name, tensor in wanted.items():
        if name not in pairs:
            free = [n for n in found if n not in pairs.values() and same_shape(tensor, found[n])]
            fitting = [n for n in free if found[n].name == tensor.name] or free
            if len(fitting) == 1:
                pairs[name] = fitting[0]
    if not len(pairs) == len(wanted) == len(found) or not all(
        same_shape(wanted[name], found[other]) for name, other in pairs.items()
    ):
        raise QuantkitError(
            f"The two models' {role}s do not match: the float model has {_listed(wanted)}, and the "
            f"quantized file has {_listed(found)}. Give the model that the file was made from, "
            "with the --layout, --input-shape, --outputs and --split-outputs that it was made with."
        )
    return pairs


def _listed(tensors: Mapping[str, Tensor]) -> str:
    return ", ".join(f"{name!r} {list(tensor.shape or ())}" for name, tensor in tensors.items())
