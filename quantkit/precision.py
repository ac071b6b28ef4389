"""The ways one layer can be computed: a format for its weights, and a type for its activations."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class WeightFormat:
    """How weights are stored. Integers have a scale for each output channel, unless said here."""

    bits: int
    integer: bool = True
    per_tensor: bool = False
    # So many weights along a row share a scale.
    block: int = 0
    # The file holds indices of `bits` bits into a table of int8 values, which an op looks up as the
    # model runs. So weights that share a scale may take any 2**bits of the int8 values.
    table: bool = False
    # All channels take their values from the same table, though each may have its own scale.
    one_table: bool = False

    @property
    def dtype(self) -> str:
        """Of the weights that the layer reads."""
        return "int8" if self.table else f"{'int' if self.integer else 'float'}{self.bits}"

    @property
    def narrow(self) -> bool:
        return self.bits < 8

    @property
    def stored_bits(self) -> float:
        """For each weight, with its share of a block's float16 scale."""
        return self.bits + (16 / self.block if self.block else 0)

    def with_one_scale(self) -> "WeightFormat":
        return replace(self, per_tensor=True, block=0, one_table=self.table)


@dataclass(frozen=True)
class Precision:
    """A built-in recipe asks for one of these everywhere."""

    name: str
    weights: WeightFormat
    # The type of the tensors between ops.
    activations: str = "float32"
    # The kernel quantizes its float input on each call and multiplies in integers.
    dynamic: bool = False
    # What a layer gets that cannot take this one. With none, it stays float.
    fallback: "Precision | None" = None

    @property
    def static(self) -> bool:
        """Whether activations have scales that come from calibration."""
        return self.activations != "float32"

    @property
    def without_narrow_weights(self) -> "Precision":
        narrow = self.weights.narrow and self.fallback
        return narrow.without_narrow_weights if narrow else self


FLOAT = Precision("float", WeightFormat(32, integer=False))
FP16 = Precision("fp16", WeightFormat(16, integer=False))
WEIGHTS_INT8 = Precision("weights-int8", WeightFormat(8))
DYNAMIC_INT8 = Precision("dynamic-int8", WeightFormat(8), dynamic=True, fallback=WEIGHTS_INT8)
DYNAMIC_INT4 = Precision(
    "dynamic-int4", WeightFormat(4, block=32), dynamic=True, fallback=DYNAMIC_INT8
)
DYNAMIC_INT4_PER_CHANNEL = Precision(
    "dynamic-int4-per-channel", WeightFormat(4), dynamic=True, fallback=DYNAMIC_INT4
)
INT8 = Precision("int8", WeightFormat(8), "int8")
INT16X8 = Precision("int16x8", WeightFormat(8), "int16")
W4A8 = Precision("w4a8", WeightFormat(4), "int8", fallback=INT8)
W3A8 = Precision("w3a8", WeightFormat(3, table=True), "int8", fallback=W4A8)
W2A8 = Precision("w2a8", WeightFormat(2, table=True), "int8", fallback=W4A8)

_DYNAMIC = DYNAMIC_INT8, DYNAMIC_INT4_PER_CHANNEL, DYNAMIC_INT4
# Those that TFLite's builtin ops compute.
BUILTIN = (FLOAT, FP16, WEIGHTS_INT8, *_DYNAMIC, INT8, INT16X8, W4A8)
PRECISIONS = {p.name: p for p in (*BUILTIN, W3A8, W2A8)}
