"""One-op models that place the faults of older releases, beyond the targets' own cases."""

import numpy as np

from quantkit.ir import Array
from tests.targets.cases import Case, In


def _floats(*shape: int) -> Array:
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def _dense(variant: str, shape: tuple[int, ...], units: int = 6, **options: object) -> Case:
    return Case(
        "FULLY_CONNECTED", variant, (In(shape), _floats(units, 32), _floats(units)), options
    )


def _broadcast(op: str, rank: int, result: str = "float32") -> Case:
    operands = In((2,) * rank, 1, 2), In((2, 1, 2), 1, 2)
    return Case(op, f"over {rank} axes", operands, outputs=(result,))


_SIX, _SEVEN, _ONES = In((2,) * 6), In((2,) * 7), np.ones(6, np.int32)
_IMAGE, _STEPS = In((1, 6, 6, 4)), {"stride_w": 1, "stride_h": 1}
RELEASE_CASES = (
    _dense("a vector", (32,), keep_num_dims=True),
    _dense("rank 4", (1, 2, 3, 32), keep_num_dims=True),
    _dense("merges rows", (2, 3, 32)),
    _dense("three units", (2, 32), 3),
    _dense("four units", (2, 32), 4),
    Case("CONV_2D", "large bias", (_IMAGE, _floats(6, 3, 3, 4), 100 * _floats(6)), _STEPS),
    Case(
        "DEPTHWISE_CONV_2D",
        "large bias",
        (_IMAGE, _floats(1, 3, 3, 4), 100 * _floats(4)),
        _STEPS | {"depth_multiplier": 1},
    ),
    Case("CONV_2D", "signs", (_IMAGE, np.sign(_floats(6, 3, 3, 4)), _floats(6)), _STEPS),
    *(_broadcast(op, 5) for op in ("FLOOR_DIV", "FLOOR_MOD", "POW", "PRELU")),
    *(_broadcast(op, 5, "bool") for op in ("EQUAL", "GREATER", "GREATER_EQUAL", "NOT_EQUAL")),
    _broadcast("DIV", 6),
    Case("SQUARED_DIFFERENCE", "of groups", (In((2, 4, 4, 2, 3)), In((2, 1, 1, 2, 1)))),
    Case("SQUARED_DIFFERENCE", "5 unlike axes", (In((2,) * 5), In((2, 1, 2, 1, 2)))),
    Case("SQUARED_DIFFERENCE", "6 unlike axes", (In((2,) * 6), In((2, 1, 2, 1, 2, 1)))),
    Case("MAXIMUM", "rank 7", (_SEVEN, _SEVEN)),
    Case("SELECT_V2", "over 6 axes", (In((2, 1), dtype="bool"), _SIX, _SIX)),
    Case("SLICE", "rank 6", (_SIX, 0 * _ONES, _ONES)),
    Case("STRIDED_SLICE", "rank 6", (_SIX, 0 * _ONES, _ONES, _ONES)),
)
