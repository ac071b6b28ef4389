"""Errors for models that cannot be quantized, worded alike for every source format."""

from collections.abc import Mapping

from quantkit.errors import QuantkitError


def corrupt_error(source: object, cause: str) -> QuantkitError:
    return QuantkitError(f"{source} is truncated or corrupt: {cause}. Export or copy it again.")


def fake_quant_error(source: object) -> QuantkitError:
    return QuantkitError(
        f"{source} was trained with FakeQuant ops (quantization-aware training), which quantkit "
        "does not support. Give it the float model from before that training, or convert this "
        "one with TFLiteConverter, which keeps the learned ranges."
    )


def already_quantized_error(source: object, evidence: str) -> QuantkitError:
    return QuantkitError(
        f"{source} is already quantized: {evidence}. Give the float model that it was made from. "
        "`quantkit compare` measures a quantized file."
    )


def tensorflow_ops_error(source: object, ops: Mapping[str, str]) -> QuantkitError:
    """`ops` gives for each op the name of one node that uses it, or nothing."""
    listed = ", ".join(f"{op!r} (in {node!r})" if node else repr(op) for op, node in ops.items())
    advice = "Rewrite those layers with ops that TFLite has, or move them out of the model."
    if any(op.startswith("TensorList") for op in ops):
        advice = f"A loop's arrays need fixed sizes, so try --input-shape. {advice}"
    return QuantkitError(f"{source} needs TensorFlow ops that TFLite lacks: {listed}. {advice}")
