"""`tf.signal`, `tf.image.resize` and `tf.math`."""

from functools import partial
from typing import Any

import tensorflow as tf
from case import Case, Input, check_complete
from tensorflow import math, signal

SIGNAL_LEFT_OUT = {"TensorFlow has no CPU kernel to compare with": "fftnd ifftnd irfftnd rfftnd"}
MATH_LEFT_OUT = {
    "special functions of statistics and physics": (
        "bessel_i0 bessel_i0e bessel_i1 bessel_i1e betainc digamma erfcinv erfinv igamma igammac "
        "lbeta lgamma ndtri polygamma special zeta"
    ),
    "tools of training and evaluation": (
        "bincount confusion_matrix in_top_k invert_permutation is_non_decreasing "
        "is_strictly_increasing nextafter sobol_sample zero_fraction"
    ),
    "made for TPUs": "approx_max_k approx_min_k",
}

ANY, UNIT, POSITIVE = Input((16,)), Input((16,), -0.9, 0.9), Input((16,), 0.5, 4)
ROWS, SOUND = Input((6, 4)), Input((256,), -1, 1)
_RANKS = {"": (12,), "2d": (6, 8), "3d": (4, 6, 4)}


def _of_complex(function: Any, shape: tuple[int, ...]) -> Case:
    return Case(lambda re, im: function(tf.complex(re, im)), Input(shape), Input(shape))


SIGNAL = {
    "dct": Case(signal.dct, ANY),
    "idct": Case(partial(signal.idct, norm="ortho"), ANY),
    "fftshift": Case(partial(signal.fftshift, axes=1), ANY),
    "ifftshift": Case(partial(signal.ifftshift, axes=1), ANY),
    "frame": Case(lambda x: signal.frame(x, 64, 24), SOUND),
    "overlap_and_add": Case(lambda x: signal.overlap_and_add(x, 2), ROWS),
    "stft": Case(lambda x: tf.abs(signal.stft(x, 64, 32)), SOUND),
    "stft-100": Case(lambda x: tf.abs(signal.stft(x, 100, 50, 100)), SOUND),
    "inverse_stft": _of_complex(lambda z: signal.inverse_stft(z, 32, 16), (4, 17)),
    "inverse_stft_window_fn": Case(
        lambda x: signal.inverse_stft(
            signal.stft(x, 64, 16), 64, 16, window_fn=signal.inverse_stft_window_fn(16)
        ),
        SOUND,
    ),
    "mdct": Case(lambda x: signal.mdct(x, 32), SOUND),
    "inverse_mdct": Case(signal.inverse_mdct, Input((4, 16))),
    "linear_to_mel_weight_matrix": Case(
        lambda x: x @ signal.linear_to_mel_weight_matrix(8, 33), Input((4, 33), 0, 4)
    ),
    "mfccs_from_log_mel_spectrograms": Case(signal.mfccs_from_log_mel_spectrograms, Input((4, 20))),
}
for name in ("hamming", "hann", "kaiser", "kaiser_bessel_derived", "vorbis"):
    window = getattr(signal, f"{name}_window")
    SIGNAL[f"{name}_window"] = Case(lambda x, window=window: x * window(16), ANY)
for rank, shape in _RANKS.items():
    SIGNAL[f"rfft{rank}"] = Case(getattr(signal, f"rfft{rank}"), Input(shape))
    for name in ("fft", "ifft", "irfft"):
        SIGNAL[name + rank] = _of_complex(getattr(signal, name + rank), shape)

_METHODS = [value for name, value in vars(tf.image.ResizeMethod).items() if name.isupper()]
RESIZE = {
    method + suffix: Case(partial(tf.image.resize, method=method, **options), Input((10, 8, 3)))
    for method in _METHODS
    for suffix, options in {
        "": {"size": (15, 6)},
        "-antialias": {"size": (4, 5), "antialias": True},
    }.items()
}

MATH: dict[str, Case] = {}


def add(names: str, *inputs: Input, call: Any = lambda function, *xs: function(*xs)) -> None:
    for name in names.split():
        MATH[name] = Case(partial(call, getattr(math, name)), *inputs)


add("abs asinh atan ceil cos cosh erf erfc exp expm1 floor log_sigmoid log_softmax", ANY)
add("negative rint round sigmoid sign sin sinh softmax softplus softsign square tanh", ANY)
add("acos asin atanh tan", UNIT)
add("acosh", Input((16,), 1, 5))
add("log log1p reciprocal reciprocal_no_nan rsqrt sqrt", POSITIVE)
add("add atan2 maximum minimum multiply multiply_no_nan squared_difference subtract", ANY, ANY)
add("greater greater_equal less less_equal", ANY, ANY)
add("equal not_equal", *[Input((16,), 0, 3, "int32")] * 2)
add("divide divide_no_nan floordiv floormod truediv xdivy xlog1py xlogy", ANY, POSITIVE)
add("pow", POSITIVE, UNIT)
add("accumulate_n add_n", ANY, ANY, ANY, call=lambda function, *xs: function(list(xs)))
add("is_finite is_inf is_nan", ANY, call=lambda function, x: tf.where(function(x), x, -x))
add("logical_not", ANY, call=lambda function, x: function(x > 0))
add("logical_and logical_or logical_xor", ANY, ANY, call=lambda f, x, y: f(x > 0, y > 0))
add("reduce_all reduce_any", ROWS, call=lambda function, x: function(x > 0, axis=-1))
add("count_nonzero", ROWS, call=lambda function, x: function(tf.nn.relu(x), axis=-1))
add(
    "argmax argmin cumsum cumulative_logsumexp l2_normalize reduce_euclidean_norm reduce_logsumexp "
    "reduce_max reduce_mean reduce_min reduce_std reduce_sum reduce_variance",
    ROWS,
    call=lambda function, x: function(x, axis=-1),
)
add("cumprod reduce_prod", Input((6, 4), 0.5, 1.5), call=lambda function, x: function(x, axis=-1))
add("top_k", ANY, call=lambda function, x: function(x, 3).values)
add("polyval", UNIT, call=lambda function, x: function([0.5, -1.0, 2.0], x))
add("scalar_mul", ANY, call=lambda function, x: function(2.5, x))
add("angle conj imag real", ANY, ANY, call=lambda f, re, im: f(tf.complex(re, im) * (1 + 2j)))
_SEGMENTS = [0, 0, 1, 2, 2, 2]
for kind in ("max", "mean", "min", "prod", "sum"):
    add(f"segment_{kind}", ROWS, call=lambda function, x: function(x[0], _SEGMENTS)[None])
for kind in ("max", "mean", "min", "prod", "sqrt_n", "sum"):
    add(f"unsorted_segment_{kind}", ROWS, call=lambda f, x: f(x[0], _SEGMENTS[::-1], 3)[None])

check_complete(signal, SIGNAL, SIGNAL_LEFT_OUT)
check_complete(math, MATH, MATH_LEFT_OUT)


def build(case: Case) -> Any:
    """A function of one sample. A complex result is given as its two parts."""

    def call(*xs: tf.Tensor) -> dict[str, tf.Tensor]:
        y = case.call(*xs)
        return {"y0": math.real(y), "y1": math.imag(y)} if y.dtype.is_complex else {"y0": y}

    specs = [tf.TensorSpec((1, *x.shape), x.dtype, f"x{n}") for n, x in enumerate(case.inputs)]
    return tf.function(call, autograph=False).get_concrete_function(*specs)
