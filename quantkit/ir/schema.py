"""How the IR's names map to the TFLite schema. Shared by all that read or write a file."""

import re
from functools import cache
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as fb


def _members(enum: type) -> dict[str, int]:
    return {name: value for name, value in vars(enum).items() if not name.startswith("_")}


def by_code(codes: dict[str, int]) -> dict[int, str]:
    return {code: name for name, code in codes.items()}


OP_CODES = _members(fb.BuiltinOperator)
TYPE_CODES = {name.lower(): code for name, code in _members(fb.TensorType).items()}
OP_NAMES, TYPE_NAMES = by_code(OP_CODES), by_code(TYPE_CODES)
# Only the runtime can read their values.
OPAQUE_TYPES = ("resource", "variant")
OPTION_TABLES = _members(fb.BuiltinOptions)
OPTION_TABLES_2 = _members(fb.BuiltinOptions2)
ENUM_OPTIONS = {
    "padding": _members(fb.Padding),
    "fused_activation_function": _members(fb.ActivationFunctionType),
}

_IRREGULAR_TABLES = {
    "Pool2DOptions": "AVERAGE_POOL_2D MAX_POOL_2D L2_POOL_2D",
    "ReducerOptions": "MEAN SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN REDUCE_ANY REDUCE_ALL",
    "MaximumMinimumOptions": "MAXIMUM MINIMUM",
    "L2NormOptions": "L2_NORMALIZATION",
    "Conv3DOptions": "CONV_3D_TRANSPOSE",
    "RandomOptions": "RANDOM_UNIFORM RANDOM_STANDARD_NORMAL MULTINOMIAL",
    "SequenceRNNOptions": "UNIDIRECTIONAL_SEQUENCE_RNN",
    "ConcatEmbeddingsOptions": "CONCAT_EMBEDDINGS",
}


def numpy_type(dtype: str) -> np.dtype:
    """`object` for strings, and for the types that numpy lacks."""
    return np.dtype(dtype if dtype in np.sctypeDict else object)


@cache
def options_table(op: str) -> str | None:
    """The name of the table that holds an op's options."""
    for table, ops in _IRREGULAR_TABLES.items():
        if op in ops.split():
            return table
    wanted = f"{op.replace('_', '')}OPTIONS"
    return next((t for t in (*OPTION_TABLES, *OPTION_TABLES_2) if t.upper() == wanted), None)


def new_options(table: str) -> Any:
    return getattr(fb, f"{table}T")()


@cache
def option_fields(table: str) -> dict[str, str]:
    """The object API's field for each of a table's snake-case names."""
    fields = vars(new_options(table))
    return {re.sub(r"(?=[A-Z])", "_", field).lower(): field for field in fields}


def is_subgraph_field(name: str) -> bool:
    return name.endswith(("subgraph_index", "subgraph_indices")) or name in (
        "subgraph",
        "called_computations",
    )
