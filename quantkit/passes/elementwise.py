"""What TFLite's elementwise ops compute on floats."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from quantkit.ir import Array, Node

# ONNX import recognises curves among these, so the list must not change.
CONTINUOUS: dict[str, Callable[..., Any]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "NEG": np.negative,
    "ABS": np.abs,
    "SQUARE": np.square,
    "POW": np.power,
    "ATAN2": np.arctan2,
    "EXP": np.exp,
    "LOG": np.log,
    "SQRT": np.sqrt,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "SIN": np.sin,
    "COS": np.cos,
    "TANH": np.tanh,
    "LOGISTIC": lambda x: 1 / (1 + np.exp(-x)),
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "RELU_N1_TO_1": lambda x: np.clip(x, -1, 1),
}

_erf = np.vectorize(math.erf, otypes=[float])


def _gelu(x: Array, approximate: bool = False) -> Array:
    if approximate:
        return np.asarray(x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2)
    return np.asarray(x * (1 + _erf(x / math.sqrt(2))) / 2)


# EQUAL is left out: sampling a curve would miss the one point where it holds.
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **CONTINUOUS,
    "CEIL": np.ceil,
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "FLOOR": np.floor,
    "FLOOR_DIV": np.floor_divide,
    "FLOOR_MOD": np.mod,
    "GELU": _gelu,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "HARD_SWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "LEAKY_RELU": lambda x, alpha=0.0: np.where(x > 0, x, alpha * x),
    "LESS": np.less,
    "LESS_EQUAL": np.less_equal,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_NOT": np.logical_not,
    "LOGICAL_OR": np.logical_or,
    "RELU_0_TO_1": lambda x: np.clip(x, 0, 1),
    "ROUND": np.rint,
    "SELECT": np.where,
    "SELECT_V2": np.where,
    "SIGN": np.sign,
    "SQUARED_DIFFERENCE": lambda x, y: np.square(x - y),
    "ZEROS_LIKE": np.zeros_like,
}


def evaluate_elementwise(node: Node, operands: Sequence[Array]) -> Array:
    options = {key: node.options[key] for key in ("alpha", "approximate") if key in node.options}
    result = ELEMENTWISE[node.op](*operands, **options)
    return np.asarray(result if node.activation == "NONE" else ELEMENTWISE[node.activation](result))
