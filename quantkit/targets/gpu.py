"""LiteRT's GPU accelerator. It computes in float16, and leaves to the CPU what it does not take."""

from dataclasses import replace

from quantkit.execution.runtimes import GPU
from quantkit.precision import FP16
from quantkit.targets.cpu import TARGET as CPU

TARGET = replace(
    CPU,
    name="gpu",
    runtime=GPU,
    fixed_shapes=True,
    default_precision=FP16,
    computes_in_float16=True,
)
