"""Arm's Ethos-U NPUs. What Vela does not put on the NPU runs on TFLite Micro beside it."""

from dataclasses import replace
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.execution import LITERT
from quantkit.ops import op_names
from quantkit.precision import DYNAMIC_INT8, FLOAT, INT8, INT16X8
from quantkit.targets.compiler import Compiled, Compiler
from quantkit.targets.conditions import by_op
from quantkit.targets.costs import Costs
from quantkit.targets.micro import REFERENCE_LIMITS, REFERENCE_ONE_SCALE
from quantkit.targets.micro import TARGET as MICRO
from quantkit.targets.vela import VELA, accelerator_name, compile_for_npu

# Every Ethos-U runs these, and TFLite Micro does not.
_NPU_ONLY = {
    INT8: frozenset(op_names("EXP GELU LOG RELU_0_TO_1 RELU_N1_TO_1 TILE")),
    INT16X8: frozenset(op_names("EXP LOG MIRROR_PAD REDUCE_MAX REDUCE_MIN TILE")),
}


def check_fallbacks(result: Compiled) -> None:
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


def _compile(path: Path, accelerator: str) -> Compiled:
    compiled = compile_for_npu(path, accelerator)
    check_fallbacks(compiled)
    return compiled


TARGET = replace(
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
    # The NPU has none of CMSIS-NN's limits. An op that falls back into one gets a warning.
    conditions=by_op(*REFERENCE_LIMITS),
    per_tensor_weights=REFERENCE_ONE_SCALE,
    # Assumed: the NPU does int16 at half speed, and float leaves it for a far slower CPU.
    costs=Costs(
        convolution={INT8: 1, INT16X8: 2, FLOAT: 1000},
        matrix={INT8: 1, INT16X8: 2, FLOAT: 1000},
        value={"int8": 16, "int16": 32, "float32": 1000},
        conversion=32,
        conversion_overhead=1000,
    ),
    wide=INT16X8,
    compiler=Compiler(accelerator_name, _compile, "_vela"),
    check_runs=None,
    default_io="int8",
)
