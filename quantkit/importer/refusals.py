"""Errors for models that cannot be quantized, worded alike for every source format."""

from collections.abc import Sequence
from typing import NamedTuple

from quantkit.errors import QuantkitError
from quantkit.escaping import printable


class LackingOp(NamedTuple):
    """With a node that uses it, and why it cannot be written with builtin ops, where known."""

    op: str
    node: str = ""
    reason: str = ""


# What to do about the ops whose names hold one of these words.
_ADVICE = {
    ("TensorList",): "A loop's arrays need fixed sizes, so try --input-shape.",
    ("String", "Cross", "Regex", "Table"): (
        "Hash, split or look up features in the app, and start the model at the ids."
    ),
    ("FakeQuant", "FAKE_QUANT", "AndDequantize", "DEQUANTIZE"): (
        "docs/pinned.md lists the quantization schemes that are kept."
    ),
    ("Decode", "ParseExample"): "Decode in the app, and start the model at the decoded values.",
}


def corrupt_error(source: object, cause: str) -> QuantkitError:
    return QuantkitError(f"{source} is truncated or corrupt: {cause}. Export or copy it again.")


def already_quantized_error(source: object, evidence: str) -> QuantkitError:
    return QuantkitError(
        f"{source} is already quantized: {evidence}. Give the float model that it was made from. "
        "`quantkit compare` measures a quantized file."
    )


def tensorflow_ops_error(source: object, ops: Sequence[LackingOp]) -> QuantkitError:
    first: dict[str, str] = {}
    for op, node, reason in ops:
        where = f" (in {node!r}{reason and ': '}{printable(reason)})" if node else ""
        first.setdefault(op, f"{op!r}{where}")
    advice = [
        text for words, text in _ADVICE.items() if any(w in op for w in words for op in first)
    ]
    advice.append(
        "Rewrite those layers with ops that TFLite has, move them out of the model, or end it "
        "before them with --outputs."
    )
    return QuantkitError(
        f"{source} needs TensorFlow ops that TFLite lacks: {', '.join(first.values())}. "
        + " ".join(advice)
    )
