"""Arm's Ethos-U NPUs. What Vela does not put on the NPU runs on TFLite Micro beside it."""

from dataclasses import replace

from quantkit.errors import QuantkitError
from quantkit.execution import LITERT
from quantkit.ops import op_names
from quantkit.precision import DYNAMIC_INT8, FLOAT, INT8, INT16X8
from quantkit.targets.costs import Costs
from quantkit.targets.micro import MICRO
from quantkit.targets.vela import VELA, VelaResult

# Every Ethos-U runs these, and TFLite Micro does not.
_NPU_ONLY = {
    INT8: frozenset(op_names("EXP GELU LOG RELU_0_TO_1 RELU_N1_TO_1 TILE")),
    INT16X8: frozenset(op_names("EXP LOG MIRROR_PAD REDUCE_MAX REDUCE_MIN TILE")),
}

ETHOS_U = replace(
    MICRO,
    name="ethos-u",
    # The host cannot run Vela's output, and only LiteRT has every op of its input.
    runtime=LITERT,
    extra=VELA,
    precisions=(INT8, INT16X8),
    kernels={
        **{p: MICRO.kernels[p] | ops for p, ops in _NPU_ONLY.items()},
        DYNAMIC_INT8: MICRO.kernels[DYNAMIC_INT8],
    },
    # Assumed: the NPU does int16 at half speed, and float leaves it for a far slower CPU.
    costs=Costs(
        convolution={INT8: 1, INT16X8: 2, FLOAT: 1000},
        matrix={INT8: 1, INT16X8: 2, FLOAT: 1000},
        value={"int8": 16, "int16": 32, "float32": 1000},
        conversion=32,
        conversion_overhead=1000,
    ),
    wide=INT16X8,
    placements=("inline",),
    default_io="int8",
)


def check_fallbacks(result: VelaResult) -> None:
    """Refuse a compiled file in which Vela left the CPU an op that only the NPU has."""
    stranded = [
        str(op)
        for op in result.cpu_ops
        if any(op.op in ops and op.dtype == p.activations for p, ops in _NPU_ONLY.items())
    ]
    if stranded:
        raise QuantkitError(
            f"Vela left to the CPU what TFLite Micro has no kernel for: {'; '.join(stranded)}. "
            "Rebuild the model without these ops, or choose another --accelerator."
        )
