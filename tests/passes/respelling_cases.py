"""Small models that need a respelling on TFLite Micro, by the name of that respelling."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantkit.ir import Model, Tensor
from tests.planner.kit import Net, f32, i32


@dataclass(frozen=True)
class Case:
    respelling: str
    build: Callable[[Net, Tensor], Tensor]
    shape: tuple[int, ...] = (1, 4, 6)
    interval: tuple[float, float] = (-3, 3)
    label: str = ""
    # Of the respelled float model, and of the int8 file.
    float_db: float = 100
    least_db: float = 33

    def __str__(self) -> str:
        return f"{self.respelling} {self.label}".strip()

    def model(self) -> Model:
        net = Net()
        return net.model(self.build(net, net.input("x", self.shape)))

    def samples(self, count: int, seed: int) -> dict[str, np.ndarray]:
        shape = (count, *self.shape[self.shape[0] in (1, -1) :])
        return {"x": f32(np.random.default_rng(seed).uniform(*self.interval, shape))}


def softplus(n, x):
    return n.op("LOG", n.op("ADD", n.op("EXP", x), 1))


def mish(n, x, **options):
    return n.op("MUL", x, n.op("TANH", softplus(n, x)), name="mish", **options)


def onnx_mish(n, x):
    sigmoid = n.op("LOGISTIC", x)
    rise = n.op("MUL", sigmoid, n.op("SUB", 2, sigmoid))
    return n.op("MUL", x, n.op("DIV", rise, n.op("SUB", 2, rise)))


def swish(n, x):
    return n.op("DIV", x, n.op("ADD", n.op("EXP", n.op("NEG", x)), 1))


def other(n, x):
    """The same values in another order, so that an op of both has two variables."""
    return n.add("REVERSE_V2", [x, i32(2)], x.shape)


def positive(n, x):
    return n.op("GREATER", x, 0.0, dtype="bool")


def either_sign(n, x):
    return n.op("MUL", other(n, x), [1, -1, 1, -1, -1, 1])


def quadrants(n, x):
    return n.op("ATAN2", n.op("MUL", x, [1, 1, -1, -1, 1, -1]), either_sign(n, x))


def normalized(n, x):
    gates = n.op("LOGISTIC", x)
    return n.op("DIV", gates, n.add("SUM", [gates, i32(-1)], (1, 4, 1), keep_dims=True))


def repeat(n, x, axis, times):
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    factors = i32(*[1] * len(before), times, *[1] * len(after))
    tiled = n.add("TILE", [n.reshape(x, *before, 1, *after), factors], (*before, times, *after))
    return n.reshape(tiled, *before[:-1], before[-1] * times, *after)


def upsampled(n, x):
    return repeat(n, repeat(n, x, 1, 2), 2, 3)


def _volume_options(strides, padding):
    return {"padding": padding} | {f"stride_{a}": s for a, s in zip("dhw", strides, strict=True)}


def conv3d(window=(3, 2, 3), strides=(1, 1, 1), dilations=(1, 1, 1), padding="SAME"):
    def build(n, x):
        spans = (padding == "VALID") * (np.array(window) - 1) * dilations
        sizes = -((spans - x.shape[1:4]) // strides)
        options = _volume_options(strides, padding)
        options |= {f"dilation_{a}_factor": d for a, d in zip("dhw", dilations, strict=True)}
        weights, shape = n.normal(*window, x.shape[-1], 4), (x.shape[0], *sizes.tolist(), 4)
        y = n.add("CONV_3D", [x, weights, None], shape, name="volume", **options)
        return n.add("RELU", [n.add("ADD", [y, n.normal(4)], shape)], shape)

    return build


def conv3d_transpose(window, strides, padding):
    def build(n, x):
        spans = (padding == "VALID") * np.maximum(np.subtract(window, strides), 0)
        shape = (x.shape[0], *(np.multiply(x.shape[1:4], strides) + spans).tolist(), 4)
        sizes = i32(*shape)
        if shape[0] < 0:
            given = n.add("SHAPE", [x], (5,), "int32", out_type=2)
            batch = n.add("SLICE", [given, i32(0), i32(1)], (1,), "int32")
            sizes = n.add("CONCATENATION", [batch, sizes[1:]], (5,), "int32")
        operands = [sizes, n.normal(*window, 4, x.shape[-1]), x, n.normal(4)]
        return n.add("CONV_3D_TRANSPOSE", operands, shape, **_volume_options(strides, padding))

    return build


def guarded(n, x):
    is_finite = n.op("EQUAL", n.op("SUB", x, x), 0.0, dtype="bool")
    return n.op("SELECT_V2", is_finite, x, 0.0)


def sign_bit(n, x):
    return n.op("CAST", positive(n, x), dtype="int32")


def looked_up(n, x):
    ids = sign_bit(n, x)
    wrapped = n.add("ADD", [ids, np.int32(2)], ids.shape, "int32")
    chosen = n.add("SELECT", [positive(n, other(n, x)), wrapped, ids], ids.shape, "int32")
    return n.add("GATHER", [f32([1, -2, 3, 5]), chosen], ids.shape)


def masked(n, x):
    large = n.op("GREATER", x, 2.0, dtype="bool")
    kept = n.add("REDUCE_ANY", [large, i32(-1)], (1, 4, 1), "bool", keep_dims=True)
    return n.op("SELECT_V2", kept, x, 0.0)


def spectrum(part, lengths):
    def build(n, x):
        shape = (1, lengths[0], lengths[1] // 2 + 1)
        transformed = n.add("RFFT2D", [x, i32(*lengths)], shape, "complex64")
        flat = n.reshape(transformed, 1, shape[1] * shape[2])
        return n.add(part, [flat], flat.shape)

    return build


def grouped(kind):
    def build(n, x):
        operands = [n.reshape(x, 4, 6), i32(1, 0, 1, 1), np.int32(2)]
        return n.add(f"UNSORTED_SEGMENT_{kind}", operands, (2, 6))

    return build


def one(op, *constants, shape=None, dtype="float32", **options):
    return lambda n, x: n.add(op, [x, *constants], shape or x.shape, dtype, "y", **options)


def two(op, second=other):
    return lambda n, x: n.op(op, x, second(n, x), name="y")


VOLUME, AWAY_FROM_ZERO = (2, 5, 6, 7, 3), (0.5, 3)
# A value that rounds across a step of the function is wrong by the whole step.
STEPS_DB = 15
CASES = [
    Case("sigmoids", swish, interval=(-12, 12)),
    Case("sigmoids", mish, interval=(-12, 12), label="in mish"),
    Case(
        "sigmoids",
        lambda n, x: mish(n, x, fused_activation_function="RELU6"),
        interval=(-12, 12),
        label="in mish with a fused RELU6",
    ),
    Case("sigmoids", onnx_mish, label="in ONNX's mish"),
    Case("softplus", softplus, interval=(-12, 12), float_db=45),
    Case("finite-guards", guarded),
    Case("upsampling", upsampled, (2, 3, 4, 5)),
    Case("squares", one("SQUARE")),
    Case("negation", one("NEG")),
    Case(
        "computed-weights",
        lambda n, x: n.add("FULLY_CONNECTED", [y := n.reshape(x, 4, 6), y, None], (4, 4)),
    ),
    Case("selection", lambda n, x: n.op("SELECT", positive(n, x), x, n.op("MUL", x, 0.5))),
    Case("selection", looked_up, label="of integers", least_db=STEPS_DB),
    Case(
        "one-hot",
        lambda n, x: n.add(
            "ONE_HOT", [sign_bit(n, x), np.int32(3), f32(2), f32(-1)], (1, 3, 4, 6), axis=1
        ),
        least_db=STEPS_DB,
    ),
    Case("buckets", one("BUCKETIZE", dtype="int32", boundaries=f32([-1, 0.5])), least_db=STEPS_DB),
    Case("any", masked, least_db=STEPS_DB),
    Case("powers", one("POW", f32(3))),
    Case("division", normalized, label="by a sum of sigmoids"),
    Case("division", two("DIV"), interval=(-3, -0.5), label="by a negative"),
    Case("division", two("DIV", either_sign), interval=AWAY_FROM_ZERO, label="by either sign"),
    Case("division", one("DIV", f32([0.01, 1, 2, 3, 4, -5])), label="by a constant"),
    Case("floor-division", two("FLOOR_DIV"), interval=AWAY_FROM_ZERO, float_db=20, least_db=15),
    Case("general-powers", two("POW"), interval=(0.5, 2), float_db=40, least_db=30),
    Case("angles", quadrants, interval=AWAY_FROM_ZERO, float_db=40),
    Case("running-sums", one("CUMSUM", np.int32(-1))),
    Case("running-sums", one("CUMSUM", np.int32(1), exclusive=True, reverse=True), label="back"),
    Case("halving", one("REDUCE_PROD", i32(2), shape=(1, 4)), interval=(0.7, 1.3)),
    Case(
        "halving",
        lambda n, x: n.add("SUM", [sign_bit(n, x), i32(1, -1)], (1,), "int32"),
        label="integers",
        least_db=STEPS_DB,
    ),
    Case("grouped-rows", grouped("SUM")),
    Case("grouped-rows", grouped("MAX"), label="by maximum"),
    Case("spectra", spectrum("IMAG", (2, 8))),
    Case("spectra", spectrum("COMPLEX_ABS", (4, 4)), label="as sizes", float_db=45, least_db=25),
    Case("sums", lambda n, x: n.op("ADD_N", x, other(n, x), x)),
    Case("clamps", one("RELU_N1_TO_1")),
    Case("gelu", one("GELU"), float_db=55),
    Case("conv3d", conv3d(), VOLUME),
    Case("conv3d", conv3d((4, 3, 1), (2, 2, 3)), VOLUME, label="strided"),
    Case("conv3d", conv3d((2, 3, 2), (2, 1, 2), padding="VALID"), VOLUME, label="valid"),
    Case("conv3d", conv3d(dilations=(2, 3, 1)), VOLUME, label="dilated"),
    Case("conv3d-transpose", conv3d_transpose((3, 3, 2), (2, 2, 1), "SAME"), VOLUME),
    Case(
        "conv3d-transpose", conv3d_transpose((4, 2, 3), (3, 2, 1), "VALID"), VOLUME, label="valid"
    ),
    Case("tiling", one("TILE", i32(1, 12, 2), shape=(1, 48, 12))),
    Case(
        "broadcasting",
        one("BROADCAST_TO", i32(1, 2, 3, 2, 2, 2), shape=(1, 2, 3, 2, 2, 2)),
        (1, 2, 1, 2, 1, 2),
    ),
    Case("long-joins", lambda n, x: n.concat(*[x, other(n, x), x] * 7)),
    Case(
        "slicing",
        one(
            "STRIDED_SLICE",
            *(i32(1, 0, 0, -2, 0), i32(0, 0, 0, 0, 0), i32(1, 1, 1, -2, -1)),
            shape=(1, 5, 6, 3, 3),
            shrink_axis_mask=1,
            new_axis_mask=2,
            ellipsis_mask=4,
            begin_mask=16,
            end_mask=16,
        ),
        VOLUME,
    ),
    Case(
        "transposition",
        one("TRANSPOSE", i32(0, 4, 1, 3, 5, 2), shape=(1, 5, 2, 4, 2, 3)),
        (1, 2, 3, 4, 5, 2),
    ),
    Case(
        "padding", one("PAD", i32(*[[0, 0], [1, 2]] * 3), shape=(1, 5, 2, 5, 2, 5)), (1, *[2] * 5)
    ),
    Case(
        "padded-blocks",
        one("SPACE_TO_BATCH_ND", i32(2, 2), i32([1, 1], [0, 2]), shape=(4, 3, 4, 2)),
        (1, 4, 6, 2),
        interval=(-1, 3),
    ),
]
