"""TFLite's elementwise ops: what each computes, and in which types."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.importer.values import sizes
from quantkit.importer.values.scope import current
from quantkit.importer.values.sizes import Size, Symbolic
from quantkit.importer.values.value import Unsupported
from quantkit.passes.elementwise import CONTINUOUS

NUMBERS = ("float32", "int32", "int64")
_FLOAT, _BOOL, _NARROW = ("float32",), ("bool",), ("float32", "int32")


@dataclass(frozen=True)
class Elementwise:
    """`on_sizes` computes it for symbolic sizes, and gives None where it cannot."""

    compute: Callable[..., Any]
    types: tuple[str, ...] = _FLOAT
    on_sizes: Callable[..., Any] | None = None
    result: str | None = None


def _comparison(compute: Callable[..., Any], types: tuple[str, ...] = NUMBERS) -> Elementwise:
    def on_sizes(a: Size, b: Size) -> Any:
        if not isinstance(a - b, Symbolic):
            return compute(a - b, 0)
        # Exporters compare shapes with -1. Nothing else is assumed, as an input may be empty.
        if isinstance(b, int) and b < 0 and sizes.at_least(a, 0):
            return compute(0, b)
        return None

    return Elementwise(compute, types, on_sizes, "bool")


def _divide_sizes(a: Size, b: Size) -> Size | None:
    """ONNX rounds toward zero, which is the floor if the quotient is not negative."""
    return a // b if b != 0 and sizes.at_least(a // b, 0) else None


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


COMPARISONS = {
    "EQUAL": _comparison(np.equal, NUMBERS + _BOOL),
    "NOT_EQUAL": _comparison(np.not_equal, NUMBERS + _BOOL),
    "LESS": _comparison(np.less),
    "LESS_EQUAL": _comparison(np.less_equal),
    "GREATER": _comparison(np.greater),
    "GREATER_EQUAL": _comparison(np.greater_equal),
}
KERNELS = {
    **{op: Elementwise(compute) for op, compute in CONTINUOUS.items()},
    **COMPARISONS,
    "ADD": Elementwise(np.add, NUMBERS, lambda a, b: a + b),
    "SUB": Elementwise(np.subtract, NUMBERS, lambda a, b: a - b),
    "MUL": Elementwise(np.multiply, NUMBERS, lambda a, b: a * b),
    "DIV": Elementwise(_divide, _NARROW, _divide_sizes),
    "FLOOR_MOD": Elementwise(np.mod, NUMBERS, lambda a, b: a % b if b != 0 else None),
    "MAXIMUM": Elementwise(np.maximum, NUMBERS, sizes.maximum),
    "MINIMUM": Elementwise(np.minimum, NUMBERS, sizes.minimum),
    "NEG": Elementwise(np.negative, NUMBERS, lambda a: -a),
    "ABS": Elementwise(np.abs, _NARROW, lambda a: a if sizes.at_least(a, 0) else None),
    "SIGN": Elementwise(np.sign, _NARROW),
    "FLOOR": Elementwise(np.floor, on_sizes=lambda a: a),
    "CEIL": Elementwise(np.ceil, on_sizes=lambda a: a),
    "ROUND": Elementwise(np.rint),
    "LOGICAL_AND": Elementwise(np.logical_and, _BOOL),
    "LOGICAL_OR": Elementwise(np.logical_or, _BOOL),
    "LOGICAL_NOT": Elementwise(np.logical_not, _BOOL),
}


def kernel_type(op: str, dtype: str, types: Collection[str]) -> str:
    """The type in which a kernel that takes `types` can work on `dtype`."""
    if dtype in types:
        return dtype
    if dtype == "float32" or "int32" not in types:
        raise Unsupported(f"TFLite has no {op} for {dtype}")
    if dtype == "int64":
        current().shared.note(f"{op} on int64 runs in int32, so its values must fit 32 bits")
    return "int32"
