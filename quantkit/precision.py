"""The ways one layer can be computed. A built-in recipe asks for one of them everywhere."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    name: str
    weights: str
    # The type of the tensors between ops.
    activations: str = "float32"
    # The kernel quantizes its float input on each call and multiplies in integers.
    dynamic: bool = False

    @property
    def static(self) -> bool:
        """Whether activations have scales that come from calibration."""
        return self.activations != "float32"


FLOAT = Precision("float", "float32")
FP16 = Precision("fp16", "float16")
WEIGHTS_INT8 = Precision("weights-int8", "int8")
DYNAMIC_INT8 = Precision("dynamic-int8", "int8", dynamic=True)
DYNAMIC_INT4 = Precision("dynamic-int4", "int4", dynamic=True)
INT8 = Precision("int8", "int8", "int8")
INT16X8 = Precision("int16x8", "int8", "int16")
W4A8 = Precision("w4a8", "int4", "int8")

PRECISIONS = {
    p.name: p for p in (FLOAT, FP16, WEIGHTS_INT8, DYNAMIC_INT8, DYNAMIC_INT4, INT8, INT16X8, W4A8)
}
