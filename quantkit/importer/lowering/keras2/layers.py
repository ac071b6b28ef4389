"""Make the Keras 3 layer, or the TensorFlow function, that does what a Keras 2 layer did."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from quantkit.errors import QuantkitError
from quantkit.importer.lowering.keras.file import EXPORT_ADVICE

OP_LAYERS = ("TFOpLambda", "SlicingOpLambda")
# A file names the function that it wants called, so only pure tensor functions are allowed.
_OP_MODULES = ("__operators__", "image", "linalg", "math", "nn", "signal")
_OP_FUNCTIONS = (
    "broadcast_to cast clip_by_value concat convert_to_tensor einsum expand_dims fill gather "
    "gather_nd identity norm one_hot ones ones_like pad range repeat reshape reverse roll shape "
    "slice split squeeze stack stop_gradient strided_slice tensordot tile transpose unstack where "
    "zeros zeros_like"
)
# Layers that do nothing outside training.
_TRAINING_ONLY = (
    "AlphaDropout Dropout GaussianDropout GaussianNoise RandomBrightness RandomContrast RandomFlip "
    "RandomHeight RandomRotation RandomTranslation RandomWidth RandomZoom SpatialDropout1D "
    "SpatialDropout2D SpatialDropout3D"
)
# Options that bear only on training, or that Keras 3 works out for itself.
_IGNORED_SUFFIXES = ("_initializer", "_regularizer", "_constraint")
_IGNORED = (
    "batch_input_shape dtype dynamic implementation input_length key_shape query_shape rng_type "
    "value_shape"
)
# Options that Keras 3 lacks, with the value at which they did nothing.
_NEUTRAL = {
    "groups": 1,
    "keepdims": False,
    "ragged": False,
    "renorm": False,
    "robust_masking": False,
    "softmax_robust_masking": False,
    "sparse": False,
    "synchronized": False,
    "time_major": False,
}


def make_layer(entry: dict[str, Any], path: Path) -> Any:
    kind, config = entry["class_name"], entry["config"]
    if kind in OP_LAYERS:
        return _op_function(config["function"], path)
    if kind in _TRAINING_ONLY.split():
        return keras.layers.Identity()
    layer_class = getattr(keras.layers, kind, None)
    if not (isinstance(layer_class, type) and issubclass(layer_class, keras.Layer)):
        raise _unsupported(path, f"the layer type {kind!r}")
    options = {
        key: _option(key, value, path)
        for key, value in config.items()
        if not key.endswith(_IGNORED_SUFFIXES) and key not in _IGNORED.split()
        if not (key in _NEUTRAL and value == _NEUTRAL[key])
    }
    _rename_options(kind, options)
    try:
        return layer_class(**options)
    except (TypeError, ValueError) as error:
        detail = " ".join(str(error).split())[:200]
        raise _unsupported(path, f"options of {config.get('name')!r} ({detail!r})") from error


def _option(key: str, value: Any, path: Path) -> Any:
    if key in ("layer", "backward_layer", "cell") and value:
        return make_layer(value, path)
    if key == "cells":
        return [make_layer(cell, path) for cell in value]
    if key.endswith("activation") and value:
        return _activation(value, path)
    if isinstance(value, dict) and value.get("class_name") == "__tuple__":
        value = value["items"] if "items" in value else value["config"]
    if isinstance(value, list):
        return tuple(_option("", part, path) for part in value)
    return value.replace("/", "_") if key == "name" else value


def _rename_options(kind: str, options: dict[str, Any]) -> None:
    if kind == "LeakyReLU" and "alpha" in options:
        options["negative_slope"] = options.pop("alpha")
    if kind in ("BatchNormalization", "Softmax") and isinstance(options.get("axis"), tuple):
        options["axis"] = options["axis"][0] if len(options["axis"]) == 1 else options["axis"]
    if kind in ("GRU", "GRUCell"):
        # Files from before the option existed behave as if it were off.
        options.setdefault("reset_after", False)


def _activation(value: Any, path: Path) -> Any:
    if isinstance(value, dict) and value.get("class_name") != "function":
        return make_layer(value, path)
    name = value["config"] if isinstance(value, dict) else value
    if name == "hard_sigmoid":
        return _hard_sigmoid
    is_function = callable(vars(keras.activations).get(name))
    if not is_function or name in ("deserialize", "get", "serialize"):
        raise _unsupported(path, f"the activation {name!r}")
    return name


def _hard_sigmoid(x: Any) -> Any:
    """Keras 3 changed the slope to 1/6."""
    return tf.clip_by_value(0.2 * x + 0.5, 0.0, 1.0)


def _op_function(name: str, path: Path) -> Callable[..., Any]:
    if name == "__operators__.getitem":
        return _get_item
    parts = name.removeprefix("compat.v1.").split(".")
    in_module = len(parts) == 2 and parts[0] in _OP_MODULES and not parts[1].startswith("_")
    allowed = in_module or ".".join(parts) in _OP_FUNCTIONS.split()
    function = reduce(lambda owner, part: getattr(owner, part, None), name.split("."), tf)
    if not allowed or not callable(function):
        raise _unsupported(path, f"the TensorFlow function {name!r} as a layer")
    return function


def _get_item(tensor: Any, slice_spec: Any, **_: Any) -> Any:
    parts = slice_spec if isinstance(slice_spec, list | tuple) else [slice_spec]
    return tensor[
        tuple(slice(p["start"], p["stop"], p["step"]) if isinstance(p, dict) else p for p in parts)
    ]


def _unsupported(path: Path, what: str) -> QuantkitError:
    return QuantkitError(
        f"{path} is a Keras 2 model that uses {what}, which Keras 3 does not provide. "
        f"{EXPORT_ADVICE}"
    )
